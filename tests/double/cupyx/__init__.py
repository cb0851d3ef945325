"""The stand-in for cupyx. See ``cupy/__init__.py``."""
