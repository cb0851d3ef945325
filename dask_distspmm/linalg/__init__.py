"""Solvers and decompositions built on the product, and sums and scaling.

Where each public function is, and what it stands on:

- `cg`, `gmres` and `lsqr` each have a module, and share `systems`. Their "amg"
  preconditioner is in `multigrid` and `hierarchy`.
- `eigsh` is in `eigen`, and goes through `eigensearch` and `eigenpairs` to `lanczos`.
- `svd` is in `decomposition`. It uses `gram` for a matrix of few columns, and otherwise
  `singular` and `lanczos`.

Most of this code runs under `spmd`, on every rank at once. A function that is called *a
collective* communicates, so all ranks must call it together.
"""
