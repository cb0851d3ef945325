"""`read`: tell a file's format, and hand it to that format's module."""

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

    The format is told from the contents: Matrix Market or an edge list as text, plain
    or compressed; Parquet; SciPy ``.npz``; ``.h5ad``; a zarr store of AnnData's or of
    `to_zarr`; regridding weights. Large files are read by the workers, each time the
    result is computed: for repeated use, see `prepare` and `to_zarr`. While the result
    or an array made from it lives, even a persisted one, h5py and zarr refuse to save
    over its file.

    Parameters
    ----------
    path : str or path
        Of a file, a store, or a folder of Parquet files or of 10x's; or a URL that
        fsspec knows. The workers must see it too.
    key : str, optional
        Which of several matrices in a file. For AnnData: "X", the default, "raw/X",
        "layers/counts", "obsp/distances". The last part alone will do.
    shape : (int, int), optional
        For a file that doesn't give it, where the default is the least that holds the
        entries: square, for edges. A file that does give it must agree.
    chunks : "auto", str or int
        Rows are cut by nonzeros, as in `from_scipy`; an integer is rows per block.
    source, target, weight, symmetric, duplicates, relabel, bipartite, self_loops
        For edge lists, as in `from_edges`.
    format : {"edges", "mtx", "konect", "dimacs"}, optional
        Of text that doesn't show it. An edge list is then read as it stands, whatever
        count of edges it claims.
    delimiter : str, optional
        What separates the fields of text; " " for any blanks.
    decimal : {".", ","}, optional
        The decimal mark of text.
    header : bool, optional
        Whether an edge list's first line, comments aside, names the columns.
    comments : bool, optional
        Whether an edge list's lines that begin with #, % or // are comments. The
        lines usually show this and the three above; if they don't, an error asks.
    absent_chunks : {"refuse", "zeros"}
        zarr doesn't write a chunk of zeros, so in AnnData's stores that looks like a
        chunk that was lost. Pass "zeros" for a store that is known to be whole.
    storage_options : dict, optional
        For the file system of a URL, such as credentials. They travel to the workers.

    Returns
    -------
    dask.array.Array
        Of ``csr_array`` chunks; or ``csc_array``, cut by columns, where a file can only
        be sliced that way. With ``relabel=True``, that and the ids, as in `from_edges`.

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
