"""Fused chains: products that feed each other, and the steps between, run as one loop.

    x = 0.85 * (A @ x) + 0.15 * start

`record` notes each product and step as it is written, without building tasks for it. Its
array's graph has just a `ChainLayer`. When arrays are computed or persisted, `submit` finds
all such layers and divides their steps into chains. For each, `loop` asks the selector, and
gives either one task for each worker, or the tasks that Dask would have built.
"""
