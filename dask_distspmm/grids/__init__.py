"""`regrid`, and the grids that a matrix of weights maps between."""
