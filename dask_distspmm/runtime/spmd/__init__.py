"""`spmd`: one task on each worker, whose ranks multiply many times with no scheduler."""
