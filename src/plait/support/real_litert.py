"""The packages whose names `plait.litert.install` takes. Plait imports them only through these."""

from plait.support.stand_ins import RealPackage

LITERT, TFLITE_RUNTIME = (
    RealPackage(name, is_shared=lambda submodule: submodule != "interpreter")
    for name in ("ai_edge_litert", "tflite_runtime")
)
