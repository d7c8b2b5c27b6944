"""The first network of Michael Nielsen's "Neural Networks and Deep Learning".

It reads MNIST's four gzipped files from $CGD_DATA/mnist, or else uses scikit-learn's digits.
"""

import gzip
import os
import time
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import cgd


def load_mnist(data_directory, split):
    def read_idx(name, header_bytes):
        return np.frombuffer(
            gzip.decompress((data_directory / name).read_bytes()), np.uint8, offset=header_bytes
        )

    pixels = read_idx(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 784)
    return pixels[:50_000] / np.float32(255), read_idx(f"{split}-labels-idx1-ubyte.gz", 8)[:50_000]


if "CGD_DATA" in os.environ:
    data_directory = Path(os.environ["CGD_DATA"], "mnist")
    dataset_name, (X, y), (X_test, y_test) = (
        "MNIST",
        load_mnist(data_directory, "train"),
        load_mnist(data_directory, "t10k"),
    )
else:
    dataset_name, (X, y) = "digits", load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X / 16, y, random_state=0)

network = cgd.MLPClassifier(
    hidden_layer_sizes=(30,),
    activation="sigmoid",
    loss="quadratic",
    solver="sgd",
    learning_rate=3.0,
    batch_size=10,
    max_iter=30,
    tol=None,
    standardize=False,
    l2=0,
    random_state=0,
)
start = time.perf_counter()
network.fit(X, y)
print(f"30 epochs on {len(y):,} images of {dataset_name} took {time.perf_counter() - start:.1f} s")
print(f"test accuracy: {network.score(X_test, y_test):.4f}")
