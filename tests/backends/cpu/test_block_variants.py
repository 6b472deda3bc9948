"""Block-quantised weights on each kind of dot product, and on AMX, against plain NumPy."""

from itertools import product

import numpy as np
import pytest

from plait.frontends.weights.matrices import Matrix
from plait.ops.encodings import ggml_encodings, nbits_encoding
from tests.backends.cpu.guards import assert_close
from tests.backends.cpu.test_blocks import ROWS, compiled, random_matrix, rounded
from tests.backends.cpu.variants import RUNNABLE, compiling_for
from tests.models import noise

# The bits, the block, and whether there are zero points.
NBITS = {
    "2x32": (2, 32, False),
    "4x16z": (4, 16, True),
    "4x64": (4, 64, False),
    "8x32": (8, 32, False),
    "8x128z": (8, 128, True),
    "4x256": (4, 256, False),
}
NAMES = [*ggml_encodings(), *NBITS]
QUICK = {
    "amx": ("Q4_0", "Q5_1", "4x64"),
    "avx512-vnni": ("Q8_0",),
    "avx512": ("Q5_0",),
    "avx-vnni": ("Q4_1",),
}
# Around every tile's height, and the counts from which AMX takes a first and a second square.
COUNTS = (0, 1, 2, 3, 4, 5, 6, 7, 12, 15, 16, 17, 27, 28, 32)
needs_x86 = pytest.mark.skipif("amx" not in RUNNABLE, reason="only x86 has or emulates AMX")


def nbits_matrix(bits, block, has_points, depth):
    """The first two rows hold the extreme levels."""
    random, shape = np.random.default_rng(0), (ROWS, depth // block)
    levels = random.integers(0, 1 << bits, (*shape, block), np.uint8)
    levels[0], levels[1] = 0, (1 << bits) - 1
    scales, points = noise(*shape, 1), random.integers(0, 1 << bits, (*shape, 1), np.uint8)
    shifts = np.arange(0, 8, bits, np.uint8)
    stored = (levels.reshape(*shape, -1, len(shifts)) << shifts).sum(-1, np.uint8)
    stored = np.concatenate([scales.view(np.uint8), stored, *[points] * has_points], -1)
    weights = (levels.astype(np.float32) - (points if has_points else 1 << bits - 1)) * scales
    matrix = Matrix(stored.reshape(ROWS, -1), nbits_encoding(bits, block, has_points))
    return matrix, weights.reshape(ROWS, depth)


def matrix_of(name, least_depth):
    """With an odd number of superblocks."""
    size = NBITS[name][1] if name in NBITS else ggml_encodings()[name].superblock
    depth = (-(-least_depth // size) | 1) * size
    return nbits_matrix(*NBITS[name], depth) if name in NBITS else random_matrix(name, ROWS, depth)


def assert_right_whatever_the_batch(matrix, weights, rows, counts):
    run, x = compiled(matrix, "cpu"), noise(rows, matrix.shape[1])
    x[1, :128], x[2], x[3], x[4] = 0, np.sign(x[2]), 1, -1  # Sums as small and as large as can be.
    whole, gathered = run(x, ids := [ROWS - 1, 0, 15, 16])
    expected = rounded(x, matrix.encoding.layout.block) @ weights.T + np.arange(ROWS)
    assert_close(whole, expected.astype(np.float32))
    assert_close(gathered, weights[ids])
    for part in [*map(slice, counts), *(slice(i, i + 1) for i in range(rows))]:
        np.testing.assert_array_equal(run(x[part], [0])[0], whole[part])


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        pytest.param(
            variant, name, marks=() if name in QUICK.get(variant, ()) else pytest.mark.long
        )
        for variant, name in product(RUNNABLE, NAMES)
    ],
)
def test_each_encoding(variant, name):
    with compiling_for(variant):
        assert_right_whatever_the_batch(*matrix_of(name, 512), 45, COUNTS)


@needs_x86
def test_squares_reach_back_into_the_item_before():
    """So small a cache gives each item 16 rows. The number of blocks is even here."""
    with compiling_for("amx", l2_bytes=16 << 10):
        assert_right_whatever_the_batch(*random_matrix("Q8_0", ROWS, 512), 61, (17, 28, 33, 43, 48))


@needs_x86
def test_nan_and_infinity_stay_in_their_rows():
    x = noise(29, 512)
    x[3, 40], x[14, 511] = np.nan, np.inf
    with compiling_for("amx"):
        y, _ = compiled(random_matrix("Q4_0", ROWS, 512)[0], "cpu")(x, [0])
    assert np.isnan(y[[3, 14]]).all()
    assert np.isfinite(np.delete(y, [3, 14], 0)).all()
