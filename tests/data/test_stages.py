"""What each source and stage gives."""

import pickle
import threading
from collections import Counter, namedtuple
from itertools import islice, permutations
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait import data
from plait.data.tuning.tuner import Tuner
from tests.data import pipelines
from tests.models import assert_agree, model, noise

TEN = data.from_items(range(10))


@settings(max_examples=300)
@given(pipelines.recipes(pipelines.STAGES), pipelines.parallelisms, st.sampled_from([0, 1]))
def test_any_pipeline_at_any_parallelism_gives_what_python_gives(recipe, parallelism, budget):
    dataset = pipelines.build(recipe, parallelism).with_options(ram_budget=budget)
    expected = pipelines.expected(recipe)
    with patch.object(Tuner, "run", pipelines.fickle):
        assert list(dataset) == expected
    assert dataset.cardinality in (len(expected), data.UNKNOWN)


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (TEN.map(abs).shuffle(3).prefetch(), 10),
        (TEN.batch(4), 3),
        (TEN.padded_batch(4, drop_remainder=True), 2),
        (TEN.skip(3).shard(3, 0).repeat(2), 6),
        (TEN.repeat().batch(3).skip(5), data.INFINITE),
        (TEN.repeat().take(25), 25),
        (TEN.take(0).repeat(), 0),
        (TEN.filter(bool).take(3), data.UNKNOWN),
        (TEN.filter(bool).repeat(), data.UNKNOWN),
    ],
)
def test_cardinality(dataset, expected):
    assert dataset.cardinality == expected
    if isinstance(expected, int):
        assert len(list(dataset)) == expected


def test_repeating_nothing_ends():
    assert list(TEN.filter(lambda x: False).repeat()) == []


def test_datasets_are_immutable_and_pickle_with_their_lambdas():
    items = [1, 2, 3]
    first = data.from_items(items)
    second = first.map(lambda x: -x).with_options(cpu_budget=1)
    items.clear()
    assert list(first) == list(first) == [1, 2, 3]
    assert list(pickle.loads(pickle.dumps(second))) == [-1, -2, -3]


def test_batches_keep_the_structure_and_the_text():
    Pair = namedtuple("Pair", "image label")
    rows = [
        {"pair": Pair(noise(2, seed=i), i), "name": f"a\0{i} ", "path": Path(str(i))}
        for i in range(3)
    ]
    (batch,) = batched = data.from_items(rows).batch(3)
    assert batch["pair"].image.dtype == np.float32 and batch["pair"].label.tolist() == [0, 1, 2]
    np.testing.assert_equal(list(batched.unbatch()), rows)


@pytest.mark.parametrize("stage", ["batch", "padded_batch"])
@pytest.mark.parametrize(
    "rows",
    [
        [2**63 + 1, 5],
        [[1, "a"], [2, "b"]],
        [[b"a\0"], [b"b"]],
        [np.ma.array([1, 2], mask=[0, 1])] * 2,
    ],
)
def test_batching_changes_no_value(stage, rows):
    (batch,) = getattr(data.from_items(rows), stage)(2)
    assert batch.tolist() == [row.tolist() if hasattr(row, "tolist") else row for row in rows]


def test_a_plain_number_takes_its_neighbours_type():
    assert next(iter(data.from_items([np.float32(1), 0]).batch(2))).dtype == np.float32


def test_a_shuffles_windows_move_from_epoch_to_epoch():
    batches = data.from_items(range(16)).shuffle(8, seed=0).batch(8).repeat(6)
    assert len({frozenset(batch) for batch in batches}) > 2


def test_padding():
    rows = [
        {"ids": np.int32([1, 2]), "mask": [True], "n": 1},
        {"ids": np.int32([3]), "mask": [], "n": 2},
    ]
    (batch,) = data.from_items(rows).padded_batch(2, pad_value={"ids": -1})
    assert batch["ids"].dtype == np.int32 and batch["mask"].dtype == bool
    assert {key: x.tolist() for key, x in batch.items()} == {
        "ids": [[1, 2], [3, -1]],
        "mask": [[True], [False]],
        "n": [1, 2],
    }


def test_buckets_hold_similar_lengths_and_a_rare_one_does_not_wait_for_ever():
    lengths = [99, *np.random.default_rng(0).integers(1, 9, 300)]
    dataset = data.from_items([np.ones(n) for n in lengths]).bucket_by_length(
        len, [4, 8], [6, 3, 2]
    )
    batches = [batch.sum(1) for batch in dataset]
    assert Counter(np.concatenate(batches)) == Counter(lengths)
    assert all(b.max() <= 4 or b.min() > 4 for b in batches)
    assert Counter(map(len, batches)).keys() >= {6, 3}
    assert [b.tolist() for b in batches].index([99]) < len(batches) / 2


def test_a_shuffle_is_uniform_and_follows_its_seed():
    three = data.from_items(list("abc"))
    counts = Counter(tuple(three.shuffle(3, seed=seed)) for seed in range(600))
    assert counts.keys() == set(permutations("abc")) and min(counts.values()) > 65
    epochs = [batch.tolist() for batch in TEN.shuffle(10, seed=1).repeat(2).batch(10)]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1])
    assert list(TEN.shuffle(10, seed=1).repeat(2)) == epochs[0] + epochs[1]
    unseeded = data.from_items(range(50)).shuffle(50)
    assert list(unseeded) != list(unseeded)


def test_unordered_elements_overtake_a_slow_one():
    go = threading.Event()
    iterator = iter(TEN.map(lambda x: x or (go.wait(30) and 0), parallelism=3, ordered=False))
    assert sorted(islice(iterator, 9)) == list(range(1, 10))
    go.set()
    assert list(iterator) == [0]


@pytest.mark.parametrize("stage", ["map", "interleave"])
def test_a_pinned_parallelism_runs_that_many_at_once(stage):
    barrier, running, most = threading.Barrier(5, timeout=30), [], []

    def work(x):
        running.append(x)
        barrier.wait()
        most.append(len(running))
        barrier.wait()
        running.remove(x)
        return [x]

    assert len(list(getattr(TEN, stage)(work, parallelism=5))) == 10
    assert set(most) == {5}


def test_files(tmp_path):
    for name in ("b[1].txt", "a.txt", "deep/c.txt", ".hidden", "d.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def names(pattern):
        return [Path(path).name for path in data.from_files(pattern)]

    assert names(tmp_path) == ["a.txt", "b[1].txt", "d.jpg", "c.txt"]
    assert names([tmp_path / "b[1].txt", f"{tmp_path}/**/[ac].txt"]) == [
        "b[1].txt",
        "a.txt",
        "c.txt",
    ]
    with pytest.raises(plait.InputError, match="no file matches"):
        names(tmp_path / "*.png")


def test_links_to_folders_are_followed_but_not_in_circles(tmp_path):
    for folder, other in ("ab", "ba"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{folder}.txt").touch()
        (tmp_path / folder / "other").symlink_to(tmp_path / other)
    (tmp_path / "a" / "latest").symlink_to(".")
    assert [Path(path).name for path in data.from_files(tmp_path / "a")] == ["a.txt", "b.txt"]


def test_lines(tmp_path):
    (tmp_path / "a").write_bytes("\ufeffé\r\n\r\nb\x0cc\rlast".encode())
    (tmp_path / "b").write_text("ü\n", "utf-16")
    assert list(data.from_lines(tmp_path / "a")) == ["é", "", "b\x0cc", "last"]
    assert list(data.from_lines(tmp_path / "b", encoding="utf-16")) == ["ü"]
    with pytest.raises(plait.InputError, match="not in the encoding given"):
        list(data.from_lines(tmp_path))


def test_parquet(tmp_path):
    vectors = pa.array([[1, 2], None, [3]], pa.list_(pa.float32()))
    table = pa.table({"id": pa.array([2**60 + 1, None, 3]), "v": vectors, "t": ["a", "b", None]})
    pq.write_table(table, path := tmp_path / "t.parquet", row_group_size=2)
    first, second, third = dataset = data.from_parquet(path)
    assert dataset.cardinality == 3 and (first["id"], first["v"].dtype) == (2**60 + 1, np.float32)
    assert second == {"id": None, "v": None, "t": "b"} and third["v"].tolist() == [3]
    assert list(data.from_parquet(path, "t")) == [{"t": "a"}, {"t": "b"}, {"t": None}]
    with pytest.raises(plait.InputError, match="has no column 'T'"):
        data.from_parquet(path, ["T"])


def test_a_null_within_a_parquet_list_stays_none(tmp_path):
    row = {"floats": [1.5, None], "flags": [True, None], "deep": [[1.5], [None]], "ids": [None, 1]}
    pq.write_table(pa.Table.from_pylist([row]), path := tmp_path / "t.parquet")
    assert list(data.from_parquet(path)) == [row]


@pytest.mark.parametrize("workers", [0, 2])
def test_infer(workers):
    w, x = noise(4, 4), noise(7, 4)
    with plait.load(model("y = x @ W", x="float32[n,4]", W=w), workers=workers) as loaded:
        inferred = pickle.loads(pickle.dumps(data.from_items(x).batch(3).infer(loaded)))
        assert_agree([np.concatenate(list(inferred))], [x @ w])
        rows = data.from_items(range(7)).map(lambda i: {"x": x[i], "id": i})
        results = list(rows.batch(3).infer(loaded).unbatch())
    assert [(row.keys(), row["id"]) for row in results] == [({"id", "y"}, i) for i in range(7)]
    assert_agree([np.stack([row["y"] for row in results])], [x @ w])


def test_an_output_never_replaces_an_elements_own_entry():
    loaded = plait.load(model("y = Exp(x)", x="float32[2]"))
    with pytest.raises(plait.InputError, match="output 'y' would replace"):
        list(data.from_items([{"x": noise(2), "y": "the truth"}]).infer(loaded))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: data.from_items("abc"), "cannot take a str"),
        (lambda: data.from_items(iter([])), "use from_generator"),
        (lambda: data.from_items(pa.table({"a": [1], "b": [2]})), "a list of its rows"),
        (lambda: data.from_parquet(__file__, []), "columns is empty"),
        (lambda: data.from_generator(iter([])), "expected a function"),
        (lambda: data.from_lines(__file__, encoding="utf-9"), "not a known text encoding"),
        (lambda: data.from_parquet(__file__), "as Parquet"),
        (lambda: TEN.batch(0), "size must be a whole number of at least 1"),
        (lambda: TEN.map(abs, parallelism=0), "parallelism must be"),
        (lambda: TEN.shard(2, 2), "index must be a whole number from 0 to 1"),
        (lambda: TEN.bucket_by_length(len, [2, 2], 1), "must increase"),
        (lambda: TEN.infer("model.onnx"), "a model from plait.load"),
        (lambda: TEN.with_options(cpu_budget=-1), "cpu_budget must be"),
        (lambda: TEN.with_options(ram_budget=-1), "ram_budget must be"),
        (lambda: TEN.with_options(algorithm="magic"), "algorithm must be one of"),
        (lambda: list(TEN.map(np.ones).batch(2)), r"shapes \(0,\), \(1,\): use padded_batch"),
        (lambda: list(TEN.map(lambda x: {x: 1}).batch(2)), "differ in structure"),
        (
            lambda: list(TEN.map(lambda x: np.ones(x, "u1")).padded_batch(2, pad_value=-1)),
            "cannot pad uint8",
        ),
        (lambda: list(TEN.unbatch()), "unbatch needs arrays"),
        (lambda: list(TEN.flat_map(str)), "expected a dataset or a list"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(plait.InputError, match=message):
        mistake()
