"""Writes docs/operators.md from the lowerings, ONNX's schemas and ONNX Runtime's kernels."""

from __future__ import annotations

import inspect
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import onnx

from plait.frontends.onnx import opaque, ort_fallback
from plait.frontends.onnx.catalogue import OLDEST_OPSET, full_name
from plait.frontends.onnx.operators import find_lowering, operator_names
from plait.support import real_onnxruntime

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"

TEMPLATE = """\
# ONNX operators

<!-- Generated: run `python scripts/list_operators.py` after a change to the importer. -->

Plait reads opsets from {oldest} to the newest that the installed `onnx` package knows, with
model-local functions, sequences, optionals and every element type. An older file loads if its
operators had not changed by opset {oldest}.
The lists are for onnx {version} and ONNX Runtime {ort_version}.

It also reads what ONNX Runtime's quantisers and optimisers write for the CPU, at every level, and
the experimental operators that ONNX dropped in opset 10.

An operator that Plait lacks [runs on ONNX Runtime](#run-by-onnx-runtime), if that is installed.
Those that nothing runs are one `UnsupportedError` at load, which lists them all. `plait.load` gives
one warning for the nodes that run on the reference backend, `onnx.reference` or ONNX Runtime, or
refuses them under `strict`.

## Lowered to the IR

A rare form that a lowering does not cover goes to the operator's function body, or to ONNX Runtime.
Operators that only move complex numbers run on `onnx.reference`.

{lowered}

| Operator | Notes |
|---|---|
{notes}

Where the specification is silent:

- An index out of range is an `InputError`, unless the result is empty.
- An integer divided by zero is an error.
- A float that the integer type cannot hold is cast to an unspecified number.
- A NaN in a pool's window gives NaN.
- As in ONNX Runtime, `count_include_pad` does not count what `ceil_mode` adds.

A model that magnifies rounding cannot agree closely between any two runtimes. Dynamic quantisation
does, since one rounding that falls the other way changes every later layer. So does a phase taken
from an STFT, as in Kokoro. In the first and last bins Plait gives PyTorch's π, on which the model
was trained, and ONNX Runtime gives π or -π as its rounding noise falls.

Plait's sums of int8 products are exact. On x86 without VNNI, ONNX Runtime's saturate unless
`session.x64quantprecision` is set or the weights have a reduced range, and then its results differ.

### Classical models and strings

The numeric operators of `ai.onnx.ml` compile like any others, trees included. A tree's comparisons
are exact, even of float32 features with float64 thresholds, and votes are summed in float64.
A linear model that was exported for float64 compiles if it has at most 32 outputs.
Strings and maps are handled in Python on the host. `strict` allows that,
but a model that has them gets no proof of its batch. Regular expressions are RE2's. A NaN or `None`
among an input's strings is the string `"nan"` or `"None"`, as in ONNX Runtime.

`PROBIT` is Winitzki's approximation, as in ONNX Runtime: it is within 0.2% of the true quantile for
probabilities from 0.001 to 0.999. A softmax leaves a single score as it is. A tree classifier with
two classes and votes for only one gives `[1 - s, s]` if no weight is negative and the transform is
not `LOGISTIC`, and otherwise `[-s, s]`. A regressor with one target counts only the first vote of
each leaf.

Plait follows the specification in these cases, where ONNX Runtime does not:

| Case | Plait | ONNX Runtime |
|---|---|---|
| `LOGISTIC` on a regressor's one target, or `PROBIT` on SVMRegressor | Applies it | Ignores it |
| The label of two classes, with `LOGISTIC` and no negative leaf | Turns at 0 | Turns at 0.5 |
| The label of two classes that both get trees' votes | By the higher score | 0 or 1, by a sign |
| Two classes with two `base_values` | Both columns are scores | One column is lost |
| The label of two classes, in an SVM without vectors | By the higher score | Mostly the second |
| A regressor's target that no leaf votes for | Its base value | 0 |
| TreeEnsemble's `post_transform` of 1 and 2 | Softmax, and logistic | The other way round |
| NaN at `BRANCH_NEQ` | Follows `nodes_missing_value_tracks_true` | Takes the true branch |
| `BRANCH_MEMBER` | Compares exactly | Takes only integer sets, and may truncate the feature |
| Scaler and Imputer on three axes or more | The last axis holds the features | The second does |

## Expanded from their function bodies

{expanded}

## Run by `onnx.reference`

{opaque}

## Run by ONNX Runtime

These are all the other operators for which ONNX Runtime has a CPU kernel. They need
`pip install onnxruntime`, as do the forms that the notes above leave out.

{on_onnxruntime}

Each such node is a session of its own, with the model's `threads`, and the rest of the model is
compiled as usual. That works after `plait.ort.install()` too. Naming `"onnxruntime"` in `backends`
or in a pin asks for it, so that there is no warning and `strict` allows it.

- A timeout or Ctrl-C takes effect when the node has finished.
- The model gets no proof of its batch, and the sizes after the node are dynamic.
- The node's inputs must be tensors, of NumPy's own element types unless they are constants. Its
  weights must be under 2 GB.

## Not supported

{missing}

The same holds for the `com.microsoft` operators that have no CPU kernel in ONNX Runtime, unless
they are listed above. Its tools write these for CUDA: `PackedAttention` and the rest of the
packing mode, `PagedAttention`, `DecoderMaskedSelfAttention` and the `QOrdered` family.
"""


def note(name: str) -> str:
    """The first paragraph of the docstring of an operator's newest lowering."""
    function = find_lowering(name, sys.maxsize).function
    text = inspect.getdoc(function) if inspect.isfunction(function) else None
    return " ".join((text or "").split("\n\n")[0].split()).replace("|", "\\|")


def render() -> str:
    lowered = operator_names()
    others = defaultdict(set)
    for schema in onnx.defs.get_all_schemas():
        node = onnx.helper.make_node(schema.name, [], ["y"], domain=schema.domain)
        if (name := full_name(node)) in lowered:
            continue
        if schema.has_function or schema.has_context_dependent_function:
            others["expanded"].add(name)
        else:
            known = opaque.is_implemented(node, {"": 1, schema.domain: schema.since_version})
            others["opaque" if known else "missing"].add(name)

    ort = real_onnxruntime.load()
    kernels = {f"{domain}.{name}".lstrip(".") for domain, name in ort_fallback.kernels(ort)}
    left = kernels.difference(lowered, others["expanded"], others["opaque"])

    def listed(names: set[str] | list[str]) -> str:
        return textwrap.fill(", ".join(sorted(names)), 100)

    return TEMPLATE.format(
        oldest=OLDEST_OPSET,
        version=".".join(onnx.__version__.split(".")[:2]),
        ort_version=".".join(ort.__version__.split(".")[:2]),
        lowered=listed(lowered),
        on_onnxruntime=listed(left),
        notes="\n".join(f"| {name} | {note(name)} |" for name in lowered if note(name)),
        **{kind: listed(others[kind]) for kind in ("expanded", "opaque", "missing")},
    )


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
