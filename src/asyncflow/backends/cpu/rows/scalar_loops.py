"""The kernel for a loop whose values are all scalars. Its state stays in registers."""

from typing import NamedTuple

from asyncflow.backends.cpu.llvm.emit import ENTRY, Module
from asyncflow.backends.cpu.rows.body import Arguments, Body
from asyncflow.ir import BOOL, DType
from asyncflow.loops.terms import Argument, Term


class Carried(NamedTuple):
    dtype: DType
    before: Argument
    after: Argument


class ScalarLoopKernel(NamedTuple):
    """Runs the body until it clears the flag, or `steps` times."""

    arguments: int
    terms: tuple[Term, ...]
    flag: Argument
    state: tuple[Carried, ...]
    steps: int

    def emit(self, module: Module) -> None:
        f = module.function(ENTRY, 3)
        arguments = Arguments(f, self.arguments)
        written = {self.flag: BOOL, **{part.after: part.dtype for part in self.state}}
        places = {address: f.array(1, dtype) for address, dtype in written.items()}
        for dtype, before, _ in self.state:
            places[before] = f.array(1, dtype)
            places[before][0] = arguments[before].pointer(dtype)[0]
        arguments.redirected = places

        taken = f.variable(0)
        with f.repeat() as leave_if:
            Body(arguments, self.terms, 1).row(f.literal(0))
            for _, before, after in self.state:
                places[before][0] = places[after][0]
            taken.value += 1
            leave_if(~places[self.flag][0])
            leave_if(taken.value.equals(self.steps))
        for address, dtype in written.items():
            arguments[address].pointer(dtype)[0] = places[address][0]
