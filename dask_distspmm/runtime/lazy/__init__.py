"""A lazy product: one task on each worker, which pulls rows of B from other workers."""
