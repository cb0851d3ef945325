"""Names that both the graph and the cluster's plugins know."""

#: A product's result, by the kind of its last tasks.
MULTIPLIED, SUMMED = RESULT_NAMES = ("spmm-multiply", "spmm-sum")
#: An array that is a step of a chain, and has no tasks until it is submitted.
CHAINED = "spmm-chain"
#: A result of `place`.
PLACED = "spmm-place"
#: Blocks of a prepared matrix, and those that an update has changed.
PREPARED, UPDATED = "spmm-prepare", "spmm-update"
#: Tasks that say where the far inputs of many others lie.
DIRECTORIES = ("spmm-tiles", "spmm-results", "spmm-cuts", "spmm-covers", "spmm-pieces")
#: Keys that hold rows of B or of C, and those that may hold them in a container.
DENSE = ("spmm-tile", "spmm-gather", PLACED)
WRAPPED = ("spmm-add", MULTIPLIED)
#: Tasks for which any chunk that isn't ours is a tile of B.
READERS = ("spmm-tile", "spmm-gather")
#: Tasks that runs may share, on the way from a tile to its use.
ON_ROUTE = (*READERS, "spmm-add")

#: The metadata that names the worker whose cache has a task's result, and its entries.
KEEPER = "distspmm-keeper"
#: The metadata in which an update says what it has made of its block.
CHANGED = "distspmm-changed"
#: The tasks of `spmd`, one for each rank, and the topic on which they say how far they are.
RANK, SAMPLE = "spmd-rank", "distspmm-sample"
#: The metadata in which a rank says what it has returned.
RETURNED = "distspmm-returned"
