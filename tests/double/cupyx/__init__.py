"""The stand-in for cupyx. See ``cupy/__init__.py``."""

from numpy import empty as empty_pinned

from cupyx import cusparse, scipy

__all__ = ["cusparse", "empty_pinned", "scipy"]
