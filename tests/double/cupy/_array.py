import functools
import operator
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from cupy._memory import Allocation
from cupy._streams import get_current_stream, settings

#: The bytes of each explicit copy, for tests to count.
_uploads, _downloads = [], []
#: The methods that write to their own array, besides such as ``__iadd__``.
_WRITING = ("fill", "__setitem__", "at")


def _unwrapped(x):
    if isinstance(x, ndarray):
        return x._values
    if isinstance(x, np.ndarray) or hasattr(x, "dask"):
        raise TypeError(f"a host {type(x).__name__} was mixed with device arrays")
    if type(x) in (list, tuple):
        return type(x)(map(_unwrapped, x))
    return x


def _arrays(x):
    if type(x) in (list, tuple):
        return [array for item in x for array in _arrays(item)]
    return [x] if isinstance(x, ndarray) else []


def _wrapped(x, sources=()):
    """A view of one of the ``sources``, or else a new array."""
    if isinstance(x, np.ndarray | np.generic):
        if x.dtype.kind not in "biufc" or not x.dtype.isnative:
            raise ValueError(f"Unsupported dtype {x.dtype}")
        array = object.__new__(ndarray)
        array._values = x = np.asarray(x)
        for source in sources if x.base is not None else ():
            if not x.size or np.may_share_memory(x, source._values):
                array._allocation, array._mem = source._allocation, source._mem
                return array
        array._allocation = Allocation(x)
        array._access(True)
        return array
    if type(x) in (list, tuple):
        return type(x)(_wrapped(item, sources) for item in x)
    return x


def _lifted(function):
    name = getattr(function, "__name__", "")
    writes = name in _WRITING or (name[:3] == "__i" and hasattr(int, f"__{name[3:]}"))

    def lifted(*args, **kwargs):
        written = [args[0]] if writes else _arrays(kwargs.get("out"))
        if written:
            get_current_stream()._launch(name)
            if settings.idle:
                return written[0]
        plain = {name: _unwrapped(value) for name, value in kwargs.items()}
        with np.errstate(all="ignore"):
            values = function(*_unwrapped(args), **plain)
        given = _arrays([args, *kwargs.values()])
        same = [array for array in given if array._values is values]
        result = same[0] if same else _wrapped(values, given)
        old = [array._allocation for array in given]
        if written or any(x._allocation not in old for x in _arrays(result)):
            for array in given:
                array._access(any(array is x for x in written))
        return result

    lifted.__module__ = "cupy"
    return lifted


_set = _lifted(np.ndarray.__setitem__)


class ndarray:
    __module__ = "cupy"
    __array_priority__ = 100
    __hash__ = None
    #: The `UnownedMemory` that it keeps alive.
    _mem = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        memory = memptr and memptr._values.ravel("K").view("u1")
        self._values = np.ndarray(shape, dtype, memory, strides=strides)
        self._allocation = memptr._allocation if memptr else Allocation(self._values)
        self._mem = memptr and memptr._mem

    def _access(self, writes):
        if self._values.size and not settings.idle:
            self._allocation.access(*byte_bounds(self._values), writes)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if any(hasattr(x, "dask") for x in inputs):
            return NotImplemented
        return _lifted(getattr(ufunc, method))(*inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if any(hasattr(kind, "dask") for kind in types):
            return NotImplemented
        return _lifted(function)(*args, **kwargs)

    def __reduce__(self):
        return array, (self.get(),)

    def __len__(self):
        return len(self._values)

    def __repr__(self):
        return f"device {self._values!r}"

    def __getitem__(self, index):
        if type(index) is slice:  # a view, without the cost of `_lifted`
            view = object.__new__(ndarray)
            view._values = self._values[index]
            view._allocation, view._mem = self._allocation, self._mem
            return view
        # CuPy copies an index from the host, and Dask's slicing relies on that.
        parts = index if isinstance(index, tuple) else (index,)
        moved = tuple(asarray(x) if isinstance(x, np.ndarray) else x for x in parts)
        return _lifted(operator.getitem)(self, moved)

    def __setitem__(self, index, values):
        is_part = isinstance(index, slice)  # of which only that part is written
        _set(*((self[index], ...) if is_part else (self, index)), values)

    @property
    def __cuda_array_interface__(self):
        where = {"data": (self.data.ptr, False), "version": 3}
        return {"shape": self.shape, "typestr": self.dtype.str, **where}

    @functools.cached_property
    def data(self):
        values, owners = (
            self._values,
            {"_allocation": self._allocation, "_mem": self._mem},
        )
        return SimpleNamespace(ptr=values.ctypes.data, _values=values, **owners)

    @functools.cached_property
    def flags(self):
        return _Flags(self._values.flags)

    imag = property(
        _lifted(operator.attrgetter("imag")),
        _lifted(lambda self, values: setattr(self, "imag", values)),
    )

    def get(self, *, out=None, blocking=True):
        _downloads.append(self.nbytes)
        self._access(False)
        if out is None:
            out = np.empty_like(self._values, order="C")
        out[...] = self._values
        if blocking:
            get_current_stream()._wait("get")
        return out

    def set(self, arr):
        assert (arr.shape, arr.dtype) == (self.shape, self.dtype)
        assert self.flags.c_contiguous
        _uploads.append(arr.nbytes)
        self._access(True)
        self._values[...] = arr


class _Flags:
    def __init__(self, flags):
        self.c_contiguous, self.f_contiguous = flags.c_contiguous, flags.f_contiguous

    def __getitem__(self, name):
        return getattr(self, name.lower())


for _name in ("dtype", "itemsize", "nbytes", "ndim", "shape", "size", "strides"):
    setattr(ndarray, _name, property(operator.attrgetter(f"_values.{_name}")))
for _name in ("T", "real"):
    setattr(ndarray, _name, property(_lifted(operator.attrgetter(_name))))
for _name in (
    *(
        "all",
        "any",
        "astype",
        "copy",
        "cumsum",
        "fill",
        "max",
        "min",
        "ravel",
        "reshape",
    ),
    *("squeeze", "sum", "transpose", "view", "conj"),
    *(f"__{n}__" for n in ("neg", "invert", "abs")),
    *(f"__{n}__" for n in ("eq", "ne", "lt", "le", "gt", "ge")),
    *(
        f"__{side}{n}__"
        for n in (
            "add",
            "sub",
            "mul",
            "matmul",
            "and",
            "or",
            "lshift",
            "truediv",
            "pow",
        )
        for side in ("", "r", "i")
    ),
):
    setattr(ndarray, _name, _lifted(getattr(np.ndarray, _name)))


def _waiting(kind):
    def convert(self):
        self._access(False)
        get_current_stream()._wait(kind.__name__)
        return kind(self._values)

    return convert


ndarray.__bool__, ndarray.__int__, ndarray.__float__ = map(_waiting, (bool, int, float))


def array(x, dtype=None, copy=True):
    x = getattr(x, "_array", x)  # an rmm.DeviceBuffer
    if isinstance(x, ndarray):
        return x.astype(dtype or x.dtype, copy=copy)
    values = np.array(x, dtype)
    _uploads.append(values.nbytes)
    return _wrapped(values)


def asarray(x, dtype=None):
    return x if type(x) is ndarray and dtype is None else array(x, dtype, copy=False)


asanyarray = asarray


def asnumpy(x):
    return x.get() if isinstance(x, ndarray) else np.asarray(x)
