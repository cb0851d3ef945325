import operator
from types import SimpleNamespace

import numpy as np

#: The bytes of each explicit copy, for tests to count.
_uploads, _downloads = [], []
#: The name of each call that would have waited for the device.
_waits = []


def _unwrapped(x):
    if isinstance(x, ndarray):
        return x._values
    if isinstance(x, np.ndarray) or hasattr(x, "dask"):
        raise TypeError(f"a host {type(x).__name__} was mixed with device arrays")
    if type(x) in (list, tuple):
        return type(x)(map(_unwrapped, x))
    return x


def _wrapped(x):
    if isinstance(x, np.ndarray | np.generic):
        if x.dtype.kind not in "biufc" or not x.dtype.isnative:
            raise ValueError(f"Unsupported dtype {x.dtype}")
        array = object.__new__(ndarray)
        array._values = np.asarray(x)
        return array
    return type(x)(map(_wrapped, x)) if type(x) in (list, tuple) else x


def _lifted(function):
    def lifted(*args, **kwargs):
        plain = {name: _unwrapped(value) for name, value in kwargs.items()}
        with np.errstate(all="ignore"):
            result = function(*_unwrapped(args), **plain)
        for given in (*args, *kwargs.values()):
            if isinstance(given, ndarray) and given._values is result:
                return given
        return _wrapped(result)

    lifted.__module__ = "cupy"
    return lifted


class ndarray:
    __module__ = "cupy"
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        memory = memptr and memptr._memory.ravel("K").view("u1")
        self._values = np.ndarray(shape, dtype, memory, strides=strides)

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

    def __repr__(self):
        return f"device {self._values!r}"

    def __getitem__(self, index):
        # CuPy copies an index from the host, and Dask's slicing relies on that.
        parts = index if isinstance(index, tuple) else (index,)
        moved = tuple(asarray(x) if isinstance(x, np.ndarray) else x for x in parts)
        return _lifted(operator.getitem)(self, moved)

    @property
    def __cuda_array_interface__(self):
        where = {"data": (self.data.ptr, False), "version": 3}
        return {"shape": self.shape, "typestr": self.dtype.str, **where}

    @property
    def data(self):
        return SimpleNamespace(ptr=self._values.ctypes.data, _memory=self._values)

    @property
    def flags(self):
        return _Flags(self._values.flags)

    imag = property(
        _lifted(operator.attrgetter("imag")),
        _lifted(lambda self, values: setattr(self, "imag", values)),
    )

    def get(self):
        _downloads.append(self.nbytes)
        _waits.append("get")
        return self._values.copy()


class _Flags:
    def __init__(self, flags):
        self.c_contiguous, self.f_contiguous = flags.c_contiguous, flags.f_contiguous

    def __getitem__(self, name):
        return getattr(self, name.lower())


for _name in (
    "T",
    "dtype",
    "itemsize",
    "nbytes",
    "ndim",
    "shape",
    "size",
    "strides",
    "real",
):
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
    *(f"__{n}__" for n in ("len", "setitem", "neg", "invert", "abs")),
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
        _waits.append(kind.__name__)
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
    return array(x, dtype, copy=False)


asanyarray = asarray


def asnumpy(x):
    return x.get() if isinstance(x, ndarray) else np.asarray(x)
