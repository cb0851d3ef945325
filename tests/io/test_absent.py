"""zarr stores that lack a chunk, which was lost or held only zeros."""

import contextlib
import shutil
import uuid

import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from tests.io.helpers import assert_same, gathered
from tests.io.test_urls import Plain, serving

LAYOUTS = {"v2": (2, None), "v3": (3, None), "sharded": (3, 2)}
FULL = sp.csr_array(np.arange(1.0, 49).reshape(12, 4))
ONE_HOT = sp.csr_array(np.eye(4)[np.arange(12) % 3 + 1])


def write(path, M, layout="v3", key="X"):
    """In chunks of four each way."""
    version, per_shard = LAYOUTS[layout]
    root = zarr.create_group(path, zarr_format=version, overwrite=True)
    arrays = {key: M}
    if sp.issparse(M):
        attributes = {"encoding-type": f"{M.format}_matrix", "shape": M.shape}
        root.create_group(key, attributes=attributes)
        arrays = {f"{key}/{n}": getattr(M, n) for n in ("indptr", "indices", "data")}
    for name, x in arrays.items():
        shards = per_shard and (4 * per_shard,) * x.ndim
        root.create_array(name, data=x, chunks=(4,) * x.ndim, shards=shards)
    return root


def lose(array, chunk):
    """zarr deletes a chunk that is set to zeros, also from a shard."""
    array[4 * chunk : 4 * chunk + 4] = 0


@contextlib.contextmanager
def placed(path, where):
    if where == "http":
        with serving(Plain, path.parent) as url:
            yield f"{url}/{path.name}"
    else:
        yield shutil.make_archive(path, "zip", path) if where == "zip" else path


@pytest.mark.parametrize("where", ["disk", "zip", "http"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", [sp.csr_array, np.asarray])
def test_values(tmp_path, form, layout, where):
    M = form(FULL.toarray())
    root = write(path := tmp_path / "A.zarr", M, layout, "layers/counts")
    lose(root["layers/counts/data" if sp.issparse(M) else "layers/counts"], 1)
    (M.data if sp.issparse(M) else M)[4:8] = 0
    with placed(path, where) as given:
        with pytest.raises(ValueError, match=r"lacks a chunk.* absent_chunks='zeros'"):
            dsp.read(given, key="counts", chunks=5).compute()
        A = dsp.read(given, key="counts", chunks=5, absent_chunks="zeros")
        assert_same(A, sp.csr_array(M))


def test_a_listing_tells_at_once_and_a_later_loss_is_found_too(tmp_path):
    write(path := tmp_path / "A.zarr", FULL)
    A = dsp.read(path)
    (path / "X/data/c/3").unlink()
    with pytest.raises(ValueError, match="data lacks a chunk"):
        dsp.read(path)
    with pytest.raises((ValueError, FileNotFoundError), match=r"lacks a chunk|is gone"):
        A.compute()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "chunk"), [("indices", 2), ("indptr", 0), ("indptr", 1), ("indptr", 3)]
)
def test_what_cannot_have_been_zeros_is_lost(tmp_path, layout, name, chunk):
    lose(write(path := tmp_path / "A.zarr", FULL, layout)[f"X/{name}"], chunk)
    with pytest.raises(
        ValueError, match=f"inconsistent: {name} lacks some of its chunks"
    ):
        dsp.read(path, absent_chunks="zeros").compute()


@pytest.mark.parametrize("name", ["indices", "indptr"])
def test_one_entry_in_a_row_settles_nothing(tmp_path, name):
    lose(write(path := tmp_path / "A.zarr", ONE_HOT)[f"X/{name}"], 0)
    with pytest.raises(ValueError, match=f"{name} lacks a chunk"):
        dsp.read(path).compute()


@pytest.mark.parametrize(
    "M",
    [
        sp.vstack([sp.csr_array((6, 4)), FULL], "csr"),
        sp.csr_array((9, 4)),
        sp.csr_array(np.ones((9, 1))),
        sp.csr_array(np.eye(3)[[0] * 9]),
        FULL.astype(bool),
        FULL.astype(bool).astype("u1") * 113,
    ],
)
def test_what_must_be_zeros_or_is_whole_is_read(tmp_path, M):
    write(path := tmp_path / "A.zarr", M)
    assert_same(dsp.read(path, chunks=5), M)


@settings(max_examples=20)
@given(st.integers(0, 99), st.sampled_from(["indptr", "indices", "data"]), st.data())
def test_no_single_loss_gives_another_matrix(tmp_path, seed, name, data):
    M = sp.random_array((9, 5), density=0.4, format="csr", rng=seed)
    array = write(path := tmp_path / uuid.uuid4().hex, M, "sharded")[f"X/{name}"]
    lose(array, data.draw(st.integers(0, (array.shape[0] - 1) // 4)))
    try:
        found = gathered(dsp.read(path, chunks=4))
    except ValueError as error:
        found = error
    assert (
        "chunk" in str(found) if isinstance(found, ValueError) else not (found != M).nnz
    )
