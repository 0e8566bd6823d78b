"""Orders a segment whose ops are on several devices, so that all have their work before anything waits.

A stage is: the host's ops that its launches need, the launches, the host's other ops, then the collecting.
"""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from itertools import groupby

from asyncflow.backends import names
from asyncflow.backends.runs import DeviceAbilities
from asyncflow.ir import Graph, Op, Value
from asyncflow.ops.flow.devices import transfer
from asyncflow.passes.placement import HOST, is_size_arithmetic
from asyncflow.runtime.segments.instructions import Body, Instruction, Unfused, instruction_for
from asyncflow.runtime.segments.offload import Collect, Launch, Transfer

# Ops of the host alone, and the values that are needed afterwards -> their instructions.
OnHost = Callable[[Sequence[Op], Set[Value]], Sequence[Instruction]]
# A device's name for the ops that it fuses, or the one op that is launched alone.
_Group = str | Op


@dataclass
class _Stage:
    host: list[Op] = field(default_factory=list)
    launches: dict[_Group, list[Op]] = field(default_factory=dict)


def staged(
    ops: Sequence[Op],
    outputs: Sequence[Value],
    jit: bool,
    on_host: OnHost,
    body_of: Callable[[Graph], Body],
    unfused: Unfused,
) -> list[Instruction]:
    devices = {op.device for op in ops if op.device is not None and op.device != HOST}
    abilities = {device: DeviceAbilities(names.driver(device), jit) for device in devices}
    # Built from the end, where it is known which values are still needed.
    backwards: list[Instruction] = []
    needed = set(outputs)

    def add_host_ops(ops: Sequence[Op]) -> None:
        for handles_devices, group in groupby(reversed(ops), lambda op: op.device is not None):
            run = list(group)
            if handles_devices:
                backwards.extend(
                    Transfer(op) if op.name == transfer.name else instruction_for(op, body_of) for op in run
                )
            else:
                backwards.extend(reversed(on_host(run[::-1], needed)))
            needed.update(value for op in run for value in op.inputs)

    for stage in reversed(_stages(ops, abilities)):
        early, late = _split(stage)
        launches = [
            Launch(abilities[str(run[0].device)], run, _among(run, needed), is_fused=isinstance(group, str))
            for group, run in stage.launches.items()
        ]
        backwards += [Collect(launch, unfused) for launch in reversed(launches)]
        add_host_ops(late)
        backwards += reversed(launches)
        needed.update(value for launch in launches for value in launch.inputs)
        add_host_ops(early)
    return backwards[::-1]


def _among(ops: Sequence[Op], needed: Set[Value]) -> list[Value]:
    return [value for op in ops for value in op.results if value in needed]


def _stages(ops: Sequence[Op], abilities: dict[str, DeviceAbilities]) -> list[_Stage]:
    """Each op goes in the first stage that it can."""
    stages: list[_Stage] = []
    made: dict[Value, tuple[int, _Group | None]] = {}
    for op in ops:
        sources = [made[value] for value in op.inputs if value in made]
        group: _Group | None = None
        if op.device in abilities and op.name != transfer.name:
            group = op.device if abilities[op.device].fuses(op) else op
        elif is_size_arithmetic(op):
            # The size of a fused value is known before that is launched, so it needn't split the fusion.
            fused = [each for each in sources if isinstance(each[1], str) and abilities[each[1]].fuses(op)]
            latest = max(fused, key=lambda source: source[0], default=None)
            if latest is not None and _first_stage(sources, latest[1]) == latest[0]:
                group = latest[1]
        number = _first_stage(sources, group)
        if number == len(stages):
            stages.append(_Stage())
        (stages[number].host if group is None else stages[number].launches.setdefault(group, [])).append(op)
        made.update(dict.fromkeys(op.results, (number, group)))
    return stages


def _first_stage(sources: Sequence[tuple[int, _Group | None]], group: _Group | None) -> int:
    return max((stage + (maker is not None and maker != group) for stage, maker in sources), default=0)


def _split(stage: _Stage) -> tuple[list[Op], list[Op]]:
    """The host's ops that the launches need, and those that can run beside them."""
    needed = {value for run in stage.launches.values() for op in run for value in op.inputs}
    early: list[Op] = []
    late: list[Op] = []
    for op in reversed(stage.host):
        if needed.isdisjoint(op.results):
            late.append(op)
        else:
            early.append(op)
            needed.update(op.inputs)
    return early[::-1], late[::-1]
