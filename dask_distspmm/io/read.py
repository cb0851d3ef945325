"""`read`: identify a file's format, and hand the file to that format's module."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from typing import Any

from dask_distspmm.array.creation import check_chunks
from dask_distspmm.io import formats
from dask_distspmm.io.anndata import read_element
from dask_distspmm.io.dialect import Spelling
from dask_distspmm.io.edges import EdgeOptions, check_choice
from dask_distspmm.io.formats import EDGE_LISTS, HDF5, MATRIX_MARKET, NPZ, ZARR
from dask_distspmm.io.in_use import protect
from dask_distspmm.io.npz import read_npz
from dask_distspmm.io.sizes import given_shape
from dask_distspmm.io.weights import read_weights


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
    relabel: bool = False,
    bipartite: bool = False,
    self_loops: bool | str = True,
    format: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    comments: bool | None = None,
    absent_chunks: str = "refuse",
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Open a sparse matrix lazily, in blocks of about equal nonzeros.

    The format is detected from the contents. It may be Matrix Market or an edge list,
    plain or compressed; Parquet; SciPy's ``.npz``; ``.h5ad``; a zarr store written by
    AnnData or `to_zarr`; or regridding weights in NetCDF.

    The workers read a large file each time the result is computed. For repeated use, see
    `prepare` and `to_zarr`. While the result or an array made from it exists, even a
    persisted one, h5py and zarr refuse to save over its file.

    Parameters
    ----------
    path : str or path
        A file, a zarr store, a folder of Parquet files, or a 10x folder. It may be a URL
        that fsspec knows. The workers must be able to open it too.
    key : str, optional
        Which matrix to read from a file that has several. For AnnData the default is "X",
        and others are named like "raw/X", "layers/counts" or just "counts".
    shape : (int, int), optional
        The matrix's shape. If the file states one, they must agree. Otherwise the default
        is the smallest that holds the entries, and is square for an edge list.
    chunks : "auto", str or int
        Rows are cut by nonzeros, as in `from_scipy`; an integer is rows per block.
    source, target, weight, symmetric, duplicates, relabel, bipartite, self_loops
        For edge lists, as in `from_edges`.
    format : {"edges", "mtx", "konect", "dimacs"}, optional
        The format of a text file, if it can't be detected. Any count of edges that an
        edge list claims is then ignored.
    delimiter : str, optional
        What separates the fields of text; " " for any blanks.
    decimal : {".", ","}, optional
        The decimal mark of text.
    header : bool, optional
        Whether an edge list's first line, comments aside, names the columns.
    comments : bool, optional
        Whether an edge list's lines that begin with #, % or // are comments. This
        and the three options above are usually detected. If not, an error asks for them.
    absent_chunks : {"refuse", "zeros"}
        zarr doesn't write a chunk of zeros, so in an AnnData store such a chunk looks
        like a lost one. Pass "zeros" if you know that the store is complete.
    storage_options : dict, optional
        Options for a URL's file system, such as credentials. They are sent to the workers.

    Returns
    -------
    dask.array.Array
        Its chunks are ``csr_array``, or ``csc_array`` of whole columns if the file can
        only be sliced that way. With ``relabel=True`` the result is the pair
        ``(A, ids)``, as in `from_edges`.

    Raises
    ------
    ValueError
        If the file is broken or ambiguous. For a large one, this may come only when
        the result is computed.
    OSError
        If the file is missing, or its server still fails after several attempts.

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
    edges = EdgeOptions(
        source, target, weight, symmetric, duplicates, relabel, bipartite, self_loops
    )
    spelling = Spelling(delimiter, decimal, header, comments)
    check_choice("format", format, (None, *formats.NAMED))
    check_choice("decimal", decimal, (None, ".", ","))
    check_choice("absent_chunks", absent_chunks, ("refuse", "zeros"))
    for name, flag in (("header", header), ("comments", comments)):
        check_choice(name, flag, (None, True, False))
    for name, string in (("key", key), ("delimiter", delimiter)):
        if not isinstance(string, str | None):
            raise TypeError(f"{name} must be a string, not {type(string).__name__}")
    if delimiter is not None and not (delimiter and delimiter.isascii()):
        raise ValueError(f"delimiter must be some ASCII characters, not {delimiter!r}")

    kind, file, text = formats.identify(path, storage_options, format)
    texts, tables = (*EDGE_LISTS, MATRIX_MARKET), (*EDGE_LISTS, formats.PARQUET)
    weights = (formats.NETCDF_3, formats.NETCDF_4)
    for option, is_given, kinds in (
        ("key=", key is not None, (HDF5, ZARR, NPZ)),
        ("format=", format is not None, texts),
        ("decimal=", decimal is not None, texts),
        ("delimiter=", delimiter is not None, texts),
        ("header=", header is not None, EDGE_LISTS),
        ("comments=", comments is not None, EDGE_LISTS),
        ("absent_chunks=", absent_chunks != "refuse", (ZARR,)),
        ("weight=", weight != "auto", (*tables, *weights)),
        ("an option for edges", edges != EdgeOptions(weight=weight), tables),
    ):
        if is_given and kind not in kinds:
            raise ValueError(
                f"{option} doesn't apply to {file}, whose format is {kind}"
            )
    edges.check_shape(shape)
    if kind == NPZ:
        return read_npz(file, key, shape, chunks)
    if kind == formats.NETCDF_4:
        protect(file, file)
    if kind in weights:
        return read_weights(file, kind == formats.NETCDF_3, weight, shape, chunks)
    if kind in (HDF5, ZARR):
        are_zeros = absent_chunks == "zeros"
        return read_element(file, kind == ZARR, key, shape, chunks, are_zeros)

    # These import Arrow, which takes a while.
    from dask_distspmm.io.edge_list import EdgeList
    from dask_distspmm.io.matrix_market import read_matrix_market
    from dask_distspmm.io.parquet import read_parquet

    if text is None:
        return read_parquet(file, shape, chunks, edges)
    if kind == MATRIX_MARKET:
        return read_matrix_market(text, shape, chunks, spelling)
    name = next(name for name, known in formats.NAMED.items() if known == kind)
    return EdgeList(text, name, bool(format), shape, chunks, spelling, edges).read()
