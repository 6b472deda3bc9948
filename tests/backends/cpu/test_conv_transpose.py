"""Filters that are not finite reach only the results that the definition gives them."""

import numpy as np

from tests.backends.cpu.guards import check
from tests.models import noise


def test_as_an_input():
    filters = noise(4, 3, 2)
    filters[3, 1, 0] = np.inf
    check(
        "y = ConvTranspose(x, W, strides=[2], dilations=[2], pads=[1, 0], group=2) + 0.5",
        feeds=lambda _: {"W": filters},
        x="float32[1, 4, 3]",
        W="float32[4, 3, 2]",
    )


def test_as_a_constant():
    check("y = ConvTranspose(x, W)", x="float32[1, 1, 1]", W=np.float32([[[np.nan, 3]]]))
