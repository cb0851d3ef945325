"""Getting sparse matrices in and out: one module for each format."""
