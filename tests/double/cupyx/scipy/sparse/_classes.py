"""cupyx's matrices, with its traps: few dtypes, no ``axes``, changes made in place."""

import cupy
import numpy as np
import scipy.sparse as sp
from cupy._array import _unwrapped, _wrapped


class _Sparse:
    __array_priority__ = 101
    ndim = 2

    def __init__(self, arg1, shape=None):
        if sp.issparse(arg1):
            host = arg1.asformat(self.format)
            arrays = [cupy.asarray(getattr(host, name)) for name in self._fields]
            shape = host.shape
        else:
            arrays = (arg1[0], *arg1[1]) if self.format == "coo" else arg1
        if not all(isinstance(array, cupy.ndarray) for array in arrays):
            raise ValueError("data, indices, and indptr must be 1-D cupy arrays")
        if arrays[0].dtype.char not in "?fdFD":
            raise ValueError("Only bool, float32, float64, complex64 and complex128")
        vars(self).update(zip(self._fields, arrays, strict=True), _shape=tuple(shape))

    shape = property(lambda self: tuple(self._shape))
    dtype = property(lambda self: self.data.dtype)
    T = property(lambda self: self.transpose())

    def _view(self, read=lambda array: array._values):
        data, *index = (read(getattr(self, name)) for name in self._fields)
        arrays = (data, tuple(index)) if self.format == "coo" else (data, *index)
        return getattr(sp, type(self).__name__)(arrays, shape=self.shape)

    def get(self):
        return self._view(cupy.asnumpy)

    def copy(self):
        return _on_device(self._view().copy())

    def astype(self, t):
        return _on_device(self._view().astype(t))

    def asformat(self, format):
        return (
            self if format == self.format else _on_device(self._view().asformat(format))
        )

    def transpose(self, axes=None):
        if axes is not None:
            raise ValueError("Sparse matrices do not support an 'axes' parameter")
        return _on_device(self._view().T)

    def __getitem__(self, key):
        if type(self) is coo_matrix:
            raise TypeError("'coo_matrix' object is not subscriptable")
        key = _unwrapped(key)
        return _on_device(self._view().tocsr()[key].asformat(self.format))

    @property
    def has_canonical_format(self):
        return self._view().has_canonical_format

    def sum_duplicates(self):
        summed = _for_cusparse(self)
        summed.sum_duplicates()
        vars(self).update(vars(_on_device(summed)))

    def __add__(self, other):
        return _on_device(_for_cusparse(self) + _for_cusparse(other))

    def __matmul__(self, other):
        if isinstance(other, _Sparse):
            return _on_device(_for_cusparse(self) @ _for_cusparse(other))
        summed = self._view()
        summed.sum_duplicates()  # in this matrix's own arrays
        product = np.asfortranarray(summed @ other._values)
        product[:, 1_048_560:] = 0  # as older cuSPARSE does
        return _wrapped(product)


class spmatrix(_Sparse):
    pass


class sparray(_Sparse):
    pass


def _kind(format, base):
    index = ("row", "col") if format == "coo" else ("indices", "indptr")
    members = {"format": format, "_fields": ("data", *index), "__module__": __name__}
    return type(f"{format}_{base.__name__[2:]}", (base,), members)


csr_matrix, csc_matrix, coo_matrix = (_kind(f, spmatrix) for f in ("csr", "csc", "coo"))
csr_array, csc_array, coo_array = (_kind(f, sparray) for f in ("csr", "csc", "coo"))


def _on_device(host):
    matrix = object.__new__(globals()[type(host).__name__])
    arrays = {name: _wrapped(getattr(host, name)) for name in matrix._fields}
    vars(matrix).update(arrays, _shape=host.shape)
    return matrix


def _for_cusparse(matrix):
    if matrix.dtype.kind == "b":
        raise TypeError("cuSPARSE takes no bool")
    return matrix._view()


def _stack(blocks, format, axis):
    """As CuPy's `bmat`: COO, with duplicates added up if it is converted, but for
    blocks that are all compressed along the axis."""
    stack, views = (sp.vstack, sp.hstack)[axis], [block._view() for block in blocks]
    along = ("csr", "csc")[axis]
    if format in (None, along) and all(view.format == along for view in views):
        return _on_device(stack(views, along))
    whole = stack([view.tocoo() for view in views], "coo")
    return _on_device(whole.asformat(format or "coo"))


def vstack(blocks, format=None):
    return _stack(blocks, format, 0)


def hstack(blocks, format=None):
    return _stack(blocks, format, 1)
