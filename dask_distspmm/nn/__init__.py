"""What graph neural networks need beside the product."""
