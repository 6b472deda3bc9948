"""Files that Plait reads back, damaged at random: each gives a result or a `PlaitError`."""

import json
import math
import random
import tempfile
import warnings
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np

import plait
from plait.loading import program_file
from plait.support.cache_folder import Folder
from tests.backends.cpu.guards import run_guarded
from tests.data import pipelines
from tests.differential.generator import generate
from tests.frontends.tflite.cases import CASES
from tests.frontends.tflite.test_damage import FILES, mutated
from tests.models import noise

ODD_VALUES = [None, True, -1, 0, 1, 2**70, 0.5, math.nan, "", "\ud800", [], {}, [[]], {"a": 1}]
# Loading is tested whatever the sizes, but running only where it is cheap.
MOST_ELEMENTS = 1 << 20


def damaged_tflite(seed):
    """Most damage is refused on import, so it tries until a file gets as far as machine code."""
    chance = random.Random(seed)
    if chance.random() < 0.2:
        content, arrays = FILES[chance.choice(sorted(FILES))](), []
    else:
        content, arrays = chance.choice(CASES).build()
    options = {"signature": "pair" if b"pair" in content else None, "cache_dir": False}
    for _ in range(20):
        with _refusals_allowed(), warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", ".*failed to compile")
            with plait.load(mutated(content, chance), threads=2, **options) as model:
                _run_if_small(model, arrays)
            return


@contextmanager
def _refusals_allowed():
    try:
        yield
    except plait.PlaitError as error:
        # A fault inside a backend is reported as one of Plait's errors too.
        is_refusal = isinstance(error.__cause__, plait.PlaitError | MemoryError | None)
        if isinstance(error, plait.BackendError) and not is_refusal:
            raise


def _run_if_small(model, arrays):
    feeds = {}
    for i, spec in enumerate(model.inputs):
        given = arrays[i].shape if i < len(arrays) and arrays[i].ndim == len(spec.shape) else None
        shape = [
            n if isinstance(n, int) else given[axis] if given else 2
            for axis, n in enumerate(spec.shape)
        ]
        if math.prod(max(n, 1) for n in shape) > MOST_ELEMENTS:
            return
        fits = given == tuple(shape) and arrays[i].dtype == spec.dtype
        feeds[spec.name] = arrays[i] if fits else abs(noise(*shape) * 2).astype(spec.dtype)
    # Damage can make a loop endless, which is no fault of Plait's.
    if sum(y.size for y in model.run(feeds, timeout=2).values()) <= MOST_ELEMENTS:
        for at_end in (True, False):
            run_guarded(model, feeds, at_end)


def damaged_cache(seed):
    """A damaged entry is a miss, so the results are the same to the bit."""
    chance, case = random.Random(seed), generate(seed)
    with (
        tempfile.TemporaryDirectory() as root,
        warnings.catch_warnings(action="ignore"),
        patch.object(program_file, "_LEAST_WEIGHT_BYTES", 64),  # These models' weights are small.
    ):
        path, feeds = Path(root, "model.onnx"), case.feeds(0)
        path.write_bytes(case.model().SerializeToString())
        expected = plait.load(path, cache_dir=root).run(feeds)
        assert any(Path(root, "programs").iterdir()), "it was not cached"
        # The first of these starts is from the cache as it was written.
        for _ in range(3):
            for name, found in plait.load(path, cache_dir=root).run(feeds).items():
                np.testing.assert_array_equal(found, expected[name], strict=True)
            files = sorted(Folder(Path(root)).files(), key=lambda file: file.path)
            for file in chance.sample(files, chance.choice([1, len(files)])):
                content = file.path.read_bytes()
                file.path.unlink()  # It may still be mapped.
                file.path.write_bytes(_damaged_bytes(content, chance))


def _damaged_bytes(content, chance):
    content = content.ljust(8)  # Earlier damage may have left too little to damage.
    start, stop = sorted(chance.randrange(len(content)) for _ in range(2))
    middle = chance.choice([b"", bytes(stop - start), content[start:stop] * 2])
    spliced = content[:start] + middle + content[stop:]
    return chance.choice([mutated(content, chance), content[:start], spliced])


def damaged_checkpoint(seed):
    """One that is accepted goes on exactly where it left off."""
    chance, stages = random.Random(seed), sorted({*pipelines.STAGES, *pipelines.REORDERING})
    recipe = 12, [(chance.choice(stages), chance.randint(1, 4)) for _ in range(chance.randrange(4))]
    dataset = pipelines.build(recipe, chance.choice([1, 2]))
    with iter(dataset) as iterator:
        list(islice(iterator, chance.randrange(8)))
        state, rest = iterator.state_dict(), list(iterator)
    for _ in range(20):
        with suppress(plait.PlaitError), iter(dataset) as iterator:
            iterator.load_state_dict(_damaged_json(json.loads(json.dumps(state)), chance))
            assert list(iterator) == rest


def _damaged_json(tree, chance):
    if not isinstance(tree, dict | list) or not tree or chance.random() < 0.1:
        near = [tree + 1, tree - 1, float(tree)] * 3 if isinstance(tree, int) else [tree]
        return chance.choice([*ODD_VALUES, *near, [tree]])
    key = chance.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if chance.random() < 0.15:
        del tree[key]
    else:
        tree[key] = _damaged_json(tree[key], chance)
    return tree
