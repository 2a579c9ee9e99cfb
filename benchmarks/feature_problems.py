"""Tables with planted features. Each generator returns the rows, the binary matrix and loadings."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import expit

SHAPES = (
    "110000 110000 111100 001100 000000 000000",
    "000000 011110 010010 011110 000000 000000",
    "000001 000010 000100 001000 010000 100000",
    "000000 000000 000100 001110 000100 000111",
)


def five_features(seed=0):
    rng = np.random.default_rng(seed)
    while True:
        z = rng.random((100, 5)) < np.cumprod(rng.beta(5.0, 1.0, 5))
        if np.all((z.sum(axis=0) >= 10) & (z.sum(axis=0) <= 90)):
            loadings = rng.normal(0, 3, (5, 10))
            return rng.normal(z @ loadings, 0.1), z, loadings


def four_shapes(seed=0):
    rng = np.random.default_rng(seed)
    loadings = np.array([[float(pixel) for pixel in shape.replace(" ", "")] for shape in SHAPES])
    z = rng.random((1000, 4)) < 0.5
    return rng.normal(z @ loadings, 0.5), z, loadings


def planted(seed=0, rows=100_000, columns=50, features=20, noise=0.5, chances=(0.05, 0.5)):
    rng = np.random.default_rng(seed)
    z = rng.random((rows, features)) < rng.uniform(*chances, features)
    loadings = rng.normal(size=(features, columns))
    return rng.normal(z @ loadings, noise), z, loadings


def planted_bernoulli(seed=0, rows=300, columns=40):
    _, z, loadings = planted(seed, rows, columns, 4, chances=(0.2, 0.6))
    y = np.random.default_rng([seed, 1]).random((rows, columns)) < expit(z @ (2.5 * loadings))
    return 1.0 * y, z, 2.5 * loadings


def hidden_digits(seed=0):
    """The digits with a fifth of their cells hidden, and whole."""
    from sklearn.datasets import load_digits

    whole = load_digits().data
    return np.where(np.random.default_rng(seed).random(whole.shape) < 0.2, np.nan, whole), whole


def matched(probs, z):
    """The found feature that best matches each true one, and the share of entries that differ."""
    found = np.pad(probs > 0.5, ((0, 0), (0, max(z.shape[1] - probs.shape[1], 0))))
    errors = (1.0 * z.T @ ~found + 1.0 * ~z.T @ found) / len(z)
    truths, order = linear_sum_assignment(errors)
    return order, errors[truths, order].mean()
