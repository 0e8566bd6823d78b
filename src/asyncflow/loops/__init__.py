"""The loop IR, which knows no target. Each back end renders it as code of its own.

`lowering` turns ops into `views` and `nodes` by the `rules`, and notes the `conditions` on their sizes.
`fusion` groups the nodes into kernels, and `pipelines` chains some of those. `buffers` shares memory among
what they store, and `terms` spells out what one kernel computes.
"""
