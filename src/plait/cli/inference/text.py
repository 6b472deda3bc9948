"""Runs a model over lines of text, and puts the results back in the lines' order."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from plait.cli.inference.batches import MASK, TextInputs
from plait.cli.inference.pooling import Finish, find_token_axes
from plait.cli.inference.table import Column, Ragged, Table
from plait.cli.inference.tokens import Tokenizer, Tokens
from plait.cli.messages import counted, progress, say
from plait.cli.specs import RankedSpec, as_found, ranked
from plait.errors import InputError
from plait.ir import Array
from plait.model import Model
from plait.runtime.inputs import format_shape


def infer_text(
    model: Model,
    lines: Mapping[int, str],
    tokenizer: Tokenizer,
    max_length: int | None,
    finish: Finish,
) -> Table:
    inputs = TextInputs([ranked(spec, "input") for spec in model.inputs])
    specs = {spec.name: ranked(spec, "output") for spec in model.outputs}
    token_axes = {name: find_token_axes(spec, inputs.length) for name, spec in specs.items()}
    treatments = finish.treatments(list(specs.values()), token_axes)
    tokens = _tokenized(lines, tokenizer, inputs, max_length)
    numbers, lengths = list(lines), [len(line) for line in tokens]

    results: dict[str, dict[int, Array]] = {name: {} for name in treatments}
    with progress(len(lines), "lines") as advance:
        for batch in inputs.batches(lengths):
            feeds, mask = inputs.feeds([tokens[index] for index in batch], tokenizer.pad_id)
            try:
                outputs = model.run(feeds)
            except InputError as error:
                where = f"line {numbers[batch[0]]}, of {counted(lengths[batch[0]], 'token')}"
                raise InputError(
                    f"in the batch of {where}: {error}; check --max-length and --tokenizer"
                ) from None
            for name, output in outputs.items():
                _check_shape(specs[name], output, mask, token_axes[name])
                treatment = treatments[name]
                rows = treatment.without_padding(treatment.apply(output, mask), mask)
                results[name].update(zip(batch, rows, strict=False))
            advance(len(batch))

    identifiers: dict[str, Column] = {"line": np.array(numbers), "text": list(lines.values())}
    columns: dict[str, Column] = {}
    for name, by_index in results.items():
        rows = [by_index.pop(index) for index in range(len(lines))]
        if treatments[name].token_axes:
            identifiers["tokens"] = np.array(lengths)
            columns[name] = Ragged(rows)
        else:
            columns[name] = np.stack(rows)
    return Table(len(lines), identifiers, columns)


def _tokenized(
    lines: Mapping[int, str], tokenizer: Tokenizer, inputs: TextInputs, max_length: int | None
) -> list[Tokens]:
    fixed = inputs.length
    if max_length and fixed and max_length > fixed:
        raise InputError(f"--max-length is {max_length}, but the model takes only {fixed} tokens")
    limit = max_length or min(filter(None, (tokenizer.configured_limit(), fixed)), default=None)
    # Some tokenizers make tokens of trailing spaces, which nobody sees in an editor.
    tokens = tokenizer.encode([line.rstrip() for line in lines.values()], limit)
    for number, line in zip(lines, tokens, strict=True):
        if not len(line):
            raise InputError(f"line {number} gives no tokens: {lines[number]!r}")
        if fixed and not inputs.masked and len(line) != fixed:
            raise InputError(
                f"line {number} has {counted(len(line), 'token')}, but the model takes exactly "
                f"{fixed}, and has no {MASK} to hide padding: export it with a variable length"
            )
    if cut := [number for number, line in zip(lines, tokens, strict=True) if line.cut]:
        total = counted(len(lines), "line")
        say(f"Cut {len(cut):,} of {total} at {limit} tokens; the first is line {cut[0]}.")
    return tokens


def _check_shape(spec: RankedSpec, output: Array, mask: Array, token_axes: tuple[int, ...]) -> None:
    rows, length = mask.shape
    as_declared = len(as_found(spec, "output", output).shape) == len(spec.shape)
    by_line = as_declared and output.shape[:1] == (rows,)
    if not by_line or any(output.shape[axis] != length for axis in token_axes):
        raise InputError(
            f"output {spec.name!r} has the shape {format_shape(output.shape)} for "
            f"{counted(rows, 'line')} of {counted(length, 'token')}, so cannot be split by line"
        )
