"""The lowest layer: arithmetic on single chunks, with no task graphs and no cluster.

A product multiplies a `blocks.Block` of the sparse A by `rows.Rows` of the dense B.
`backends` picks the package that does it, `cpu` or `cuda`, and `partials` adds up results
that were made on different workers. To follow a product on the CPU, start at `cpu.spmm`.
"""
