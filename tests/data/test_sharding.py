"""The shards of a pipeline hold each element once, or the pipeline is refused."""

import os
import subprocess
import sys
from itertools import islice

import pytest

import plait
from plait import data
from tests.data import pipelines

NUMBERS = data.from_items(range(60))


def group(x):
    return data.from_items(range(6 * x, 6 * x + 6))


GROUPS = data.from_items(range(10))
# Each takes a seed, and a function that shards a dataset.
SHUFFLED = {
    "directly": lambda seed, shard: shard(NUMBERS.shuffle(20, seed=seed)),
    "with stages between": lambda seed, shard: shard(
        NUMBERS.shuffle(20, seed=seed).map(abs).batch(7).unbatch().prefetch()
    ),
    "under a seeded one": lambda seed, shard: shard(
        NUMBERS.shuffle(20, seed=seed).shuffle(9, seed=1)
    ),
    "a list of files": lambda seed, shard: shard(GROUPS.shuffle(9, seed=seed).interleave(group, 3)),
    "within flat_map": lambda seed, shard: shard(
        GROUPS.flat_map(lambda x: group(x).shuffle(6, seed=seed))
    ),
    "within interleave": lambda seed, shard: shard(
        GROUPS.interleave(lambda x: group(x).shuffle(6, seed=seed), 3, parallelism=2).prefetch()
    ),
    "two deep": lambda seed, shard: shard(
        data.from_items([0]).flat_map(
            lambda _: GROUPS.flat_map(lambda x: group(x).shuffle(6, seed=seed))
        )
    ),
    "both within": lambda seed, shard: GROUPS.flat_map(
        lambda x: shard(group(x).shuffle(6, seed=seed))
    ),
    "around a seeded one": lambda seed, shard: GROUPS.shuffle(10, seed=seed).flat_map(
        lambda x: shard(group(x).shuffle(6, seed=1))
    ),
}


def all_shards(build):
    return sorted(x for index in range(3) for x in build(lambda d, i=index: d.shard(3, i)))


@pytest.mark.parametrize("name", SHUFFLED)
def test_a_shuffle_before_a_shard_needs_a_seed(name):
    assert all_shards(lambda shard: SHUFFLED[name](7, shard)) == list(range(60))
    with pytest.raises(plait.InputError, match="give shuffle the same seed"):
        next(iter(SHUFFLED[name](None, lambda d: d.shard(3, 0))))


def test_it_is_refused_before_anything_is_read():
    with pytest.raises(plait.InputError, match="seed"):
        NUMBERS.shuffle(5).repeat().shard(2, 0)


@pytest.mark.parametrize(
    "build",
    [
        lambda shard: shard(NUMBERS).shuffle(9),
        lambda shard: shard(NUMBERS.shuffle(9, seed=0)).shuffle(9),
        lambda shard: shard(GROUPS).flat_map(lambda x: group(x).shuffle(6)),
        lambda shard: GROUPS.shuffle(10).flat_map(lambda x: shard(group(x))),
        lambda shard: shard(NUMBERS).shuffle(9).shard(1, 0),
    ],
)
def test_an_unseeded_shuffle_that_no_shard_depends_on_is_allowed(build):
    assert all_shards(build) == list(range(60))


def overtaking(dataset):
    return dataset.map(lambda x: pipelines.jittery(x) // 3, parallelism=4, ordered=False)


@pytest.mark.parametrize(
    "dataset",
    [
        overtaking(NUMBERS).filter(lambda _: True).prefetch(),
        GROUPS.flat_map(lambda x: overtaking(group(x))),
        GROUPS.interleave(lambda x: overtaking(group(x)), 4, parallelism=4, ordered=False),
    ],
)
def test_nothing_overtakes_before_a_shard(dataset):
    assert all_shards(lambda shard: shard(dataset)) == list(range(60))


def test_sets_have_no_order_that_processes_share(tmp_path):
    with pytest.raises(plait.InputError, match="found set"):
        list(GROUPS.flat_map(lambda x: {str(x), "a"}))
    with pytest.raises(plait.InputError, match="sort the set"):
        list(data.from_generator(lambda: {"a", "b"}).shard(2, 0))
    for name in "abcdefgh":
        (tmp_path / name).touch()
    program = "import plait.data; print(*plait.data.from_files(set('abcdefgh')))"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    listed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
    assert listed.decode().split() == list("abcdefgh")


def test_the_checkpoint_of_an_unseeded_shuffle_goes_on_with_its_seed():
    iterator = iter(NUMBERS.shuffle(20))
    list(islice(iterator, 25))
    state = iterator.state_dict()
    seeded = iter(NUMBERS.shuffle(20, seed=state["seed"]))
    seeded.load_state_dict(state)
    assert list(seeded) == list(iterator)
    with pytest.raises(plait.InputError, match="another pipeline"):
        iter(NUMBERS.shuffle(20, seed=state["seed"] + 1)).load_state_dict(state)
