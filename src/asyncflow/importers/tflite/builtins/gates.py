"""Where an LSTM's weights lie among its operands."""

from asyncflow.importers.tflite.builtins.recurrent import Weights

INPUT, FORGET, CELL, OUTPUT = range(4)


class GateWeights(Weights):
    """Where each group starts. Within a group, they are in the order of the gates."""

    RECURRENT, PEEPHOLES, BIASES, PROJECTION, NORMS = 4, 8, 11, 15, 19

    @property
    def gates(self) -> list[int]:
        """Without an input gate, one minus the forget gate stands for it."""
        return [gate for gate in range(4) if self.values[gate] is not None]

    def peephole(self, gate: int) -> int | None:
        """The position of the weights with which a gate sees the cell, if it does."""
        at = self.PEEPHOLES + min(gate, 2)
        return None if gate == CELL or self.values[at] is None else at
