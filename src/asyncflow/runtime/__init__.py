from dataclasses import dataclass
import numpy as np
from asyncflow.runtime.reference import Evaluator
from asyncflow.runtime.failures import first_failure


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    threads: int | None = None
    jit: bool = True


class Executable:
    def __init__(self, graph, options):
        self.graph = graph

    def call(self, arguments):
        e = Evaluator(None)
        r = e.run(self.graph, arguments)
        err = first_failure([*r, *e.failed_effects()])
        if err:
            raise err
        from asyncflow.runtime.results import exported

        return [exported(x, v.type, True) for x, v in zip(r, self.graph.results)]
