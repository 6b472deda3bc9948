from collections import Counter

import pytest
import torch

from plait.compiler import pipeline
from plait.torch import expansion, splice
from plait.torch.backend import Backend


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def work(monkeypatch):
    """How often each costly step of compiling is taken."""
    counts = Counter()

    def count(owner, name, step):
        original = getattr(owner, name)

        def counted(*arguments, **named):
            counts[step] += 1
            return original(*arguments, **named)

        monkeypatch.setattr(owner, name, counted)

    count(expansion, "trace", "trace")
    count(Backend, "_through_aot_autograd", "aot_autograd")
    count(splice, "splice", "splice")
    count(pipeline, "compile_module", "compile")
    return counts
