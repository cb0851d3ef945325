"""The operations that graph neural networks need besides the product: see `attention`."""
