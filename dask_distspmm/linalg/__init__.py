"""What workflows do around the product: sums, scaling, operators and the SVD."""
