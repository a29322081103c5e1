"""Softmax regression on scikit-learn's digits, with the weights in a parameter store.

    mpiexec -n 3 python examples/softmax.py --servers 1 --mode sync
    mpiexec -n 3 python examples/softmax.py --servers 0 --mode async

Each worker computes gradients on its share of the samples. In sync mode the workers step together,
and the weights equal those of a serial run. In async mode nobody waits for anybody.
"""

import argparse
import sys

import numpy as np
from sklearn.datasets import load_digits

import mpicoll
from mpicoll import params

FEATURES, CLASSES = 64, 10


def load():
    """The training samples, and every fifth sample held out."""
    x, y = load_digits(return_X_y=True)
    held_out = np.arange(len(y)) % 5 == 0
    return (x[~held_out] / 16, y[~held_out]), (x[held_out] / 16, y[held_out])


def gradients(w, b, x, y, scale):
    """Of the cross-entropy, summed over the samples and scaled."""
    scores = x @ w + b
    error = np.exp(scores - scores.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    error[np.arange(len(y)), y] -= 1
    return scale * (x.T @ error), scale * error.sum(axis=0)


def fetch(store):
    return mpicoll.wait_all([store.get("w"), store.get("b")])


def train(store, x, y, steps):
    rank, size = store.workers.rank, store.workers.size
    # The optimiser sees the mean over workers, so this makes it the mean over all samples.
    scale = size / len(y)
    w, b = fetch(store)
    for _ in range(steps):
        dw, db = gradients(w, b, x[rank::size], y[rank::size], scale)
        store.send("w", dw)
        store.send("b", db)
        if store.mode == "sync":
            store.batch_barrier()
        w, b = fetch(store)
        if store.mode == "sync":
            store.fetch_barrier()
    store.batch_barrier()  # In async mode, others may still be sending.
    return fetch(store)


def train_serially(x, y, steps, lr):
    w, b = np.zeros((FEATURES, CLASSES)), np.zeros(CLASSES)
    for _ in range(steps):
        dw, db = gradients(w, b, x, y, 1 / len(y))
        w, b = w - lr * dw, b - lr * db
    return w, b


def main():
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--mode", choices=["sync", "async"], default="sync")
    parser.add_argument("--servers", type=int, default=0, help="ranks that only hold the weights")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lr", type=float, default=0.5, help="learning rate")
    parser.add_argument("--output", help="a .npz file for the weights")
    options = parser.parse_args()

    (x, y), (test_x, test_y) = load()
    program = params.Program(
        w=params.Variable((FEATURES, CLASSES), "float64", update=params.SGD(options.lr)),
        b=params.Variable(CLASSES, "float64", update=params.SGD(options.lr)),
    )
    with mpicoll.init() as comm:
        with params.open(comm, program, options.servers, options.mode) as store:
            if store.is_server:
                store.serve()
                return
            w, b = train(store, x, y, options.steps)
        if comm.rank != 0:
            return

    print(f"held-out accuracy: {np.mean((test_x @ w + b).argmax(axis=1) == test_y):.3f}")
    if options.output:
        np.savez(options.output, w=w, b=b)
    if options.mode == "sync":
        serial_w, serial_b = train_serially(x, y, options.steps, options.lr)
        difference = max(abs(w - serial_w).max(), abs(b - serial_b).max())
        print(f"largest difference from a serial run: {difference:.1e}")
        if not difference <= 1e-10:
            sys.exit("the weights differ from those of a serial run")


if __name__ == "__main__":
    main()
