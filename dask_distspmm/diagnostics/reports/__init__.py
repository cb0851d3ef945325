"""What products, chains and loops did, and what bounded them."""
