"""Python's own `if`, `while` and `for`, on traced values.

A function is first traced as it is. If a traced value reaches a statement that needs a real one, or the run
unrolls a long loop, it is traced again with its source *converted* (`syntax`):
each branch and loop body becomes a nested function, and each statement a call (`statements`, `expressions`).

With a real condition such a call does what Python would. With a traced one it runs each side in a `Region`,
which finds all that the side changed and puts it back (`heap`, `regions`). The values that differ between the
sides become the results of a `switch`, or the state of a `loop` (`merging`, `slots`, `branches`, `loops`).
"""
