"""Readers of model files. Versions and format quirks end here."""


def is_address(source: object) -> bool:
    """Whether it names a model on the hub."""
    return isinstance(source, str) and source.startswith("hf://")
