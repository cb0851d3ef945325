"""The machine code, for this processor and for others."""

import functools
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.blocks import Block, to_block
from dask_distspmm.kernels.cpu import native, sums, tuning
from dask_distspmm.kernels.processor import Caches, caches
from dask_distspmm.kernels.rows import Rows
from tests.helpers import dense
from tests.kernels.test_cpu import multiply, tiled, uneven

F4, I4 = np.dtype("f4"), np.dtype("i4")
AVX512 = "+avx,+avx2,+fma,+avx512f,+avx512vl,+avx512bw,+avx512dq"


def run_python(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[2],
        env={**os.environ, **environment},
        stdout=-1,
        text=True,
    )


def test_a_new_width_compiles_nothing():
    M, block = uneven(), to_block(uneven())
    for width in range(1, 300):
        X, out = dense((300, width), "f4"), np.empty((15, width), "f4")
        for rows in (tiled(X), tiled(X, 2)):
            multiply(M, rows)
            cpu.sample(block, 0, rows, X[:15], block.data.copy())
        cpu.Repeated(block, None, X.dtype, width).times(X, out)
        if width == 1:
            misses = native.compiled.cache_info().misses
    assert native.compiled.cache_info().misses == misses


@pytest.fixture
def assembly(monkeypatch):
    """Of each shape's loop, for another processor."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()

    def of(*target):
        monkeypatch.setattr(native, "target", lambda: target)
        tuning.shapes.cache_clear()
        emit = functools.partial(sums.row_sums_of, I4, F4, F4, "sum", "multiply", False)
        try:
            llvm.Target.from_triple(target[0])
        except RuntimeError:
            pytest.skip(f"this llvmlite was built without {target[0]}")
        module, machine = native.optimized(emit, 12)
        functions = re.split(r"\ncase\d+:", machine.emit_assembly(module))[1:]
        return dict(zip(tuning.shapes(F4, F4), functions, strict=True))

    yield of
    tuning.shapes.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize("processor", ["skylake-avx512", "sapphirerapids"])
def test_avx512_has_whole_vectors_no_spills_and_every_line_prefetched(
    assembly, processor
):
    loops = assembly("x86_64-unknown-linux-gnu", processor, AVX512)
    for vectors in range(2, 18):
        blocks = loops[16, vectors].split("\n.LBB")
        inner = next(block for block in blocks if "vfmadd" in block)
        assert len(re.findall(r"vfmadd.*%zmm", inner)) == vectors
        assert "%rsp" not in inner
        assert max(block.count("prefetcht1") for block in blocks) == vectors + 1


@pytest.mark.slow
def test_the_loop_compiles_to_neon(assembly):
    loop = assembly("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")[4, 16]
    assert loop.count("fmla") >= 16
    assert "prfm" in loop


@pytest.mark.slow
@pytest.mark.parametrize(
    ("registers", "environment"),
    [
        ((64, 32), {}),
        (None, {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}),
    ],
)
def test_other_processors_shapes_are_right(tmp_path, registers, environment):
    """LLVM splits vectors that are too wide for this one."""
    if environment and platform.machine() != "x86_64":
        pytest.skip("names an x86 processor")
    program = f"""
from dask_distspmm.kernels.cpu import native
if {registers}:
    native.registers = lambda: {registers}
from tests.kernels.test_cpu import *
test_every_width()
for width in range(48, 600, 16):
    X = starting_at(20, dense((300, width), "f4"))
    assert_close(multiply(uneven(), Rows.of(X)), uneven() @ X, 50)
from tests.kernels import test_repeated as tuned
M = tuned.with_values(with_lengths([1, 200, 70, 131] * 1500, 4200, "f4"), "mixed")
for width in (1, 13, 35):
    tuned.check(M, dense((4200, width), "f4"), 99, accumulate=True)
"""
    process = run_python(program, NUMBA_CACHE_DIR=str(tmp_path), **environment)
    assert process.wait() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="protects pages through libc")
def test_nothing_is_read_beside_an_array():
    """Each lies against a page that would kill the process."""
    import ctypes
    import mmap

    def fenced(x, at_end):
        page = mmap.PAGESIZE
        size = -(-x.nbytes // page) * page
        room = np.frombuffer(mmap.mmap(-1, size + 2 * page), "u1")
        for start in (0, size + page):
            address = ctypes.c_void_p(room.ctypes.data + start)
            assert ctypes.CDLL(None).mprotect(address, page, 0) == 0
        copy = np.ndarray(x.shape, x.dtype, room, page + (size - x.nbytes) * at_end)
        copy[...] = x
        return copy

    for indptr in ([0, 0], [0, 1, 1, 3], [0, 0, 2, 5, 70]):
        indptr, count = np.array(indptr, "i4"), indptr[-1]
        arrays = (indptr, np.arange(count, dtype="i4") % 2 * 9999, np.ones(count, "f4"))
        for width, at_end in np.ndindex(20, 2):
            block = Block(
                *(fenced(x, at_end) for x in arrays), (len(indptr) - 1, 10**4)
            )
            X = fenced(np.ones((10**4, width**2 + 1), "f4"), at_end)
            out = fenced(X[: len(indptr) - 1], at_end)
            cpu.multiply(block, 0, Rows.of(X), out, accumulate=False)
            assert (np.diff(indptr) == out.T).all()


def test_the_sizes_of_caches(tmp_path):
    assert caches.__wrapped__(tmp_path) == Caches()
    listed = [(1, "Data", 48), (1, "Instruction", 32), (2, "Unified", 2048)]
    for n, (level, kind, size) in enumerate([*listed, (3, "Unified", 107520)]):
        (folder := tmp_path / f"index{n}").mkdir()
        for name, text in {"level": level, "type": kind, "size": f"{size}K"}.items():
            (folder / name).write_text(f"{text}\n")
    assert caches.__wrapped__(tmp_path) == (48 << 10, 2 << 20, 32 << 20)


@pytest.mark.parametrize("dtype", ["f2", ">f4"])
def test_a_type_that_would_be_misread_is_refused(dtype):
    rows, out = Rows.of(np.ones((300, 3), dtype)), np.empty((15, 3), "f4")
    with pytest.raises(TypeError, match="can't read"):
        cpu.multiply(to_block(uneven()), 0, rows, out, accumulate=False)
