"""Compiles a whole loop, with the loops and branches inside it, into one sequential function.

A cluster works out every size before it starts. Here sizes are registers, so slices may depend on the index
and arrays may shrink and grow; that suits many small steps, as in code that was written for Python. Like a
cluster it is optimistic: on anything amiss it gives up, and the loop runs again on NumPy.
"""
