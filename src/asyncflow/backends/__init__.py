"""Back ends: the host's JIT in `cpu`, and devices.

`interface` is all that a device implements. A `driver.Driver` runs one: it orders its streams by events,
keeps buffers alive, and uploads weights once. `runs` readies ops for the shapes at hand, from `plans` if they
are fused. `simulated` and `cuda` are imported when first named.
"""
