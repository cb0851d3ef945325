"""Algorithms on a graph whose edge from i to j is the stored entry ``A[i, j]``."""

from dask_distspmm.csgraph.components import connected_components
from dask_distspmm.csgraph.page_rank import pagerank
from dask_distspmm.csgraph.paths import shortest_path

__all__ = ["connected_components", "pagerank", "shortest_path"]
