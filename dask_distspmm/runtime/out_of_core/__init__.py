"""A lazy product on data larger than memory, a batch at a time."""
