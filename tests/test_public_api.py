"""The public names, signatures and flags are those in `public_api.txt`.

After adding one, run `python -m tests.test_public_api` to write the list anew. A line that goes or
changes breaks somebody's program.
"""

import dataclasses
import inspect
import re
from enum import Enum
from functools import cached_property
from importlib import import_module
from pathlib import Path

from typer import Context
from typer.main import get_command

from plait.cli import app

LIST = Path(__file__).with_name("public_api.txt")
MODULES = ("plait", "plait.data", "plait.ort", "plait.onnx_backend", "plait.ray", "plait.torch")
MODULES += ("plait.tasks", "plait.litert", "plait.serve")


def signature(function):
    """Without the types, which may be spelt in many ways."""
    found = inspect.signature(function)
    given = [each for each in found.parameters.values() if each.name != "self"]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in given]))


def is_ours(thing):
    return thing.__module__.partition(".")[0] == "plait"


def class_lines(name, kind):
    bases = [base.__name__ for base in kind.__bases__ if issubclass(base, Exception)]
    yield f"class {name}({', '.join(bases)})" if bases else f"class {name}"
    if issubclass(kind, Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in kind)
        return
    members = {k: v for base in filter(is_ours, kind.__mro__[::-1]) for k, v in vars(base).items()}
    fields = {f.name for f in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for key in sorted({*members, *fields}):
        member = members.get(key)
        is_special = key.startswith("__") and inspect.isfunction(member) and not fields
        if key.startswith("_") and not is_special:
            continue
        if key in fields or isinstance(member, property | cached_property):
            yield f"{name}.{key}"
        else:
            yield from lines(f"{name}.{key}", getattr(kind, key))


def lines(name, thing):
    if inspect.isclass(thing):
        yield from class_lines(name, thing)
    elif callable(thing):
        yield name + signature(thing)
    else:
        yield name if inspect.ismodule(thing) else f"{name} = {thing!r}"


def command_lines(name, command):
    yield name
    for each in command.params:
        is_option = each.param_type_name == "option"
        words = [*each.opts, *each.secondary_opts] if is_option else [each.name.upper()]
        words += ["VALUE"] * (is_option and not each.is_flag)
        words += ["..."] * (each.multiple or each.nargs < 0)
        words += re.findall(r"\w+(?:\|\w+)+", each.get_help_record(Context(command))[0])
        words += ["(required)"] if each.required else [f"= {each.default!r}"]
        yield " ".join([name, *words])
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        yield from command_lines(f"{name} {word}", inner)


def public_api():
    for module in map(import_module, MODULES):
        for name in sorted(module.__all__):
            yield from lines(f"{module.__name__}.{name}", getattr(module, name))
    yield from command_lines("$ plait", get_command(app))


def test_nothing_public_has_gone_or_changed():
    assert sorted(set(LIST.read_text().splitlines()) - set(public_api())) == []


def test_all_that_is_public_is_listed():
    assert sorted(set(public_api()) - set(LIST.read_text().splitlines())) == []


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in public_api()))
