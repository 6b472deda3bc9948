"""Checkpoints: exact at any point, small, and refused where they do not belong."""

import json
from collections import UserDict
from functools import partial
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait import data
from plait.data.tuning.tuner import Tuner
from tests.data import pipelines


def resumed(dataset, state):
    iterator = iter(dataset)
    iterator.load_state_dict(json.loads(json.dumps(state)))
    return iterator


def in_instalments(datasets, counts):
    """Each takes over from the last."""
    found, state = [], iter(datasets[0]).state_dict()
    for dataset, count in zip(datasets, [*counts, None], strict=True):
        with resumed(dataset, state) as iterator:
            found += islice(iterator, count)
            state = iterator.state_dict()
    assert not list(resumed(datasets[0], state))
    return found


instalments = st.lists(st.tuples(pipelines.parallelisms, st.integers(0, 9)), min_size=2, max_size=4)


@pytest.mark.long
@settings(max_examples=300)
@given(pipelines.recipes({*pipelines.STAGES, *pipelines.REORDERING}), instalments)
def test_any_pipeline_resumes_exactly_at_any_parallelism(recipe, parts):
    datasets = [pipelines.build(recipe, parallelism) for parallelism, _ in parts]
    expected = list(pipelines.build(recipe, 1))
    with patch.object(Tuner, "run", pipelines.fickle):
        assert in_instalments(datasets, [count for _, count in parts[1:]]) == expected


@pytest.mark.long
@settings(max_examples=300)
@given(
    pipelines.recipes(
        {
            *pipelines.UNORDERED,
            *pipelines.REORDERING,
            "map",
            "nested",
            "unbatch",
            "shard",
            "prefetch",
            "repeat",
        }
    ),
    instalments,
)
def test_out_of_order_each_element_still_comes_once(recipe, parts):
    datasets = [pipelines.build(recipe, parallelism) for parallelism, _ in parts]
    found = in_instalments(datasets, [count for _, count in parts[1:]])
    assert sorted(found) == sorted(pipelines.build(recipe, 1))


def test_a_shuffle_without_a_seed_resumes_too():
    dataset = data.from_items(range(100)).shuffle(30).repeat(2)
    first = iter(dataset)
    list(islice(first, 7))
    state = first.state_dict()
    assert list(resumed(dataset, state)) == list(first)


@pytest.mark.parametrize("kind", ["lines", "utf-16", "parquet"])
def test_files_resume_in_the_middle(tmp_path, kind):
    for name in "ab":
        texts = [f"{name}é{i}" for i in range(700)]
        if kind == "parquet":
            pq.write_table(pa.table({"t": texts}), tmp_path / name, row_group_size=300)
        else:
            (tmp_path / name).write_text(
                "\r\n".join(texts), "utf-8-sig" if kind == "lines" else kind
            )
    if kind == "parquet":
        dataset = data.from_parquet(tmp_path)
    else:
        dataset = data.from_lines(tmp_path, encoding="utf-8" if kind == "lines" else kind)
    counts = [1, 255, 1, 43, 290, 110, 1, 600]
    assert in_instalments([dataset] * 9, counts) == list(dataset)


@pytest.mark.parametrize(
    ("then", "most"),
    [
        (lambda d: d.batch(8).prefetch(2), 5 * 8),
        (lambda d: d.skip(5000), 1),
        (lambda d: d.shuffle(50, seed=0), 50),
        (lambda d: d.shuffle(50, seed=0).interleave(lambda x: [x] * 2, parallelism=1), 3 * 50),
        (lambda d: d.interleave(lambda x: [x] * 3, 4, parallelism=1), 5),
        (lambda d: d.bucket_by_length(lambda x: x % 3, [0, 1], 4), 24),
    ],
)
def test_only_what_was_buffered_is_computed_again(then, most):
    calls = []
    dataset = then(data.from_items(range(10**9)).map(lambda x: calls.append(x) or x, parallelism=1))
    with iter(dataset) as first:
        list(islice(first, 1001))
        state, expected = first.state_dict(), next(first)
    calls.clear()
    with resumed(dataset, state) as second:
        assert str(next(second)) == str(expected)
    assert len(calls) <= most and min(calls) > 300
    assert len(json.dumps(state)) < 1500


def test_another_pipeline_is_refused(tmp_path):
    (path := tmp_path / "lines").write_text("a\nb\n")
    ten = data.from_items(range(10))
    state, of_lines = (
        iter(ten.map(abs).batch(2)).state_dict(),
        iter(data.from_lines(path)).state_dict(),
    )
    path.write_text("a\nc\n")
    for dataset, given_state, reason in [
        (ten.map(abs).batch(3), state, r"it has batch\(2\) where this has batch\(3\)"),
        (ten.map(int).batch(2), state, r"map\(abs\) where this has map\(int\)"),
        (ten.map(abs), state, "where this has nothing"),
        (data.from_items(range(1, 11)).map(abs).batch(2), state, "from_items"),
        (data.from_lines(path), of_lines, "from_lines"),
        (ten, {**state, "version": 2}, "has version 2, and this Plait reads 1"),
        (ten, {**state, "state": [5, 5]}, "damaged"),
        (data.from_items([[9]]), iter(data.from_items([[1]])).state_dict(), "from_items"),
        (ten.map(partial(pow, exp=3)), iter(ten.map(partial(pow, exp=2))).state_dict(), "exp=2"),
        (ten, {}, "not a checkpoint"),
    ]:
        with pytest.raises(plait.InputError, match=reason):
            resumed(dataset, given_state)


def test_a_generator_is_refused_wherever_it_is():
    generated = data.from_generator(lambda: iter(range(3)))
    for dataset in generated.batch(2), data.from_items([0]).flat_map(lambda _: generated):
        iterator = iter(dataset)
        next(iterator)
        with pytest.raises(plait.UnsupportedError, match=r"from_generator.* from its start"):
            iterator.state_dict()
        assert list(iterator)


def of_every_stage():
    numbers = data.from_items(range(40)).repeat(2).skip(1).shard(2, 1).take(30).shuffle(8, seed=1)
    expanded = numbers.map(abs).filter(bool).flat_map(pipelines.several).interleave(range, 2)
    bucketed = expanded.take(60).bucket_by_length(int, [5], 3).unbatch()
    return bucketed.batch(2).unbatch().padded_batch(4).prefetch()


def test_a_checkpoint_of_version_1_still_opens():
    """The file is what users have stored, so it is never written again."""
    stored = json.loads(Path(__file__).with_name("checkpoint_1.json").read_text())
    rest = resumed(of_every_stage(), stored["checkpoint"])
    assert [batch.tolist() for batch in rest] == stored["rest"]


def test_one_of_mappings_and_an_unseeded_shuffle_before_a_shard_does_too():
    """It knows the mappings by their type alone, and its pipeline now needs the seed it drew."""
    stored = json.loads(Path(__file__).with_name("checkpoint_1_unseeded.json").read_text())
    rows = data.from_items([UserDict(n=n) for n in range(40)])
    dataset = rows.shuffle(8, seed=stored["checkpoint"]["seed"]).shard(2, 1).map(lambda r: r["n"])
    assert list(resumed(dataset, stored["checkpoint"])) == stored["rest"]
