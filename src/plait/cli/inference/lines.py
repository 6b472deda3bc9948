"""Reads a text file as numbered lines."""

from __future__ import annotations

from pathlib import Path

from plait.errors import InputError

# A pipe has no suffix.
SUFFIXES = (".txt", "")

_REMEDY = "name its encoding, such as --encoding cp1252 or --encoding utf-16"


def read_lines(path: Path, encoding: str) -> dict[int, str]:
    """The lines that are not blank, by the numbers that an editor gives them."""
    label = repr(str(path))
    try:
        text = path.read_text(encoding)
    except OSError as error:
        raise InputError(f"cannot read {label}: {error.strerror}") from None
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not a known text encoding") from None
    except UnicodeError as error:
        raise InputError(f"{label} is not {encoding.upper()}{_place(error)}: {_REMEDY}") from None
    # UTF-16 without a byte-order mark is often valid UTF-8, with every other character a NUL.
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{label} has a NUL character on line {line}: remove it, "
            f"or if the file is not {encoding.upper()}, {_REMEDY}"
        )
    # Not `splitlines`, which also splits at form feeds and Unicode separators.
    lines = text.removeprefix("\ufeff").split("\n")
    numbered = {number: line for number, line in enumerate(lines, 1) if line.strip()}
    if not numbered:
        raise InputError(f"{label} holds no text")
    return numbered


def _place(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return ""
    line = error.object.count(b"\n", 0, error.start) + 1
    return f" (byte 0x{error.object[error.start]:02x} on line {line})"
