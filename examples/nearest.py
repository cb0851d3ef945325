"""TF-IDF of word counts, and each document's nearest others by cosine."""

import argparse
import tempfile
from pathlib import Path

import dask
import numpy as np
import scipy.io
import scipy.sparse as sp
from distributed import Client

import dask_distspmm as dsp


def tf_idf(counts):
    """As scikit-learn's TfidfTransformer: each row has length one, or is empty."""
    documents_with_word = np.count_nonzero(counts, axis=0).compute()
    idf = 1 + np.log((1 + counts.shape[0]) / (1 + documents_with_word))
    T = counts.astype("f4") * idf.astype("f4")
    return T / np.sqrt(T.power(2).sum(axis=1, keepdims=True))


def nearest(T, k=10):
    """For each row, the k nearest others and their cosines."""
    cosines = T @ T.T  # never held whole: each row is dropped once its top k are known
    others, best = dask.compute(cosines.argtopk(k + 1), cosines.topk(k + 1))
    # Drop each document from its own neighbours. If it has copies, it may not be first.
    is_itself = others == np.arange(len(others))[:, None]
    kept = np.argsort(is_itself, axis=1, kind="stable")[:, : min(k, len(others) - 1)]
    return np.take_along_axis(others, kept, 1), np.take_along_axis(best, kept, 1)


def demonstrate():
    words = (5000 ** np.random.default_rng(0).random((2000, 40))).astype(int)
    places = np.arange(2000).repeat(40), words.ravel()
    counts = sp.csr_array((np.ones(words.size, int), places), (2000, 5000))
    with tempfile.TemporaryDirectory() as folder:
        scipy.io.mmwrite(path := Path(folder, "counts.mtx"), counts)
        others, best = nearest(dsp.prepare(tf_idf(dsp.read(path)), chunks=500))
    T = counts * (1 + np.log(2001 / (1 + counts.count_nonzero(axis=0))))
    T = T / sp.linalg.norm(T, axis=1)[:, None]
    cosines = (T @ T.T).toarray()
    np.fill_diagonal(cosines, -1)
    np.testing.assert_allclose(best, -np.sort(-cosines)[:, :10], atol=1e-5)
    np.testing.assert_allclose(best, np.take_along_axis(cosines, others, 1), atol=1e-5)
    print("The ten nearest of 2,000 documents match SciPy.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="?", help="a file of documents by words")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--memory", default="1GiB", help="the limit of each worker")
    parser.add_argument("--output", help="an .npz file for the result")
    options = parser.parse_args()
    cluster = {"n_workers": options.workers, "memory_limit": options.memory}
    with Client(**cluster, dashboard_address="127.0.0.1:0"):
        if options.counts is None:
            demonstrate()
        else:
            others, best = nearest(dsp.prepare(tf_idf(dsp.read(options.counts))))
            print("Nearest to the first document:", others[0], best[0], sep="\n")
            if options.output:
                np.savez(options.output, nearest=others, cosines=best)
