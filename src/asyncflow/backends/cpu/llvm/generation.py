"""Turns modules into machine code, on as many cores as there are.

The caller's thread parses and optimises each module, and goes on with its own work while helpers generate the
code, which takes most of LLVM's time. llvmlite has one lock round every call. That one call goes past it, as
LLVM allows for threads that share no context and no target machine.
"""

import ctypes
import threading
from collections import defaultdict, deque
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from asyncflow.backends.cores import usable_cores
from asyncflow.backends.cpu.processor import Processor

# More would only wait for the thread that feeds them, and each takes some megabytes.
MAX_HELPERS = 7

_idle_machines: dict[Processor, list[Any]] = defaultdict(list)


class Job:
    """One module, optimised. Any thread may `run` it, once. Its maker then takes the `result`."""

    def __init__(self, source: str, cpu: Processor) -> None:
        self.cpu, self._buffer = cpu, None
        with ExitStack() as stack:
            self._error = stack.enter_context(ffi.OutputString())
            context = stack.enter_context(llvm.create_context())
            self._module = stack.enter_context(llvm.parse_assembly(source, context))
            _optimise(self._module, cpu)
            self._resources = stack.pop_all()

    def run(self) -> None:
        idle = _idle_machines[self.cpu]
        try:
            machine = idle.pop()
        except IndexError:
            machine = _new_machine(self.cpu)
        emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory
        self._buffer = getattr(emit, "_cfn", emit)(machine, self._module, 1, self._error)
        idle.append(machine)

    def result(self) -> bytes:
        with self._resources:
            if not self._buffer:
                raise RuntimeError(f"LLVM made no code: {self._error}")
            self._resources.callback(ffi.lib.LLVMPY_DisposeMemoryBuffer, self._buffer)
            start = ffi.lib.LLVMPY_GetBufferStart(self._buffer)
            return ctypes.string_at(start, ffi.lib.LLVMPY_GetBufferSize(self._buffer))


class Crew:
    """Runs jobs on helpers, each of which ends when it finds none waiting."""

    def __init__(self) -> None:
        self._waiting: deque[Job] = deque()
        self._helpers: list[threading.Thread] = []
        self._most = min(usable_cores() - 1, MAX_HELPERS)

    def add(self, job: Job) -> None:
        self._waiting.append(job)
        self._helpers = [helper for helper in self._helpers if helper.is_alive()]
        if len(self._helpers) < self._most:
            with suppress(RuntimeError):  # If no thread can be started, `finish` does the work.
                helper = threading.Thread(target=self._work, name="asyncflow compiler")
                helper.start()
                self._helpers.append(helper)

    def finish(self) -> None:
        """Returns, or raises, only once no helper is inside LLVM."""
        try:
            self._work()
        finally:
            self._waiting.clear()
            for helper in self._helpers:
                helper.join()

    def _work(self) -> None:
        with suppress(IndexError):
            while True:
                self._waiting.popleft().run()


def _optimise(module: Any, cpu: Processor) -> None:
    machine = _optimisers_machine(cpu)
    module.triple = cpu.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    # The generators vectorise and unroll by themselves, so a few cheap passes are enough.
    with llvm.create_new_module_pass_manager() as passes:
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        with (
            llvm.create_pipeline_tuning_options() as tuning,
            llvm.create_pass_builder(machine, tuning) as builder,
        ):
            passes.run(module, builder)


@cache
def _optimisers_machine(cpu: Processor) -> Any:
    if cpu.triple != llvm.get_process_triple():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return _new_machine(cpu)


def _new_machine(cpu: Processor) -> Any:
    return llvm.Target.from_triple(cpu.triple).create_target_machine(
        cpu.name, cpu.features, opt=2, reloc="pic", codemodel="small"
    )
