"""Prints Plait's dependencies, each pinned to its lower bound."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = Path(__file__).parents[1] / "pyproject.toml"


def lowest_versions() -> dict[str, str]:
    listed = tomllib.loads(PROJECT.read_text("utf-8"))["project"]["dependencies"]
    return {
        each.name: next(bound.version for bound in each.specifier if bound.operator == ">=")
        for each in map(Requirement, listed)
    }


if __name__ == "__main__":
    print(*(f"{name}=={version}" for name, version in lowest_versions().items()))
