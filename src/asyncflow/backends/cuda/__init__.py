"""`cuda:N`, on CuPy.

`lowering` turns ops into the JIT's groups of nodes. `source` writes each group as a CUDA kernel, with the
`expressions` for its ops, and `nvrtc` compiles it. `programs` launches the kernels and `cublas`'s products.
Only `device` imports CuPy, so all before it can be checked on any machine.
"""
