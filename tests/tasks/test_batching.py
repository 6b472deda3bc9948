import numpy as np
import pytest

from plait.runtime.inputs import TensorSpec
from plait.tasks.text.batching import Budget, TextInputs


@pytest.mark.parametrize("budget", [Budget(), Budget.when_packed(1)])
def test_batches_hold_little_padding(budget):
    specs = [TensorSpec(n, np.dtype("i8"), ("b", "n")) for n in ("input_ids", "attention_mask")]
    lengths = np.random.default_rng(0).geometric(0.03, 2000)
    batches = list(TextInputs(specs).batches(lengths.tolist(), lambda _: 2000, budget))
    sizes = [len(batch) * lengths[batch].max() for batch in batches]
    assert sorted(np.concatenate(batches)) == list(range(2000))
    assert max(sizes) <= budget.tokens < 2 * np.median(sizes)
    assert lengths.sum() >= (1 - budget.padding) * sum(sizes)
