"""The op cases whose rows are proved independent are those in `proved_batches.txt`, and are so.

After adding a case or a proof, run `python -m tests.ops.test_batch_proofs` to write the list anew.
A line that goes is a model that no longer takes any batch.
"""

from pathlib import Path

import numpy as np
import pytest

import plait
from plait.frontends.onnx import import_model
from plait.passes.batch.search import infer_batching
from tests.cases import CASES, DECLARATIONS
from tests.models import assert_agree

LIST = Path(__file__).with_name("proved_batches.txt")
PINNED = set(LIST.read_text().splitlines())


def line(case, declaration):
    return f"{declaration} {case}".replace("\n", ";")


def batch_of(case, declaration):
    """Its axes and its size, unless there is no proof, or one input is broadcast along it."""
    batching = infer_batching(import_model(case.model(declaration)))
    if isinstance(batching, str):
        return None
    inputs = zip(case.feeds.values(), batching.inputs, strict=True)
    sizes = {x.shape[axis] for x, axis in inputs if axis is not None}
    return (batching, *sizes) if len(sizes) == 1 and 0 not in sizes else None


@pytest.mark.filterwarnings("ignore:batch_size has no effect")
@pytest.mark.parametrize("declaration", DECLARATIONS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_rows_that_are_said_to_be_independent_are(case, declaration):
    """Rows may then be repeated, left out and put in any order, and the results follow them."""
    batch = batch_of(case, declaration)
    assert bool(batch) == (line(case, declaration) in PINNED)
    if batch:
        batching, size = batch
        order = [size - 1, 0, 0, size // 2, size - 1]
        inputs = zip(case.feeds.items(), batching.inputs, strict=True)
        feeds = {name: x if axis is None else x.take(order, axis) for (name, x), axis in inputs}
        results = zip(map(np.asarray, case.expected()), batching.outputs, strict=True)
        expected = [y if axis is None else y.take(order, axis) for y, axis in results]
        source = case.model(declaration)
        loaded = plait.load(source, backends=["reference"], batch_size=2, cache_dir=False)
        assert_agree(loaded.run(feeds).values(), expected)


if __name__ == "__main__":
    proved = (line(case, each) for case in CASES for each in DECLARATIONS if batch_of(case, each))
    LIST.write_text("".join(f"{each}\n" for each in dict.fromkeys(proved)))
