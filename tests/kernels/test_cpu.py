import itertools
import os
import platform
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp

from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.blocks import Block, to_block
from dask_distspmm.kernels.cpu import sifting, sums
from dask_distspmm.kernels.rows import Layout, Rows
from tests.helpers import assert_close, dense, matrix


def tiled(X, parts=1, keep=slice(None)):
    bounds = np.linspace(0, len(X), parts + 1).astype(int).tolist()
    spans = list(itertools.pairwise(bounds))[keep]
    tiles = [X[start:stop].copy() for start, stop in spans]
    return Rows(tiles, spans, len(X), Layout(0, X.shape[1:], X.dtype))


def multiply(M, rows, team=None):
    """The product, with a check that nothing is written around it."""
    dtype = np.result_type(M.dtype, rows.layout.dtype)
    room = np.ones((M.shape[0] + 2, rows.width), dtype)
    used = cpu.multiply(to_block(M), 0, rows, room[1:-1], accumulate=False, team=team)
    assert used == M.nnz
    assert (room[[0, -1]] == 1).all()
    return room[1:-1]


def uneven(dtype="f4"):
    """Rows of every length around the unrolling and the segments, empty ones too."""
    lengths = np.array([0, 1, 2, 3, 4, 5, 0, 0, 8, 127, 128, 129, 256, 299, 0])
    return sp.csr_array(dense((15, 300), dtype) * (np.arange(300) < lengths[:, None]))


def test_every_width():
    M = uneven()
    for width in [*range(1, 140), 255, 256, 257, 300, 385, 1000]:
        X = dense((300, width), "f4")
        assert_close(multiply(M, tiled(X)), M @ X, abs(M) @ abs(X))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        *((t, t) for t in ["?", "i1", "u2", "i4", "u8", "f8", "c8", "c16"]),
        *(("f8", t) for t in ["?", "i1", "u4", "i8", "u8", "f4"]),
        *(("c16", t) for t in ["?", "i2", "f4", "c8"]),
        ("i8", "i1"),
        ("i8", "u1"),
    ],
)
@pytest.mark.slow
def test_types(a, b):
    M = uneven(a)
    for width in (1, 5) if a == b else (5,):
        X = dense((300, width), b)
        assert_close(multiply(M, tiled(X)), M @ X)


def test_true_is_any_nonzero_byte():
    X = np.full((300, 5), 2, "u1").view(bool)
    assert_close(multiply(uneven("f8"), tiled(X)), uneven("f8") @ np.ones((300, 5)))


@pytest.mark.parametrize("width", [1, 16, 32, 50, 256, 272])
@pytest.mark.slow
def test_prefetching_and_streaming_change_no_bit(monkeypatch, width):
    M, rows = uneven(), tiled(dense((300, width), "f4"))
    plain = multiply(M, rows)
    monkeypatch.setattr(sums, "_CACHED_BYTES", 0)
    monkeypatch.setattr(sums, "_CACHED_VECTOR_BYTES", 0)
    monkeypatch.setattr(sums, "_CACHED_RESULT_BYTES", 0)
    aligned = cpu.empty(plain.shape, plain.dtype)
    shifted = cpu.empty((plain.size + 1,), plain.dtype)[1:].reshape(plain.shape)
    for out in (aligned, shifted):
        cpu.multiply(to_block(M), 0, rows, out, accumulate=False)
        np.testing.assert_array_equal(out, plain)


@pytest.mark.parametrize("parts", [2, 6, 7, 300, 9000])
def test_tiles_give_the_bits_of_one_array(parts):
    heights = [matrix(3, 9000, 1, "f4"), matrix(50, 9000, 0.02, "f4")]
    M = sp.vstack([*heights, sp.csr_array((5000, 9000), dtype="f4"), heights[1]], "csr")
    X = dense((9000, 3), "f4")
    np.testing.assert_array_equal(multiply(M, tiled(X, parts)), multiply(M, tiled(X)))


@pytest.mark.parametrize("parts", [2, 40])
def test_local_rows_and_then_packed_ones(parts):
    M, X = matrix(40, 5000, 0.01), dense((5000, 3))
    block, out = to_block(M), np.full((40, 3), np.nan)
    local, remote = tiled(X, parts, np.s_[::2]), tiled(X, parts, np.s_[1::2])
    wanted = cpu.rows_needed_by([(block, 0)], 5000)
    message = cpu.pack(remote, wanted)
    needed = [j for j in np.unique(M.indices) if j * parts // 5000 % 2]
    np.testing.assert_array_equal(message, X[needed])

    received = Rows.unpacked([message], [remote.spans], 5000, remote.layout, wanted)
    used = cpu.multiply(block, 0, local, out, accumulate=False)
    assert 0 < used < M.nnz
    assert used + cpu.multiply(block, 0, received, out, accumulate=True) == M.nnz
    assert_close(out, M @ X)
    other = to_block(matrix(40, 5000, 0.01, seed=7))
    at_hand = np.isin(other.indices, needed).sum()
    assert cpu.multiply(other, 0, received, out, accumulate=True) == at_hand


@pytest.mark.parametrize("width", [1, 4])
def test_a_long_row_keeps_its_precision(width):
    n = 3_000_000
    M = sp.csr_array((np.full(n, 0.1, "f4"), np.arange(n), [0, n]))
    result = multiply(M, tiled(np.ones((n, width), "f4")))
    np.testing.assert_allclose(result, n * float(np.float32(0.1)), rtol=2e-6)


def test_columns_beyond_32_bits():
    first = 2**33
    block = Block.of(
        np.array([0, 2]), np.array([first + 2, 1]), np.ones(2), (1, first + 3)
    )
    tiles = [np.arange(6.0).reshape(3, 2), 10 * np.arange(6.0).reshape(3, 2)]
    spans = [(0, 3), (first, first + 3)]
    rows, out = (
        Rows(tiles, spans, first + 3, Layout(0, (2,), np.dtype("f8"))),
        np.empty((1, 2)),
    )
    cpu.multiply(block, 0, rows, out, accumulate=False)
    assert out.tolist() == [[42, 53]]


@pytest.mark.parametrize("parts", [1, 3])
def test_threads_change_no_bit(parts):
    M = sp.random_array((5000, 4000), density=0.01, format="csr", dtype="f4", rng=0)
    rows = tiled(dense((4000, 32), "f4"), parts)
    with ThreadPoolExecutor(3) as pool:
        shared = multiply(M, rows, cpu.Team(pool, 3))
        assert pool._threads
    np.testing.assert_array_equal(shared, multiply(M, rows))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_b_is_not_copied(dtype):
    M, rows = matrix(5, 60_000, 0.01, dtype), tiled(dense((60_000, 32), "f4"), 3)
    multiply(M, tiled(dense((60_000, 32), "f4"), 3))  # compiles
    tracemalloc.start()
    multiply(M, rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 20


def run_python(code, *args, **environment):
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    command = [sys.executable, "-c", code, *args]
    environment = {**os.environ, **environment}
    return subprocess.Popen(command, cwd=root, env=environment, stdout=-1, text=True)


CHECK_WIDTHS = """
import sys
from tests.kernels.test_cpu import *
for width in map(int, sys.argv[1:]):
    X = dense((300, width), "f4")
    assert_close(multiply(uneven(), tiled(X)), uneven() @ X)
"""


@pytest.mark.slow
def test_processes_that_start_together_share_one_cache(tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    racers = [run_python(CHECK_WIDTHS, *w, **cache) for w in ("23", "32", "4")]
    for racer in racers:
        racer.communicate()
    assert [racer.returncode for racer in racers] == [0, 0, 0]
    # One variant to an index is what leaves the writers nothing to race for.
    assert len(list(tmp_path.rglob("*.nbi"))) == len(list(tmp_path.rglob("*.nbc"))) == 3
    later = run_python(CHECK_WIDTHS, *"234", **cache)
    log = later.communicate()[0]
    assert (later.returncode, log.count("data loaded"), log.count("saved")) == (0, 3, 0)

    for damaged in tmp_path.rglob("*.nbc"):
        damaged.write_bytes(b"")
    survivor = run_python(CHECK_WIDTHS, "2", **cache)
    survivor.communicate()
    assert survivor.returncode == 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
@pytest.mark.slow
def test_a_processor_with_only_16_byte_vectors(tmp_path):
    old = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}
    process = run_python(
        CHECK_WIDTHS, "1", "7", "129", NUMBA_CACHE_DIR=str(tmp_path), **old
    )
    process.communicate()
    assert process.returncode == 0


def test_the_loop_compiles_to_neon(monkeypatch):
    import llvmlite.binding as llvm

    monkeypatch.setattr(sums, "compile_variant", lambda jit, f, types, _: jit(types)(f))
    strip = sums.simd.Strip(np.dtype("f4"), np.dtype("f4"), 16, 4)
    loop = sums._compile.__wrapped__(
        np.dtype("i4"), strip, True, 0, True, False, True, has_halo=True
    )
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = llvm.parse_assembly(loop.inspect_llvm())
    module.triple = "aarch64-unknown-linux-gnu"
    try:
        machine = llvm.Target.from_triple(module.triple).create_target_machine()
    except RuntimeError:
        pytest.skip("this llvmlite was built without the AArch64 target")
    module.data_layout = str(machine.target_data)
    assembly = machine.emit_assembly(module)
    assert "fmla" in assembly
    assert "prfm" in assembly


@pytest.mark.parametrize("index", ["i4", "i8"])
@pytest.mark.parametrize("keep", [np.s_[:1], np.s_[-1:], np.s_[3:90:10], np.s_[5:8]])
def test_a_step_of_a_wave_takes_only_its_own_nonzeros(index, keep):
    M = sp.random_array((900, 4000), density=0.03, format="lil", dtype="f4", rng=0)
    M[[0, 1, 500, 899]] = 0
    M, X = M.tocsr(), dense((6000, 5), "f4")
    block = Block(M.indptr.astype(index), M.indices.astype(index), M.data, M.shape)
    rows, offset = tiled(X, 600, keep), 25
    held = np.zeros(len(X), bool)
    for span in rows.spans:
        held[slice(*span)] = True
    held, X = held[offset:][:4000], X[offset:][:4000]
    assert sifting.sifted(block, offset, rows.spans).nnz < M.nnz / 8
    out = np.full((900, 5), np.nan, "f4")
    assert cpu.multiply(block, offset, rows, out, accumulate=False) == M[:, held].nnz
    assert_close(out, M[:, held] @ X[held])


def test_sifting_gives_up_when_its_sample_misleads():
    indices = np.zeros(sifting.LEAST_NONZEROS, "i4")
    indices[::256] = 1
    block = Block.of(np.array([0, len(indices)]), indices, indices + 1.0, (1, 2))
    assert sifting.sifted(block, 0, [(0, 1)]) is block
