"""Runs a copy of the user's function in which names from outside are rebound to stand-ins.

NumPy's dispatch hooks miss `table[ids]`, `np.zeros(x.shape)` and `np.array([a, b])`, as no tracer is
asked. So the copy sees arrays as known tracers, `numpy` as a namespace that looks for tracers itself, and
helper functions and objects as copies and proxies that do the same. Nothing else in the process changes.
"""

from asyncflow.frontend.rebinding.rules import rebound, seen
from asyncflow.frontend.rebinding.session import SESSION, Session, original

__all__ = ["SESSION", "Session", "original", "rebound", "seen"]
