"""Devices: what one must offer, the logic that they share, and `stream:N` and `cuda:N`.

`interface` is all that a device implements. A `driver.Driver` runs one: it orders its streams by events,
keeps buffers alive, and uploads weights once. `programs` compiles ops for the shapes at hand. `host` and
`cuda` are imported when first named.
"""
