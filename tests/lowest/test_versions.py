"""`make test-lowest` runs this, with the lowest version of each dependency first on the path."""

import ast
import pkgutil
from importlib import metadata
from pathlib import Path

import pytest
from packaging.version import Version

import plait
from scripts.lowest_versions import lowest_versions

LOWEST = Path(__file__).parents[2] / "build" / "lowest"


@pytest.mark.parametrize(("name", "version"), lowest_versions().items())
def test_the_lowest_version_is_the_one_in_use(name, version):
    assert Version(metadata.version(name)) == Version(version)


def names_used(tree):
    """What a module imports, and the attributes that it reads of that, as dotted names."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield prefix + alias.name
                imported[alias.asname or alias.name] = prefix + alias.name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, *path = ast.unparse(node).split(".")
            if root in imported and all(map(str.isidentifier, path)):
                yield ".".join([imported[root], *path])


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return False
    return True


def test_every_name_that_plait_uses_is_there():
    """This reaches the lines that the target's few tests do not."""
    ours = {each.name for each in LOWEST.iterdir()} - {"pandas", "transformers"}
    used = {
        name
        for file in Path(plait.__file__).parent.rglob("*.py")
        for name in names_used(ast.parse(file.read_bytes()))
        if name.partition(".")[0] in ours
    }
    assert {"numpy.zeros", "onnx.TensorProto.FLOAT", "llguidance.LLMatcher"} <= used
    assert sorted(name for name in used if not exists(name)) == []
