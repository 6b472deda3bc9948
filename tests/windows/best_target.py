"""A pytest plug-in that leaves out the lesser instruction sets, since Wine is slow."""

from plait.backends.cpu.target import host_targets

LESSER = [x for target in host_targets()[1:] for x in (target, target.name, f"cpu-{target.name}")]


def _is_lesser(item):
    arguments = item.callspec.params if hasattr(item, "callspec") else {}
    chosen = (arguments.get(name) for name in ("target", "backend"))
    return any(x in LESSER for x in chosen)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=list(filter(_is_lesser, items)))
    items[:] = [item for item in items if not _is_lesser(item)]
