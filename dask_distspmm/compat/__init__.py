"""Every patch of another library, and every use of its private names.

`supported` lists them, and refuses a library in which one has changed.
"""
