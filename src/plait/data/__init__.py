"""An input pipeline that tunes itself.

plait.data.from_files("photos/*.jpg").map(read).map(decode).batch(32).infer(model)
"""

from plait.data.dataset import (
    Dataset,
    from_files,
    from_generator,
    from_items,
    from_lines,
    from_parquet,
)
from plait.data.images import resize
from plait.data.iterator import DatasetIterator
from plait.data.settings import AUTOTUNE, INFINITE, UNKNOWN
from plait.data.stats import StageStats, Stats

__all__ = [
    "AUTOTUNE",
    "INFINITE",
    "UNKNOWN",
    "Dataset",
    "DatasetIterator",
    "StageStats",
    "Stats",
    "from_files",
    "from_generator",
    "from_items",
    "from_lines",
    "from_parquet",
    "resize",
]
