"""Turns safetensors and their `config.json` into a module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from plait.frontends.architectures.config import (
    DECODER,
    ENCODER,
    FIRST_TOKEN,
    Head,
    label_count,
    read_config_at,
)
from plait.frontends.architectures.encoder import Encoder
from plait.frontends.architectures.families import FAMILIES, HEADS, architecture_of
from plait.frontends.architectures.heads import head_modules, outputs_of, reads_first_token
from plait.frontends.architectures.packing import Packing
from plait.frontends.architectures.parameters import Parameters
from plait.frontends.formats import Wanted
from plait.frontends.weights.safetensors import CONFIG, Checkpoint
from plait.ir import I64, Batching, Module, TensorType, Value, dims
from plait.ir.source import Wiring
from plait.ops import Builder
from plait.support.errors import InputError, ModelError, closest

# Constants that older releases of transformers saved among the weights.
_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")


def import_model(path: Path, wanted: Wanted) -> Module:
    checkpoint, config = Checkpoint(path), read_config_at(path.with_name(CONFIG))
    outputs, pins, signature = wanted.outputs, wanted.pins, wanted.signature
    if signature not in (None, *(known := [ENCODER, FIRST_TOKEN, DECODER])):
        raise InputError(f"signature is {signature!r}; safetensors have {known}")
    if signature == DECODER:
        from plait.frontends.architectures.decoders.importer import import_checkpoint

        return import_checkpoint(checkpoint, config, wanted)
    if config["model_type"] in FAMILIES and (signature or Head.of(config) in HEADS):
        return _encoder(checkpoint, config, outputs, pins, signature)

    from plait.frontends.architectures.exported import import_through_export

    return import_through_export(path, config, pins, signature).giving(outputs)


def _encoder(
    checkpoint: Checkpoint,
    config: Mapping[str, Any],
    outputs: Sequence[str],
    pins: Mapping[str, str],
    signature: str | None,
) -> Module:
    design, own_head = architecture_of(config), Head.of(config)
    head = Head.NONE if signature else own_head
    batch, length = dims.symbol("batch"), dims.symbol("length")
    names = ["input_ids", "attention_mask", *["token_type_ids"] * design.takes_token_types]
    ids, mask, *types = inputs = [Value(TensorType(I64, (batch, length)), name=n) for n in names]

    b = Builder()
    parameters = Parameters(b, checkpoint, design.names.prefix, pins)
    with b.active():
        parameters.enter("packing", "Packing")
        b.need.at_most(1, length, "a row needs at least {} token, found {}")
        encoder = Encoder(b, design, parameters, Packing(b, mask))
        first_only = signature == FIRST_TOKEN or reads_first_token(head, design)
        states = encoder.encode(ids, types[0] if types else None, first_only=first_only)
        if signature == FIRST_TOKEN:
            results = {"last_hidden_state": b.unsqueeze(states, 1)}
        else:
            results = outputs_of(head, encoder, states, label_count(config))
    parameters.refuse_unread([*_BUFFERS, *design.names.unused, *head_modules(own_head, design)])

    known = results | {source.name: value for source, value in parameters.norms.items()}
    for name in set(outputs) - known.keys():
        raise ModelError(f"nothing defines the output {name!r}{closest(name, known)}")
    wanted = tuple(outputs or results)
    batching = Batching((0,) * len(inputs), (0,) * len(wanted), None, "its architecture says so")
    return Module(
        b.graph(inputs, [known[name] for name in wanted]),
        wanted,
        sources=tuple(parameters.sources),
        wiring=tuple(Wiring(source, (), (source.name,)) for source in parameters.norms),
        # Inner tensors are packed, and so have no batch axis.
        batching=batching if results.keys() >= set(wanted) else None,
    )
