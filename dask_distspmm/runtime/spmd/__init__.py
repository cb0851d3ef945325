"""Loops: `spmd`, the solvers and fused chains.

Each worker runs one long task, a *rank*, and the ranks multiply many times without the
scheduler. `setup` gets a matrix ready, `launch` submits the ranks, and `task` runs one.
The user's function sees a `Share`, whose products are in `products`.
"""
