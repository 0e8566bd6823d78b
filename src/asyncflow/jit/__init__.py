"""Compiles runs of ops to native code. LLVM is loaded when the first cluster runs.

`partition` picks the ops, `lowering` turns them into views and nodes, and `fusion` groups the nodes.
`launches` describes each group's kernel, which `kernels` generates and `native` compiles. `programs` ties the
launches together for the register machine in `native.machine`.
"""

from asyncflow.jit.clusters import Cluster
from asyncflow.jit.partition import fuse

__all__ = ["Cluster", "fuse"]
