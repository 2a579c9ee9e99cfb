"""Fashion-MNIST, reduced to its leading principal components."""

import gzip
from pathlib import Path

import numpy as np

DEBIAN = Path("/usr/share/datasets")


def _read(folder, name, header):
    with gzip.open(folder / f"{name}-ubyte.gz") as file:
        return np.frombuffer(file.read(), np.uint8, offset=header)


def fashion_mnist(data, columns):
    """The 60,000 training rows, their labels, and the 10,000 test rows."""
    folders = [Path(data) / "fashion-mnist", DEBIAN / "fashion-mnist"]
    folder = next((folder for folder in folders if folder.exists()), folders[0])
    train, test = (
        _read(folder, f"{part}-images-idx3", 16).reshape(-1, 784).astype(np.float32) / 255
        for part in ("train", "t10k")
    )
    mean = train.mean(axis=0)
    train -= mean
    axes = np.linalg.eigh((train.T @ train).astype(float))[1][:, : -columns - 1 : -1]
    axes = axes.astype(np.float32)
    labels = _read(folder, "train-labels-idx1", 8)
    return (train @ axes).astype(float), labels, ((test - mean) @ axes).astype(float)
