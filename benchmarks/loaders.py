"""One job, reading and resizing JPEGs into batches, in each loader."""

from __future__ import annotations

import io
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import plait.data
from plait.ir import Array

BATCH, SIDE = 16, 224
# More images than any run reads.
EPOCHS = 10_000


@dataclass(frozen=True)
class Storage:
    """It is slow from one moment of the clock on."""

    paths: Sequence[str]
    slow_from: float

    def wait(self) -> None:
        if time.time() >= self.slow_from:
            time.sleep(0.05)

    def read(self, path: str) -> bytes:
        self.wait()
        return Path(path).read_bytes()

    def __len__(self) -> int:
        return len(self.paths) * EPOCHS

    def __getitem__(self, index: int) -> Array:
        return decode(self.read(self.paths[index % len(self.paths)]))


def decode(content: bytes) -> Array:
    return np.array(Image.open(io.BytesIO(content)).resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def decode_in_plait(content: bytes) -> Array:
    image = Image.open(io.BytesIO(content))
    return np.array(plait.data.resize(image, (SIDE, SIDE), Image.Resampling.BILINEAR))


def as_pixels(batch: Any) -> Array:
    return np.multiply(np.asarray(batch).transpose(0, 3, 1, 2), np.float32(1 / 255), order="C")


def through(batches: Iterable[Any], model: plait.Model | None) -> Iterable[Any]:
    return (model(as_pixels(batch)) for batch in batches) if model else batches


def in_plait(
    storage: Storage,
    model: plait.Model | None,
    readers: Any = plait.data.AUTOTUNE,
    decoders: Any = plait.data.AUTOTUNE,
    algorithm: str | None = None,
) -> Iterable[Any]:
    contents = plait.data.from_items(storage.paths).repeat().map(storage.read, parallelism=readers)
    batches = contents.map(decode_in_plait, parallelism=decoders).batch(BATCH)
    return (batches.map(as_pixels).infer(model) if model else batches).with_options(
        algorithm=algorithm
    )


def in_thread_pool(storage: Storage, model: plait.Model | None, threads: int) -> Iterable[Any]:
    def batches() -> Iterator[Array]:
        pool = ThreadPoolExecutor(threads)
        jobs = (pool.submit(storage.__getitem__, index) for index in cycle(range(len(storage))))
        ahead = deque(next(jobs) for _ in range(2 * max(threads, BATCH)))
        try:
            while True:
                yield np.stack(
                    [ahead.append(next(jobs)) or ahead.popleft().result() for _ in range(BATCH)]
                )
        finally:
            pool.shutdown(cancel_futures=True)

    return through(batches(), model)


def tf_data() -> Callable[[Storage, plait.Model | None], Iterable[Any]]:
    """With TensorFlow's own decoder, as its users would have it."""
    import tensorflow as tf

    def load(storage: Storage, model: plait.Model | None) -> Iterable[Any]:
        def read(path: Any) -> Any:
            if storage.slow_from < float("inf"):
                return tf.numpy_function(lambda p: storage.read(p.decode()), [path], tf.string)
            return tf.io.read_file(path)

        def resized(content: Any) -> Any:
            return tf.cast(tf.image.resize(tf.io.decode_jpeg(content, 3), (SIDE, SIDE)), tf.uint8)

        tune, paths = tf.data.AUTOTUNE, tf.data.Dataset.from_tensor_slices(list(storage.paths))
        return through(
            paths.repeat().map(read, tune).map(resized, tune).batch(BATCH).prefetch(tune), model
        )

    return load


def grain_default() -> Callable[[Storage, plait.Model | None], Iterable[Any]]:
    import grain

    return lambda storage, model: through(
        grain.MapDataset.source(storage).to_iter_dataset().batch(BATCH), model
    )


def data_loader() -> Callable[[Storage, plait.Model | None], Iterable[Any]]:
    from torch.utils.data import DataLoader

    return lambda storage, model: through(
        DataLoader(storage, BATCH, num_workers=2, multiprocessing_context="fork"), model
    )


# Each imports its library, which is not timed.
PEERS = {"tf.data": tf_data, "Grain": grain_default, "DataLoader": data_loader}
