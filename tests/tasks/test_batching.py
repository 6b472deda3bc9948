import numpy as np

from plait.runtime.inputs import TensorSpec
from plait.tasks.text.batching import BATCH_TOKENS, MAX_PADDING, TextInputs


def test_batches_hold_little_padding():
    specs = [TensorSpec(n, np.dtype("i8"), ("b", "n")) for n in ("input_ids", "attention_mask")]
    lengths = np.random.default_rng(0).geometric(0.03, 2000)
    batches = list(TextInputs(specs).batches(lengths.tolist(), lambda _: 2000))
    sizes = [len(batch) * lengths[batch].max() for batch in batches]
    assert sorted(np.concatenate(batches)) == list(range(2000))
    assert max(sizes) <= BATCH_TOKENS < 2 * np.median(sizes)
    assert lengths.sum() >= (1 - MAX_PADDING) * sum(sizes)
