"""Logistic regression on word counts: Newton's method, wholly on the workers."""

import argparse

import dask.array as da
import numpy as np
import pandas as pd
import scipy.optimize
import scipy.sparse as sp
from distributed import Client
from scipy.special import expit

import dask_distspmm as dsp


def newton(A, signs, penalty, rtol=1e-7):
    """Minimise ``sum(log(1 + exp(-signs * (A @ w)))) + penalty * |w|**2 / 2``.

    This runs under `spmd`. A and ``signs`` hold this worker's documents, and the weights
    ``w`` hold this worker's words.
    """

    def dot(u, v):
        return A.allreduce(u @ v)

    def loss(w, scores):
        own = np.logaddexp(0, -signs * scores).sum() + penalty * (w @ w) / 2
        return A.allreduce(own)

    def direction(gradient, curvatures):
        """Find the Newton step by conjugate gradients, to a relative residual of 0.1."""
        step, r, p = np.zeros_like(gradient), -gradient, -gradient
        rho = start = dot(r, r)
        while rho > start / 100:
            q = A.T @ (curvatures * (A @ p)) + penalty * p
            alpha = rho / dot(p, q)
            step, r = step + alpha * p, r - alpha * q
            before, rho = rho, dot(r, r)
            p = r + rho / before * p
        return step

    w, scores, first = np.zeros(A.T.shape[0]), np.zeros(len(signs)), None
    for _ in range(100):
        wrong = expit(-signs * scores)
        gradient = penalty * w - A.T @ (signs * wrong)
        norm = dot(gradient, gradient) ** 0.5
        if not np.isfinite(norm):
            raise ValueError("the counts hold NaN or infinity")
        A.progress(f"gradient {norm:.1e}", norm)
        if norm <= rtol * (first := first or norm):
            return w, A.allreduce((signs * scores > 0).sum()) / A.T.shape[1]
        step = direction(gradient, wrong * (1 - wrong))
        change, slope = A @ step, dot(gradient, step)
        size, most = 1.0, loss(w, scores) * (1 + 1e-14)  # allows for rounding
        while loss(w + size * step, scores + size * change) > most + size * slope / 100:
            size /= 2
        w, scores = w + size * step, scores + size * change
    raise RuntimeError("the fit has not converged: raise the penalty")


def fit(counts, labels, penalty):
    """Return each word's weight towards the larger label, and the training accuracy."""
    classes = np.unique(labels)
    if labels.shape != counts.shape[:1] or len(classes) != 2 or not penalty > 0:
        raise ValueError("give each row one of two labels, and a penalty above 0")
    signs = da.from_array(np.where(labels == classes[1], 1.0, -1.0))
    return dsp.spmd(newton, counts, signs, penalty)


def demonstrate(penalty):
    rng = np.random.default_rng(0)
    documents, words = np.arange(4000).repeat(30), 1000 ** rng.random(120_000) - 1
    M = sp.csr_array((np.ones(120_000), (documents, words.astype(int))), (4000, 1000))
    truth = rng.standard_normal(1000)
    signs = np.where(rng.random(4000) < expit(M @ truth - (M @ truth).mean()), 1, -1)
    weights, accuracy = fit(dsp.prepare(M), signs, penalty)

    def loss(w):
        margins = signs * (M @ w)
        value = np.logaddexp(0, -margins).sum() + penalty * (w @ w) / 2
        return value, penalty * w - M.T @ (signs * expit(-margins))

    how = {"jac": True, "method": "L-BFGS-B", "tol": 1e-14}
    expected = scipy.optimize.minimize(loss, np.zeros(1000), **how).x
    np.testing.assert_allclose(weights.compute(), expected, atol=1e-3)
    print(
        f"The weights of 1,000 words match SciPy, and fit {accuracy:.0%} of the labels."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="?", help="documents by words, for dsp.read")
    parser.add_argument(
        "labels", nargs="?", help="a .npy file, or text with one a line"
    )
    parser.add_argument("--penalty", type=float, default=1.0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--output", help="a .npy file for the weights")
    options = parser.parse_args()
    if options.counts and not options.labels:
        parser.error("give the labels too")
    with Client(n_workers=options.workers, dashboard_address="127.0.0.1:0"):
        if options.counts is None:
            demonstrate(options.penalty)
        else:
            is_text = not options.labels.endswith(".npy")
            labels = (
                pd.read_csv(options.labels, header=None)[0].to_numpy()
                if is_text
                else np.load(options.labels)
            )
            counts = dsp.prepare(dsp.read(options.counts))
            weights, accuracy = fit(counts, labels, options.penalty)
            print(f"The model fits {accuracy:.1%} of the labels.")
            print(f"A positive weight speaks for the label {labels.max()}.")
            if options.output:
                np.save(options.output, weights.compute())
