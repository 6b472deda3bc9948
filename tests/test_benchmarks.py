from pathlib import Path

import numpy as np

import plait
from benchmarks import chart, decoding
from plait.backends.cpu.executable import CpuExecutable
from plait.runtime import lru
from tests.models import model


def test_a_cold_generation_plans_every_step_each_time(monkeypatch):
    monkeypatch.setattr(lru, "SIGNATURES", lru.SIGNATURES)  # Put back afterwards.
    bind, plans = CpuExecutable.bind, []
    monkeypatch.setattr(CpuExecutable, "bind", lambda *sizes: plans.append(sizes) or bind(*sizes))
    script = decoding.Decoding((1,) * 8, cold=True)
    script.set_up("plait")
    loaded = plait.load(model("y = Concat(x, [1.0], axis=0)", x="float32[n]"))
    for _ in range(2):
        x = np.ones(1, np.float32)
        for _ in script.steps:
            x = loaded(x)
    assert len(plans) == 2 * len(script.steps)


def test_the_chart_shows_the_present_table():
    docs = Path(__file__).parents[1] / "docs"
    ratios = chart.speedups((docs / "performance.md").read_text("utf-8"))
    drawing = (docs / "speed.svg").read_text("utf-8")
    assert len(ratios) == 11
    assert all(label in drawing and f"{x:.2f}×" in drawing for label, x in ratios.items())
