"""A lazy product: one task on each worker, which pulls the rows that it lacks."""
