class MatDescriptor:
    """Dask's serializers import this."""

    @classmethod
    def create(cls):
        return cls()
