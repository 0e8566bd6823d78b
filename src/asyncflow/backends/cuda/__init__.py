"""`cuda:N`, on CuPy.

`source` renders each of a plan's groups as a CUDA kernel, with the `expressions` for its ops. `launches` runs
those, and the products, through NVIDIA's `libraries`. Only `device` imports CuPy, so the rest can be checked
on any machine.
"""
