"""What the operators on images refuse, and how they say so."""

import numpy as np
import pytest

import plait
from tests.models import model, noise

IMAGE = "float32[1, 2, 4, 4]"


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("Resize(x)", "either scales or sizes"),
        ("Resize(x, None, [1.0, 1, 2, 2], [1, 2, 8, 8])", "either scales or sizes"),
        ("Resize(x, None, [2.0, 2])", "expected 4 scales, found 2"),
        ("Resize(x, None, [1.0, 1, 0, 2])", "must be positive"),
        ("Resize(x, None, [1.0, 1, nan, 2])", "must be positive"),
        ("Resize(x, None, None, [1, 2, -1, 2])", "at least 0, found -1"),
        ("Resize(x, None, [1.0, 1, 2, 2], mode='area')", "mode must be one of"),
        ("Resize(Slice(x, [0], [0], [2]), None, None, [1, 2, 3, 3])", "from an empty axis"),
        ("ConvTranspose(x, W, pads=[4, 0, 4, 0])", "size at least 0, found -2"),
        ("ConvTranspose(x, W, group=3)", "do not make 3 groups"),
        ("ConvTranspose(x, W, output_padding=[1])", "does not have 2 axes"),
        ("GridSample(x, x)", "expected 2 coordinates, found 4"),
        ("LpPool(x, kernel_shape=[2, 2], p=0)", "p must be positive"),
        ("Col2Im(Reshape(x, [1, 4, 8]), [4, 4], [2, 2])", "expected 9 blocks, found 8"),
        ("DepthToSpace(x, blocksize=2)", "cannot divide 2 into 4"),
        ("SpaceToDepth(x, blocksize=-2)", "must be positive"),
        ("DFT(x)", "last axis of size 1 or 2"),
    ],
)
def test_malformed_nodes(call, complaint):
    with pytest.raises(plait.ModelError, match=f"node 'y'.*{complaint}"):
        plait.load(model(f"y = {call}", x=IMAGE, W=noise(2, 3, 3, 3)))


@pytest.mark.parametrize(
    ("call", "declared", "given"),
    [
        ("Resize(x, None, None, v)", "int64[4]", np.int64([1, 2, -3, 4])),
        ("Resize(x, None, v)", "float32[4]", np.float32([1, 1, -2, 2])),
        ("Resize(x, None, v)", "float32[4]", np.float32([1, 1, np.nan, 2])),
        ("Resize(x, None, v)", "float32[4]", np.float32([1, 1, 1e15, 2])),
        ("RoiAlign(x, [[0.0, 0, 2, 2]], v)", "int64[1]", np.int64([1])),
        ("RoiAlign(x, v, [0])", "float32[1, 4]", np.float32([[0, 0, np.inf, 2]])),
    ],
)
def test_bad_data(call, declared, given, backend):
    loaded = plait.load(model(f"y = {call}", x=IMAGE, v=declared), backends=[backend])
    with pytest.raises(plait.PlaitError):
        loaded(noise(1, 2, 4, 4), given)
