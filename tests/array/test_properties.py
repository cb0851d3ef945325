"""Random shapes, chunkings, formats, types and forms, against dense NumPy."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from tests.helpers import (
    FORMATS,
    assert_product,
    chunked,
    dense,
    matrix,
    on_device,
    tiled,
    uneven,
)

# Each pair compiles its own kernels; tests/kernels covers every pair at one width.
# A GPU multiplies only the first four.
DTYPES = [
    ("f4", "f4"),
    ("f8", "f4"),
    ("i4", "f8"),
    ("c8", "c8"),
    ("i8", "i8"),
    ("?", "?"),
]


@st.composite
def lengths(draw, total):
    """Chunk lengths that add up to ``total``, some of them zero."""
    cuts = draw(st.lists(st.integers(0, total), max_size=3))
    return tuple(np.diff([0, *sorted(cuts), total]).tolist())


@st.composite
def products(draw):
    """A function that builds a product, and what it must give."""
    rows, inner = draw(st.integers(0, 30)), draw(st.integers(0, 150))
    a_type, b_type = draw(st.sampled_from(DTYPES[:4] if on_device() else DTYPES))
    density = draw(st.sampled_from([0, 0.03, 0.3, 1]))
    M = matrix(rows, inner, density, a_type, draw(st.integers(0, 99)))
    M = uneven(M) if M.dtype.kind in "fc" else M
    on_left, transposed = draw(st.booleans()), draw(st.booleans())
    stored = M if on_left != transposed else M.T
    a_chunks = tuple(draw(lengths(n)) for n in stored.shape)
    form = draw(st.sampled_from([*FORMATS, "from_scipy", "lazy"]))

    shape = draw(st.lists(st.integers(0, 4), max_size=2))
    shape.insert(max(len(shape) - 1, 0) if on_left else len(shape), inner)
    X = dense(shape, b_type)
    b_chunks = tuple(draw(lengths(n)) for n in shape)
    granularity = draw(st.sampled_from(["auto", "coarse", "fine"]))

    def build():
        if form in FORMATS:
            A = chunked(stored, a_chunks, form)
        else:
            A = dsp.from_scipy(stored, a_chunks)
            A = A.map_blocks(lambda x: x, meta=A._meta) if form == "lazy" else A
        operands = (A.T if transposed else A, tiled(X, chunks=b_chunks))
        return dsp.matmul(*operands[:: 1 if on_left else -1], granularity=granularity)

    def times(D, Y):
        return D @ Y if on_left else Y @ D.T

    return build, times(M.toarray(), X), times(abs(M.toarray()), abs(X))


@given(products())
@settings(max_examples=25)
def test_any_product(scheduler, backend, product):
    build, expected, sizes = product
    assert_product(build(), expected, sizes)
