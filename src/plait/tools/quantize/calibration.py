"""Runs the float model on samples, and settles every grid and every layer's int8 weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from plait.ir import Array
from plait.support.errors import InputError
from plait.support.options import Options
from plait.tools.quantize.layers import Layer, layers_of
from plait.tools.quantize.network import Network
from plait.tools.quantize.placement import place
from plait.tools.quantize.ranges import Grid, Histogram
from plait.tools.quantize.rounding import Rounded, round_weights

# The rows of a layer's input that are kept: so many for each of its weights in a channel.
_ROWS_PER_INPUT, _LEAST_ROWS = 4, 4096
# The most that the rows take at a time. Past it, the samples are run again for further layers.
_ROW_BYTES = 2 << 30


@dataclass(frozen=True)
class Calibration:
    network: Network
    layers: list[Layer]
    grids: dict[str, Grid]
    weights: dict[Layer, Rounded]


def calibrate(
    network: Network, feeds: Sequence[Mapping[str, Array]], options: Options
) -> Calibration:
    layers = layers_of(network)
    placement = place(network, layers)
    names = list(dict.fromkeys([*(layer.input for layer in layers), *placement.stored]))
    histograms = {name: Histogram() for name in names if name not in placement.same_grid}
    grids: dict[str, Grid] = {}
    weights: dict[Layer, Rounded] = {}
    random = np.random.default_rng(0)
    with network.compiled(options, names) as model:
        for part in _parts(layers):
            rows: dict[Layer, list[Array]] = {layer: [] for layer in part}
            for each in feeds:
                tensors = model.run(each)
                for name in () if grids else histograms:
                    histograms[name].add(_needed(tensors, name, placement.partners))
                for layer in part:
                    most = -(-_wanted_rows(layer) // len(feeds))
                    rows[layer].append(layer.rows(tensors[layer.input], most, random))
            grids = grids or _grids(histograms, placement.same_grid)
            for layer in part:
                seen = np.concatenate(rows.pop(layer), 1)
                weights[layer] = round_weights(layer, seen, grids[layer.input])
    return Calibration(network, layers, grids, weights)


def _needed(tensors: Mapping[str, Array], name: str, partners: Mapping[str, str]) -> Array:
    """Where a `Relu` will discard a sum, a term need only be low enough to keep it so."""
    if name not in partners:
        return tensors[name]
    x, limit = tensors[name], -tensors[partners[name]]
    return np.where(x <= limit, np.minimum(limit, 0), x)


def _grids(histograms: Mapping[str, Histogram], same: Mapping[str, str]) -> dict[str, Grid]:
    for name, histogram in histograms.items():
        if not histogram.is_finite:
            raise InputError(f"the samples give a NaN or an infinity in the tensor {name!r}")
    grids = {name: histogram.grid() for name, histogram in histograms.items()}
    return grids | {name: grids[source] for name, source in same.items()}


def _wanted_rows(layer: Layer) -> int:
    return max(_ROWS_PER_INPUT * layer.weights.size // layer.channels, _LEAST_ROWS)


def _parts(layers: Sequence[Layer]) -> list[list[Layer]]:
    parts: list[list[Layer]] = []
    room = 0
    for layer in layers:
        size = _wanted_rows(layer) * layer.groups * layer.weights.nbytes // layer.channels
        if size > room:
            parts.append([])
            room = _ROW_BYTES
        parts[-1].append(layer)
        room -= size
    return parts
