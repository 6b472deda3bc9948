"""Reads a GGUF file's metadata, and maps its tensors. Every length is checked against the file.

The `gguf` package's own reader makes several arrays of each string, and so takes seconds over a
vocabulary.
"""

from __future__ import annotations

import math
import mmap
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plait.frontends.weights.matrices import Matrix
from plait.ops.encodings import BYTE, ggml_encodings
from plait.support.errors import ModelError, UnsupportedError

# By their numbers in the file: the types of metadata as `struct` spells them, and of tensors.
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TENSOR_TYPES = """F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K
IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16
- - - TQ1_0 TQ2_0 - - - MXFP4"""
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_LENGTH = struct.Struct("<Q")


class _Place(NamedTuple):
    shape: tuple[int, ...]  # The outermost axis first.
    kind: int
    offset: int


class Gguf(Mapping[str, Matrix]):
    """Its tensors by name. A vector is a matrix of one row."""

    def __init__(self, path: Path, reads_vocabulary: bool = True) -> None:
        self._label, self._at, self._reads_vocabulary = repr(str(path)), 0, reads_vocabulary
        try:
            with path.open("rb") as file:
                self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._read_header()
        except OSError as error:
            raise ModelError(f"cannot read {self._label}: {error.strerror}") from None
        except (struct.error, ValueError, OverflowError) as error:
            raise self._damaged(str(error)) from None

    def __getitem__(self, name: str) -> Matrix:
        shape, kind, offset = self._places[name]
        type_name = dict(enumerate(_TENSOR_TYPES.split())).get(kind, "-")
        encoding = ggml_encodings().get(type_name)
        if not encoding and type_name not in _FLOATS:
            found = f"of the unknown type {kind}" if type_name == "-" else type_name
            known = ", ".join([*_FLOATS, *ggml_encodings()])
            raise UnsupportedError(f"the tensor {name!r} is {found}, and Plait reads {known}")
        if type_name == "BF16":
            import ml_dtypes  # noqa: F401  It gives NumPy that type's name.
        rows, width = math.prod(shape[:-1]), shape[-1]
        if encoding and width % encoding.superblock:
            raise self._damaged(f"the rows of {name!r} are not whole blocks")
        dtype = BYTE if encoding else np.dtype(_FLOATS[type_name])
        width = width // encoding.superblock * encoding.size if encoding else width
        if self._data + offset + rows * width * dtype.itemsize > len(self._content):
            raise self._damaged(f"it ends before the tensor {name!r} does")
        stored = np.frombuffer(
            self._content, BYTE, rows * width * dtype.itemsize, self._data + offset
        )
        return Matrix(stored.view(dtype).reshape(rows, width), encoding)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def _read_header(self) -> None:
        magic, version, tensors, entries = self._unpack("4sIQQ")
        if magic != b"GGUF":
            raise ValueError("it does not begin as a GGUF file does")
        if version not in (2, 3):
            raise UnsupportedError(f"{self._label} is not little-endian GGUF of version 2 or 3")
        self.metadata: dict[str, Any] = {
            self._string(): self._value(*self._unpack("I")) for _ in range(entries)
        }
        if self.metadata.get("split.count", 1) not in (0, 1):
            raise UnsupportedError(
                f"{self._label} is one part of a model: join them with `llama-gguf-split --merge`"
            )
        self._places = {self._string(): self._place() for _ in range(tensors)}
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 4 or alignment.bit_count() != 1:
            raise ValueError(f"its alignment is {alignment!r:.40}")
        if len(self._places) < tensors or any(x.offset % alignment for x in self._places.values()):
            raise ValueError("its tensors are misaligned, or share a name")
        self._data = self._at + -self._at % alignment

    def _place(self) -> _Place:
        (rank,) = self._unpack("I")
        if not 1 <= rank <= 4 or 0 in (shape := self._unpack(f"{rank}Q")[::-1]):
            raise ValueError("a tensor has no elements, or over four axes")
        return _Place(shape, *self._unpack("IQ"))

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind in _SCALARS:
            return self._unpack(_SCALARS[kind])[0]
        inner, count = self._unpack("IQ") if kind == _ARRAY else (kind, 0)
        if inner == _STRING:
            return self._strings(count, self._reads_vocabulary)
        if inner not in _SCALARS:
            raise ValueError(f"its metadata has a value of the type {inner}")
        return list(self._unpack(f"{count}{_SCALARS[inner]}"))

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int, keeps: bool = True) -> list[str]:
        """A vocabulary has hundreds of thousands, so the loop is kept tight."""
        content, end, size, length_at = (
            self._content,
            self._at,
            len(self._content),
            _LENGTH.unpack_from,
        )
        found = []
        for _ in range(count):
            start = end + 8
            if (end := start + length_at(content, end)[0]) > size:
                raise ValueError("it ends within its header")
            if keeps:
                found.append(content[start:end].decode())
        self._at = end
        return found

    def _unpack(self, form: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{form}", self._content, self._at)
        self._at += struct.calcsize(f"<{form}")
        return values

    def _damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self._label} is damaged or truncated ({reason}): download it again")
