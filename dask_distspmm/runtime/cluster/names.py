"""The names of tasks, metadata and event topics that graphs and plugins share."""

#: The prefixes of a product's result, by the kind of its last tasks.
MULTIPLIED, SUMMED = RESULT_NAMES = ("spmm-multiply", "spmm-sum")
#: An array that is a step of a chain, and has no tasks until it is submitted.
CHAINED = "spmm-chain"
#: A result of `place`.
PLACED = "spmm-place"
#: Blocks of a prepared matrix, and those that an update has changed.
PREPARED, UPDATED = "spmm-prepare", "spmm-update"
#: Tasks that say where the far inputs of many others lie.
DIRECTORIES = ("spmm-tiles", "spmm-results", "spmm-cuts", "spmm-covers", "spmm-pieces")
#: Tasks whose result is rows of B or of C, and tasks that may wrap such rows in a
#: container.
DENSE = ("spmm-tile", "spmm-gather", PLACED)
WRAPPED = ("spmm-add", MULTIPLIED)
#: Tasks whose inputs, unless they are our own tasks, are tiles of B.
READERS = ("spmm-tile", "spmm-gather")
#: Tasks between a tile and its use, which several runs may share.
ON_ROUTE = (*READERS, "spmm-add")

#: The metadata that names the worker whose cache has a task's result, and its entries.
KEEPER = "distspmm-keeper"
#: The metadata in which an update passes its `Recipe` to the scheduler.
CHANGED = "distspmm-changed"
#: The tasks of `spmd`, one for each rank, and the topic on which they report progress.
RANK, SAMPLE = "spmd-rank", "distspmm-sample"
#: The metadata in which a rank says what it has returned.
RETURNED = "distspmm-returned"
