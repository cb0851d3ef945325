"""Algorithms on a graph whose edge from i to j is the stored entry ``A[i, j]``."""

from dask_distspmm.csgraph.components import connected_components
from dask_distspmm.csgraph.paths import shortest_path
from dask_distspmm.csgraph.ranks import pagerank

__all__ = ["connected_components", "pagerank", "shortest_path"]
