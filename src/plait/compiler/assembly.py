"""Makes a routine of a plan whose clusters are compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import TypeAlias

from plait.backends.protocol import Executable
from plait.compiler.check_order import schedule_checks
from plait.compiler.placement import Policy
from plait.compiler.region_devices import Ends, borders
from plait.ir import Graph
from plait.ops import Concat, Slice
from plait.runtime.sizes import Checker
from plait.runtime.vm.executors import default_executor
from plait.runtime.vm.host_ops import host_action
from plait.runtime.vm.plan import Cluster, Plan, Transfer
from plait.runtime.vm.routine import Routine
from plait.runtime.vm.steps import HostStep, Join, Move, Part, Segment, Step

# Takes a policy, the name of a step and its regions' ends, and then what `host.Compile` does.
CompileRegion: TypeAlias = Callable[[Policy, str, Sequence[Ends], int, Graph, bool], Routine]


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
    read = {slot for task in plan.tasks for slot in task.reads}
    steps: list[Step] = []
    for task in plan.tasks:
        if isinstance(work := task.work, Transfer):
            value = slots[task.reads[0]].value
            move = Move(task, work, value.node.sources if value.node else (), value.name)
            move.is_for_caller = not prefix and read.isdisjoint(task.writes)
            steps.append(move)
            continue
        name, node = f"{prefix}{next(numbers)}", work.nodes[0]
        if work.backend:
            steps.append(Segment(task, work, name, executables[work], backends))
        elif isinstance(node.op, Concat):
            steps.append(Join(task, work, name, node.op))
        elif isinstance(node.op, Slice):
            steps.append(Part(task, work, name, node.op))
        else:
            ends = borders(node, policy).regions
            action = host_action(node, partial(compile_region, policy.within(node), name, ends))
            check = Checker(checks[node]) if checks[node] else None
            steps.append(HostStep(task, work, name, action, check))
    return Routine(plan, steps, checks[None], executor or default_executor(steps))
