"""`read`: tell a file's format, and hand it to that format's module."""

from __future__ import annotations

import os
from collections.abc import Hashable
from pathlib import Path

import dask.array as da

from dask_distspmm.creation import check_chunks
from dask_distspmm.io import esmf, matrix_market
from dask_distspmm.io.anndata import read_element
from dask_distspmm.io.columns import EdgeOptions
from dask_distspmm.io.destination import is_zarr, local_path
from dask_distspmm.io.edge_list import read_edge_list
from dask_distspmm.io.npz import read_npz
from dask_distspmm.io.sizes import given_shape
from dask_distspmm.io.tables import read_parquet
from dask_distspmm.io.text import Text

MATRIX_MARKET, EDGE_LIST, PARQUET = "Matrix Market", "edge list", "Parquet"
NPZ, HDF5, ZARR, NETCDF_3, NETCDF_4 = "SciPy npz", "HDF5", "zarr", "NetCDF", "NetCDF-4"
_MAGIC = {
    b"PK\x03\x04": NPZ,
    b"PK\x05\x06": NPZ,
    b"PAR1": PARQUET,
    b"\x89HDF": HDF5,
    **dict.fromkeys((b"CDF\x01", b"CDF\x02", b"CDF\x05"), NETCDF_3),
}
_BINARY = {
    ".npz": NPZ,
    ".h5ad": HDF5,
    ".h5": HDF5,
    ".parquet": PARQUET,
    ".nc": NETCDF_3,
}


def read(
    path: str | os.PathLike[str],
    *,
    key: str | None = None,
    shape: tuple[int, int] | None = None,
    chunks: str | int = "auto",
    source: Hashable | None = None,
    target: Hashable | None = None,
    weight: Hashable | None = "auto",
    symmetric: bool = False,
    duplicates: str = "sum",
    decimal: str | None = None,
) -> da.Array:
    """Open a sparse matrix lazily, in blocks of about equal nonzeros.

    The format is told from the contents: Matrix Market or an edge list as text, plain
    or compressed; Parquet; SciPy ``.npz``; ``.h5ad``; a zarr store of AnnData's or of
    `to_zarr`; ESMF weights. Large files are read by the workers, each time the result
    is computed: for repeated use, see `prepare` and `to_zarr`.

    Parameters
    ----------
    path : str or path
        A file, a store, or a folder of Parquet files or of 10x's. The workers must see
        it too.
    key : str, optional
        Which of AnnData's matrices: "X", the default, "raw/X", "layers/counts",
        "obsp/distances". The last part alone will do.
    shape : (int, int), optional
        For a file that doesn't give it, where the default is the least that holds the
        entries: square, for edges. A file that does give it must agree.
    chunks : "auto", str or int
        Rows are cut by nonzeros, as in `from_scipy`; an integer is rows per block.
    source, target, weight, symmetric, duplicates
        For edge lists, as in `from_edges`.
    decimal : {".", ","}, optional
        The decimal mark of a text file, where its first lines don't show it.

    Returns
    -------
    dask.array.Array
        Of ``csr_array`` chunks; or ``csc_array``, cut by columns, where a file can only
        be sliced that way.

    Raises
    ------
    ValueError
        If the file is broken or ambiguous. For a large one, this may come only when
        the result is computed.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import dask_distspmm as dsp
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "edges.csv")
    ...     _ = path.write_text("from,to,weight\\n0,1,2.5\\n1,1,4\\n")
    ...     dsp.read(path).compute().toarray()
    array([[0. , 2.5],
           [0. , 4. ]])
    """
    shape = given_shape(shape)
    check_chunks(chunks)
    edges = EdgeOptions(source, target, weight, symmetric, duplicates)
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    if not isinstance(key, str | None):
        raise TypeError(f"key must be a string, not {type(key).__name__}")
    path, kind = identify(path)
    for option, is_given, kinds in (
        ("key=", key is not None, (HDF5, ZARR)),
        ("decimal=", decimal is not None, (MATRIX_MARKET, EDGE_LIST)),
        ("an option for edges", edges != EdgeOptions(), (EDGE_LIST, PARQUET)),
    ):
        if is_given and kind not in kinds:
            raise ValueError(
                f"{option} doesn't apply to {path}, whose format is {kind}"
            )
    edges.check_shape(shape)
    if kind == MATRIX_MARKET:
        return matrix_market.read_matrix_market(Text.of(path), shape, chunks, decimal)
    if kind == EDGE_LIST:
        return read_edge_list(Text.of(path), shape, chunks, decimal, edges)
    if kind == PARQUET:
        return read_parquet(path, shape, chunks, edges)
    if kind == NPZ:
        return read_npz(path, shape, chunks)
    if kind in (NETCDF_3, NETCDF_4):
        return esmf.read_weights(path, kind == NETCDF_3, shape, chunks)
    return read_element(path, key, shape, chunks)


def identify(given: str | os.PathLike[str]) -> tuple[Path, str]:
    """What to read, and its format."""
    path = local_path(given)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if path.is_dir():
        return _identify_folder(path)
    if not path.is_file():
        raise ValueError(
            f"{given} can be read only once, like a pipe: save it to a file"
        )
    with path.open("rb") as file:
        start = file.read(6)
    if kind := _MAGIC.get(start[:4]):
        return path, NETCDF_4 if kind == HDF5 and esmf.holds_weights(path) else kind
    if start == b"\x93NUMPY":
        raise ValueError(f"{path} is a dense NumPy array, not a sparse matrix")
    suffixes = [suffix.lower() for suffix in Path(given).suffixes] or [""]
    if expected := _BINARY.get(suffixes[-1]):
        raise ValueError(f"{path} is truncated, or is not {expected} as its name says")
    # Without its banner, Matrix Market would pass for edges that count from 0.
    named = {".mtx", ".mm"} & set(suffixes[-2:])
    is_market = named or matrix_market.find_banner(Text.of(path))
    return path, MATRIX_MARKET if is_market else EDGE_LIST


def _identify_folder(path: Path) -> tuple[Path, str]:
    if is_zarr(path):
        return path, ZARR
    for name in ("matrix.mtx.gz", "matrix.mtx"):
        if (path / name).is_file():
            return path / name, MATRIX_MARKET
    if any(any(path.rglob(f"*.{suffix}")) for suffix in ("parquet", "parq", "pq")):
        return path, PARQUET
    if path.suffix == ".zarr" or (path / "indptr").exists():
        raise ValueError(f"{path} is truncated or inconsistent: it has no zarr.json")
    raise ValueError(
        f"{path} is a folder, but not a zarr store, nor one with Parquet files or a "
        "matrix.mtx"
    )
