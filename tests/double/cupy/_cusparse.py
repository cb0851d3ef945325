"""cuSPARSE's generic SpMM, reading and writing only through the pointers it is given."""

import ctypes
import itertools

import numpy as _np
import scipy.sparse as _sp

CUSPARSE_INDEX_32I, CUSPARSE_INDEX_64I, CUSPARSE_INDEX_BASE_ZERO = 2, 3, 0
CUSPARSE_ORDER_ROW, CUSPARSE_OPERATION_NON_TRANSPOSE = 2, 0

_HANDLE = 7
_INDICES, _VALUES = {2: "i4", 3: "i8"}, {0: "f4", 1: "f8", 4: "c8", 5: "c16"}
_descriptors, _numbers = {}, itertools.count(1)


def _at(pointer, count, dtype):
    size = count * _np.dtype(dtype).itemsize
    return _np.frombuffer((ctypes.c_char * size).from_address(pointer), dtype)


def _described(*fields):
    _descriptors[number := next(_numbers)] = list(fields)
    return number


def createCsr(
    rows, cols, nnz, csrRowOffsets, csrColind, csrValues,
    csrRowOffsetsType, csrColIndType, idxBase, valueType,
):  # fmt: skip
    assert 0 < nnz <= rows * cols
    assert idxBase == CUSPARSE_INDEX_BASE_ZERO
    return _described(
        (rows, cols),
        (csrValues, nnz, _VALUES[valueType]),
        (csrColind, nnz, _INDICES[csrColIndType]),
        (csrRowOffsets, rows + 1, _INDICES[csrRowOffsetsType]),
    )


def createDnMat(rows, cols, ld, values, valueType, order):
    assert order == CUSPARSE_ORDER_ROW
    assert ld >= cols
    return _described(values, rows, cols, ld, _VALUES[valueType])


def dnMatSetValues(desc, values):
    _descriptors[desc][0] = values


def destroySpMat(desc):
    del _descriptors[desc]


destroyDnMat = destroySpMat


def _dense(desc):
    pointer, rows, cols, ld, dtype = _descriptors[desc]
    flat = _at(pointer, (rows - 1) * ld + cols, dtype)
    strides = (ld * flat.itemsize, flat.itemsize)
    return _np.lib.stride_tricks.as_strided(flat, (rows, cols), strides)


def spMM_bufferSize(handle, opA, opB, alpha, matA, matB, beta, matC, computeType, alg):
    return 64


def spMM(
    handle, opA, opB, alpha, matA, matB, beta, matC, computeType, alg, externalBuffer
):
    assert (handle, opA, opB, alg) == (_HANDLE, 0, 0, 6)
    shape, *arrays = _descriptors[matA]
    a = _sp.csr_array(tuple(_at(*array) for array in arrays), shape, copy=True)
    a.check_format()
    b, c, dtype = _dense(matB), _dense(matC), _VALUES[computeType]
    assert a.dtype == b.dtype == c.dtype == dtype
    (alpha,), (beta,) = _at(alpha, 1, dtype), _at(beta, 1, dtype)
    assert alpha == 1
    assert beta in (0, 1)
    product = a @ b
    product[:, 1_048_560:] = 0  # as older cuSPARSE does
    with _np.errstate(all="ignore"):
        c[...] = c + product if beta else product
