"""The GPU kernels against SciPy: on a GPU, or their very source on the CPU."""

import gc
import importlib
import itertools

import dask
import numpy as np
import pytest
import scipy.sparse as sp

from dask_distspmm.kernels import backends, cpu
from dask_distspmm.kernels.blocks import Block, to_block
from dask_distspmm.kernels.rows import Rows, TileFormat
from tests.helpers import assert_close, dense, get, matrix, put

pytestmark = [
    pytest.mark.device_only,
    pytest.mark.usefixtures("backend"),
    pytest.mark.filterwarnings("error:the GPU kernel"),
]


def part(name):
    return importlib.import_module(f"dask_distspmm.kernels.cuda.{name}")


@pytest.fixture
def cuda():
    return backends.backend(True)


@pytest.fixture(params=["distspmm", "cusparse", "cupy"])
def kernel(request):
    with dask.config.set({"distspmm.gpu-kernel": request.param}):
        yield request.param


def tiled(X, parts=1, keep=slice(None)):
    bounds = np.linspace(0, len(X), parts + 1).astype(int).tolist()
    spans = list(itertools.pairwise(bounds))[keep]
    tiles = [put(X[start:stop]) for start, stop in spans]
    return Rows(tiles, spans, len(X), TileFormat(0, X.shape[1:], X.dtype, True))


def multiply(M, rows, offset=0):
    """The product, with a check that nothing is written around it."""
    cuda, dtype = backends.backend(True), np.result_type(M.dtype, rows.layout.dtype)
    room = put(np.ones((M.shape[0] + 8, rows.width), dtype))
    used = cuda.multiply(cuda.to_block(M), offset, rows, room[4:-4], accumulate=False)
    assert int(used) == M.nnz
    room = get(room)
    assert (room[:4] == 1).all()
    assert (room[-4:] == 1).all()
    return room[4:-4]


def uneven(dtype="f4"):
    """Rows of every length around the unrolling and the segments, empty ones too."""
    lengths = [0, 256, 128, 1, 2, 3, 4, 5, 0, 0, 113, 127, 128, 129, 255, 257, 700, 0]
    keep = np.arange(700) < np.array(lengths)[:, None]
    return sp.csr_array(dense(keep.shape, dtype) * keep)


def test_the_two_backends_export_the_same_names(cuda):
    assert set(cpu.__all__) - set(cuda.__all__) == {
        *("Team", "DISAGREED", "SLOT_BYTES", "arrive", "column_spreads", "merged"),
        *("add_pairs", "top_of_rows", "add_column_squares"),
        *("forest_of", "join_forests", "join_pairs", "join_rows", "number_sets"),
        *(
            "by_owner",
            "entries_at",
            "reach_lost",
            "VERTEX_COST",
            "reset",
            "settle",
            "QUEUE_SLACK",
        ),
    }


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_widths(kernel, dtype, parts):
    M = uneven(dtype)
    for width in [1, 2, 3, 4, 6, 7, 31, 32, 33, 64, 66, 127, 128, 132, 256, 257]:
        X = dense((700, width), dtype)
        assert_close(multiply(M, tiled(X, parts)), M @ X, abs(M) @ abs(X))


@pytest.mark.parametrize("width", range(1, 9))
def test_teams_share_a_narrow_row(cuda, monkeypatch, width):
    """Mean lengths for every number of teams, with absent rows and infinite values."""
    own, launches = part("own"), []
    launch = own.launch
    X = dense((700, width), "f4")
    multiply(uneven(), tiled(X))  # the kernel's own check
    monkeypatch.setattr(own, "launch", lambda *a: launches.append(a[1]) or launch(*a))
    for mean in (1, 4, 8, 16, 32, 64):
        empty = sp.csr_array((max(uneven().nnz // mean - 18, 0), 700), dtype="f4")
        M = sp.vstack([uneven(), empty], "csr")
        M.data[M.indices == 130] = np.inf
        whole = multiply(M, tiled(X))
        assert_close(whole, M @ X, 100)
        vectors = width // np.gcd(width, 4)
        assert launches[-2] >= M.shape[0] * min(mean // 2, 4) * vectors
        out = cuda.empty(whole.shape, whole.dtype)
        for n in (0, 1):
            rows = tiled(X, 10, np.s_[n::2])
            cuda.multiply(cuda.to_block(M), 0, rows, out, accumulate=n > 0)
        assert_close(out, whole, 100)
        shifted = put(np.hstack([X[:, :1], X]))[:, 1:]
        np.testing.assert_array_equal(multiply(M, Rows.of(shifted)), whole)


def test_a_row_may_start_and_end_anywhere_in_a_segment():
    X = dense((700, 2))
    for before, length in itertools.product(
        [0, 1, 63, 127, 128, 129],
        [0, 64, 65, 127, 128, 129, 255, 256, 257, 383, 384, 385],
    ):
        keep = np.arange(700) < np.array([[before], [length], [0], [300]])
        M = sp.csr_array(dense(keep.shape) * keep)
        assert_close(multiply(M, tiled(X)), M @ X)


@pytest.mark.parametrize(
    ("a", "b"), [("f8", "f4"), ("i8", "f4"), ("?", "f4"), ("c8", "i1")]
)
def test_mixed_types(kernel, a, b):
    M, X = uneven(a), dense((700, 5), b)
    assert_close(multiply(M, tiled(X, 2)), M @ X)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_very_long_row_among_empty_ones(kernel, dtype):
    row = sp.csr_array(dense((1, 93_000), dtype))
    M = sp.vstack([sp.csr_array((99, 93_000), dtype=dtype), row, row * 0], "csr")
    X = dense((93_000, 5), dtype)
    scale = 1 if kernel == "distspmm" else 10  # only ours adds in a tree
    expected = (M.astype("g") @ X.astype("g")).astype(dtype)
    assert_close(multiply(M, tiled(X)), expected, scale * abs(expected).max())


@pytest.mark.parametrize(("dtype", "error"), [("f4", 5e-6), ("f8", 1e-14)])
def test_a_long_row_keeps_its_precision(dtype, error):
    n, tenth = 3_000_000, np.array(0.1, dtype)
    M = sp.csr_array((np.full(n, tenth), np.arange(n), [0, n]))
    result = multiply(M, tiled(np.ones((n, 1), dtype)))
    np.testing.assert_allclose(result, n * float(tenth), rtol=error)


def test_more_dense_columns_than_older_cusparse_takes(kernel):
    M, X = matrix(2, 3, 1, "f4"), dense((3, 1_048_560 + 24), "f4")
    assert_close(multiply(M, tiled(X)), M @ X)


@pytest.mark.parametrize("limit", ["_MOST_GROUPS", "_PARTIAL_BYTES"])
@pytest.mark.parametrize("width", [300, 384])
def test_columns_taken_in_turns(monkeypatch, limit, width):
    M, rows = uneven(), tiled(dense((700, width), "f4"), 2)
    at_once = multiply(M, rows)
    monkeypatch.setattr(part("own"), limit, 1)
    np.testing.assert_array_equal(multiply(M, rows), at_once)


def test_the_bits_depend_on_neither_the_run_nor_the_tiles():
    M, X = uneven(), dense((700, 12), "f4")
    results = {multiply(M, tiled(X, parts)).tobytes() for parts in (1, 1, 1, 2, 7, 700)}
    assert len(results) == 1


@pytest.mark.parametrize(
    "view",
    [np.s_[:, 1:9], np.s_[:, 2:10], np.s_[:, :8], np.s_[::-1, :8], np.s_[:, ::2]],
)
def test_tiles_that_are_views(kernel, view):
    M, X = uneven(), dense((700, 18), "f4")
    tile = put(X)[view]
    rows = Rows([tile], [(0, 700)], 700, TileFormat(0, tile.shape[1:], X.dtype, True))
    assert_close(multiply(M, rows), M @ X[view])


@pytest.mark.parametrize("parts", [1, 2, 9])
def test_a_block_that_starts_at_a_later_column(kernel, parts):
    M, X = uneven("f8"), dense((2000, 4))
    assert_close(multiply(M, tiled(X, parts), 1100), M @ X[1100:1800])


def test_columns_beyond_32_bits(cuda):
    first, tile = 2**33, np.arange(6.0).reshape(3, 2)
    indices = np.array([first + 2, 1])
    block = Block.of(np.array([0, 2]), indices, np.ones(2), (1, first + 3))
    spans, layout = [(0, 3), (first, first + 3)], TileFormat(0, (2,), tile.dtype, True)
    rows = Rows([put(tile), put(10 * tile)], spans, first + 3, layout)
    out = cuda.empty((1, 2), tile.dtype)
    cuda.multiply(cuda.to_block(block), 0, rows, out, accumulate=False)
    assert get(out).tolist() == [[42, 53]]


@pytest.mark.parametrize("parts", [2, 40])
def test_local_rows_and_then_packed_ones(cuda, kernel, parts):
    M, X = matrix(40, 5000, 0.01), dense((5000, 3))
    X[np.setdiff1d(np.arange(5000), M.indices)] = np.nan
    block, out = cuda.to_block(M), put(np.full((40, 3), np.nan))
    local, remote = tiled(X, parts, np.s_[::2]), tiled(X, parts, np.s_[1::2])
    wanted = cuda.rows_needed_by([(block, 0)], 5000)
    message = cuda.pack(remote, wanted)
    needed = [j for j in np.unique(M.indices) if j * parts // 5000 % 2]
    np.testing.assert_array_equal(get(message), X[needed])

    received = Rows.unpacked([message], [remote.spans], 5000, remote.layout, wanted)
    used = int(cuda.multiply(block, 0, local, out, accumulate=False))
    assert 0 < used < M.nnz
    assert used + int(cuda.multiply(block, 0, received, out, accumulate=True)) == M.nnz
    assert_close(out, M @ X)
    assert_close(multiply(M, Rows.joined([local, received])), M @ X)

    other = cuda.to_block(matrix(40, 5000, 0.01, seed=7))
    absent = sp.csr_array(np.where(np.isnan(X[:, 0]), np.inf, np.zeros((40, 1))))
    assert (
        int(cuda.multiply(cuda.to_block(absent), 0, received, out, accumulate=True))
        == 0
    )
    assert_close(out, M @ X)

    # A relay packs again, for a neighbour that wants some of these rows and others.
    again = cuda.pack(received, cuda.rows_needed_by([(other, 0)], 5000))
    both = np.intersect1d(needed, get(other.indices))
    assert len(both)
    np.testing.assert_array_equal(get(again), X[both])


def test_duplicates_add_up_and_stay(cuda, kernel):
    data, indices = np.arange(1.0, 8), np.array([1, 0, 1, 1, 0, 1, 1], "i4")
    for height in (1, 9):
        M = sp.csr_array((data, indices, [0] + [7] * height), shape=(height, 2))
        chunk, X = put(M), dense((2, 3))
        out = cuda.empty((height, 3), X.dtype)
        cuda.multiply(cuda.to_block(chunk), 0, tiled(X), out, accumulate=False)
        assert_close(out, M @ X)
        np.testing.assert_array_equal(get(chunk.indices), indices)
        np.testing.assert_array_equal(get(chunk.data), data)


def test_partial_sums_of_occupied_rows(cuda):
    M, X = uneven("f8"), dense((700, 3))
    block = cuda.to_block(M)
    rows = cuda.occupied_rows([block])
    np.testing.assert_array_equal(rows, cpu.occupied_rows([to_block(M)]))
    values, out = cuda.empty((len(rows), 3), X.dtype), put(np.ones((M.shape[0], 3)))
    cuda.multiply(block.only_rows(rows), 0, tiled(X), values, accumulate=False)
    cuda.add_rows(out, rows, values)
    assert_close(out, M @ X + 1)
    with pytest.raises(ValueError, match="don't line up"):
        cuda.add_rows(out, rows + 2, values)


def test_bfloat16_has_the_bits_that_the_cpu_gives(cuda):
    lows = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")
    numbers = (np.arange(1 << 16, dtype="u4")[:, None] << 16 | lows).view("f4")
    halves, expected = cuda.narrow(put(numbers)), cpu.narrow(numbers)
    np.testing.assert_array_equal(get(halves), expected)
    assert get(cuda.widen(halves)).tobytes() == cpu.widen(expected).tobytes()


def wrong(block, offset, rows, out, accumulate):
    out.fill(0)
    return block.nnz


def broken(*arguments):
    raise RuntimeError("no such instruction")


@pytest.mark.parametrize("faulty", [["distspmm"], ["distspmm", "cusparse"]])
@pytest.mark.parametrize("fault", [wrong, broken])
def test_a_kernel_that_fails_its_check_is_dropped(monkeypatch, faulty, fault):
    choice, (M, X) = part("choice"), (uneven(), dense((700, 4), "f4"))
    monkeypatch.setattr(part("soundness"), "_verdicts", {})
    for name in faulty:
        monkeypatch.setitem(choice.KERNELS, name, fault)
    with pytest.warns(RuntimeWarning, match="failed its check") as caught:
        first, second = multiply(M, tiled(X)), multiply(M, tiled(X, 2))
    assert [str(w.message).split("'")[1] for w in caught] == faulty * 2
    assert part("soundness").dropped() == sorted(faulty)
    assert_close(first, M @ X)
    assert_close(second, M @ X)


def test_the_configuration_picks_the_kernel(kernel):
    choice, variant = part("choice"), part("own").Variant(*map(np.dtype, "fi"), 16)
    assert choice.chosen_kernel(variant) is choice.KERNELS[kernel]
    with (
        dask.config.set({"distspmm.gpu-kernel": "fast"}),
        pytest.raises(ValueError, match=r"gpu-kernel must be one of .* not 'fast'"),
    ):
        choice.chosen_kernel(variant)


def test_descriptors_are_kept_for_as_long_as_their_block(cuda, monkeypatch):
    import cupy

    api, events = cupy.cuda.cusparse, []
    M, X = uneven(), dense((700, 4), "f4")
    with dask.config.set({"distspmm.gpu-kernel": "cusparse"}):
        multiply(M, tiled(X))
        gc.collect()
        for name in ("createCsr", "destroySpMat"):
            call = getattr(api, name)
            monkeypatch.setattr(
                api, name, lambda *a, n=name, call=call: events.append(n) or call(*a)
            )
        chunk = put(M)
        for scale in (1, 2, 3):
            out = cuda.empty((M.shape[0], 4), X.dtype)
            block = Block.of_valid_csr(chunk)
            cuda.multiply(block, 0, tiled(scale * X), out, accumulate=False)
            assert_close(out, M @ (scale * X))
    assert events == ["createCsr"]
    del chunk, block
    assert events == ["createCsr", "destroySpMat"]


def test_what_is_remembered_is_bounded(monkeypatch):
    memo, owner, made = part("memo"), np.empty(0), []
    monkeypatch.setattr(memo, "_MOST_BYTES", 250)
    for what in "abacab":
        memo.remembered(
            [owner], what, lambda w=what: made.append(w) or np.empty(100, "u1")
        )
    assert "".join(made) == "abcb"
    del owner
    assert memo._memo.nbytes == 0


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_a_trial_takes_the_very_variant_that_it_is_for(dtype):
    Variant, dtype, seen = part("own").Variant, np.dtype(dtype), set()
    M, empty = uneven(dtype), backends.backend(True).empty
    for width, index, parts in itertools.product([*range(1, 13), 128], "il", (1, 2)):
        block = Block.of(M.indptr, M.indices.astype(index), M.data, M.shape)
        rows = tiled(dense((700, width), dtype), parts)
        seen.add(Variant.of(block, 0, rows, empty((1, width), dtype)))
    assert {each.size for each in seen} >= {16, 32}
    for variant in seen:
        block, _, steps = part("choice").trial(variant)
        out = empty((1, variant.width), dtype)
        assert {Variant.of(block, 0, rows, out) for rows in steps} == {variant}


@pytest.mark.parametrize("broken", ["-DINDEX=i64", "-DLANE=8", "-DLANE=2"])
def test_a_fault_in_one_variant_is_found(monkeypatch, broken):
    own, M = part("own"), uneven()
    monkeypatch.setattr(part("soundness"), "_verdicts", {})

    def kernel(file, name, options, original=own.kernel):
        is_broken = name == "sum_rows" and broken in options
        return (lambda *_: None) if is_broken else original(file, name, options)

    monkeypatch.setattr(own, "kernel", kernel)
    assert_close(multiply(M, tiled(X := dense((700, 4), "f4"))), M @ X, 100)
    M.indices, M.indptr = M.indices.astype("i8"), M.indptr.astype("i8")
    X = dense((700, 6 if broken == "-DLANE=2" else 128), "f4")
    cuda = backends.backend(True)
    block = cuda.to_block(Block.of_valid_csr(M))
    out = cuda.empty((M.shape[0], X.shape[1]), X.dtype)
    with pytest.warns(RuntimeWarning, match="failed its check for float32, int64"):
        cuda.multiply(block, 0, tiled(X), out, accumulate=False)
    assert_close(out, M @ X, 100)


def test_a_sticky_fault_is_an_error_with_a_cure(backend, monkeypatch):
    if backend != "double":
        pytest.skip("it would be the end of this process's GPU")
    from cupy._streams import settings

    def illegal(*arguments):
        monkeypatch.setattr(settings, "sticky", "cudaErrorIllegalAddress")
        return 0

    monkeypatch.setattr(part("soundness"), "_verdicts", {})
    monkeypatch.setitem(part("choice").KERNELS, "distspmm", illegal)
    with pytest.raises(
        RuntimeError, match=r"IllegalAddress.*restart .*GPU_KERNEL=cupy"
    ):
        multiply(uneven(), tiled(dense((700, 4), "f4")))


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("row", [(), (2,), (3,), (4, 33)], ids=str)
def test_rows_are_pulled_from_several_arrays_and_added(cuda, dtype, row):
    X, rows = dense((50, *row), dtype), np.array([49, 20, 19, 0, 21, 7])
    parts = [put(X[:20]), put(X[20:20]), put(X[20:])]
    addresses, out = [x.data.ptr for x in parts], put(np.zeros_like(X))
    sources = cuda.Sources.of([0, 20, 20], addresses, X[0].nbytes)
    sources.pull(cuda.row_numbers(rows), out)
    cuda.add_rows(out[1:], cuda.row_numbers(rows[1:]), put(X[:5]))
    expected = np.zeros_like(X)
    expected[rows] = X[rows]
    expected[rows[1:] + 1] += X[:5]
    np.testing.assert_array_equal(get(out), expected)


@pytest.mark.parametrize("dtype", ["f4", "c16", "i8"])
@pytest.mark.parametrize("row", [(), (0,), (4, 3)], ids=str)
def test_terms_that_share_rows_are_added_in_their_order(cuda, dtype, row):
    rng = np.random.default_rng(0)
    sizes, X = [30, 0, 7, 50, 1], (1e3 * dense((300, *row))).astype(dtype)
    terms = [
        (slice(60 * n, 60 * n + size), rng.permutation(50)[:size])
        for n, size in enumerate(sizes)
    ]
    cuda.Terms(terms).add(out := put(X[:50].copy()), put(X))
    expected = X[:50].copy()
    for place, rows in terms:
        expected[rows] += X[place]
    np.testing.assert_array_equal(get(out), expected)
