"""Train a two-layer graph convolutional network, each worker on its own vertices."""

import argparse

import dask.array as da
import numpy as np
import scipy.sparse as sp
import torch
from distributed import Client
from torch.nn.functional import cross_entropy

import dask_distspmm as dsp


def train(A, features, labels, layers, epochs):
    x, y = torch.from_numpy(features).float(), torch.from_numpy(labels).long()
    one, two = layers  # each worker has a copy, so all start from the same weights
    weights, losses = [*one.parameters(), *two.parameters()], []
    adam, labelled = torch.optim.Adam(weights, lr=0.01), A.allreduce((y >= 0).sum())
    for _ in range(epochs):
        adam.zero_grad()
        scores = A @ two((A @ one(x)).relu())
        loss = cross_entropy(scores, y, ignore_index=-1, reduction="sum") / labelled
        loss.backward()
        for weight in weights:
            weight.grad = A.allreduce(weight.grad)
        adam.step()
        losses.append(A.allreduce(loss.item()))
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", help="an edge list, or another file for dsp.read")
    parser.add_argument("--features", help=".npy, a row for each vertex; else random")
    parser.add_argument("--labels", help=".npy of classes, -1 if unknown; else made up")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=50)
    args = parser.parse_args()
    with Client(n_workers=args.workers, dashboard_address="127.0.0.1:0"):
        n, rng = len(links := abs(dsp.read(args.graph))), np.random.default_rng(0)
        links = (links + links.T + sp.eye_array(n) > 0).astype("f4")
        A = dsp.prepare(dsp.scale(links, *[links.sum(axis=1) ** -0.5] * 2))
        x = np.load(args.features) if args.features else rng.normal(size=(n, 16))
        y = np.load(args.labels) if args.labels else (A @ x).argmax(1).compute()
        torch.manual_seed(0)
        layers = torch.nn.Linear(x.shape[1], 64), torch.nn.Linear(64, y.max() + 1)
        data = da.from_array(x), da.from_array(y), layers, args.epochs
        for epoch, loss in enumerate(dsp.spmd(train, A, *data, row_cost=50), 1):
            print(f"epoch {epoch}: loss {loss:.6f}")
