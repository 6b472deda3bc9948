"""Makes a routine of a plan whose clusters are compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import TypeAlias
from weakref import WeakValueDictionary

from plait.backends.protocol import Executable
from plait.ir import Check, Graph
from plait.ops import Concat, Slice
from plait.plan.checks import schedule_checks
from plait.plan.partition import Cluster
from plait.plan.placement import Policy
from plait.plan.tasks import Plan, Task, Transfer
from plait.runtime.executors import default_executor
from plait.runtime.host import host_action
from plait.runtime.machine import Routine
from plait.runtime.sizes import Checker
from plait.runtime.steps import HostStep, Join, Move, Part, Segment, Step

# Takes a graph, its policy, the prefix of its clusters' names, and whether it is newly imported.
CompileRegion: TypeAlias = Callable[[Graph, Policy, str, bool], Routine]


def assemble(
    plan: Plan,
    executables: Mapping[Cluster, Executable],
    policy: Policy,
    compile_region: CompileRegion,
    prefix: str,
    executor: str | None,
) -> Routine:
    checks, slots, numbers = schedule_checks(plan.graph), list(plan.slots), count(1)
    backends = {cluster.backend for cluster in executables if cluster.backend}
    steps: list[Step] = []
    for task in plan.tasks:
        if isinstance(work := task.work, Transfer):
            value = slots[task.reads[0]].value
            steps.append(Move(task, work, value.node.sources if value.node else (), value.name))
            continue
        name = f"{prefix}{next(numbers)}"
        node = work.nodes[0]
        if work.backend:
            steps.append(Segment(task, work, name, executables[work], backends))
        elif isinstance(node.op, Concat):
            steps.append(Join(task, work, name, node.op))
        elif isinstance(node.op, Slice):
            steps.append(Part(task, work, name, node.op))
        else:
            within = policy.within(node)
            steps.append(_host_step(task, work, name, checks[node], within, compile_region))
    return Routine(plan, steps, checks[None], executor or default_executor(steps))


def _host_step(
    task: Task,
    cluster: Cluster,
    name: str,
    checks: Sequence[Check],
    policy: Policy,
    compile_region: CompileRegion,
) -> HostStep:
    # The action owns the routines, and drops old versions of a deferred graph.
    inner: WeakValueDictionary[int, Routine] = WeakValueDictionary()
    numbers = count(1)

    def compile_inner(graph: Graph, is_new: bool) -> Routine:
        number = next(numbers)
        routine = inner[number] = compile_region(graph, policy, f"{name}.{number}.", is_new)
        return routine

    action = host_action(
        cluster.nodes[0], partial(compile_inner, is_new=False), partial(compile_inner, is_new=True)
    )
    return HostStep(task, cluster, name, action, Checker(checks) if checks else None, inner)
