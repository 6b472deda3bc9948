"""Makes a failing case as small as it can be and still fail in the same way."""

from dataclasses import fields, replace

from tests.differential.case import Settings, in_call
from tests.differential.generator import pruned


def shrunk(case, fails):
    while smaller := next(filter(fails, map(pruned, _simpler(case))), None):
        case = smaller
    return case


def _simpler(case):
    for step in case.steps:
        if len(case.outputs) > 1 or step is not case.steps[-1]:
            yield from (replace(case, outputs=(x,)) for x in step.results)
    if len(case.outputs) > 2:
        for x in case.outputs:
            yield replace(case, outputs=tuple(y for y in case.outputs if y != x))
    for step in case.steps[::-1]:
        if all(x.shape is not None and x not in case.outputs for x in step.results):
            others = tuple(other for other in case.steps if other is not step)
            yield replace(case, inputs=case.inputs + step.results, steps=others)
    yield from _plainer(case)


def _plainer(case):
    settings = case.settings
    for name, plain in ((each.name, each.default) for each in fields(Settings)):
        if name != "calls" and getattr(settings, name) != plain:
            yield replace(case, settings=replace(settings, **{name: plain}))
    if len(settings.calls) > 1:
        yield from (replace(case, settings=replace(settings, calls=(i,))) for i in settings.calls)
        return
    fixed = tuple(x._replace(shape=in_call(x.shape, *settings.calls)) for x in case.inputs)
    if fixed != case.inputs:
        yield replace(case, inputs=fixed)
