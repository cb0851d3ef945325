"""Fused chains: products that feed each other, and the steps between, run as one loop.

    x = 0.85 * (A @ x) + 0.15 * start

As this is written, `record` notes each product and each other operation as a `Step`
(`steps`), without building tasks. `operations` says which operations can be steps, and
`inputs` makes steps of the arrays that the chain reads. The result's graph has just a
placeholder, a `ChainLayer` (`graphs`).

When arrays are computed or persisted, `submit` finds all placeholders and divides their
steps into chains. For each chain, `loop` asks the selector whether fusing pays. If so,
`program` turns the steps into instructions, which one task on each worker runs. If not,
Dask builds its usual tasks.
"""
