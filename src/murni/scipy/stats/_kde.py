"""Kernel density estimation."""

import math
from typing import Any

from murni import numpy as mnp
from murni import random
from murni.core.array import Array, is_array_like
from murni.core.source import at, user_source
from murni.numpy._promotion import as_inexact, promote_inexact
from murni.scipy._records import register_attributes
from murni.scipy.special import logsumexp, ndtr
from murni.scipy.stats._multivariate import multivariate_normal, whitened


def _invalid(message: str) -> ValueError:
    return ValueError(f"gaussian_kde: {message}{at(user_source())}")


class gaussian_kde:
    """A mixture of one Gaussian for each column of dataset[d, n], with the data's covariance times a factor squared.

    `bw_method` gives that factor: "scott", "silverman", a number, or a function of this object. It is a pytree.
    """

    def __init__(self, dataset: Any, bw_method: Any = None, weights: Any = None) -> None:
        self.dataset = mnp.atleast_2d(as_inexact(dataset))
        if self.dataset.ndim != 2 or self.dataset.size < 2 or mnp.iscomplexobj(self.dataset):
            raise _invalid(f"it needs a real dataset[d, n] of several values, not {self.dataset.type}.")
        weights = mnp.ones(self.n, self.dataset.dtype) if weights is None else weights
        self.dataset, weights = promote_inexact(self.dataset, weights)
        if weights.shape != (self.n,):
            raise _invalid(f"it needs one weight for each of {self.n} points, not {weights.type}.")
        self.weights = weights / weights.sum()
        self.neff = 1 / mnp.sum(self.weights**2)
        centred = self.dataset - (self.dataset @ self.weights)[:, None]
        self.covariance = (centred * self.weights) @ centred.T * (self._factor(bw_method) ** 2 / (1 - 1 / self.neff))
        self.inv_cov = mnp.linalg.inv(self.covariance)

    def _factor(self, method: Any) -> Any:
        if callable(method):
            return method(self)
        if is_array_like(method) and not mnp.ndim(method):
            return method
        if not (method is None or (isinstance(method, str) and method in ("scott", "silverman"))):
            raise _invalid(f"bw_method is 'scott', 'silverman', a number or a function, not {method!r:.80}.")
        return (self.neff * ((self.d + 2) / 4 if method == "silverman" else 1)) ** (-1 / (self.d + 4))

    @property
    def d(self) -> int:
        """The number of dimensions."""
        return self.dataset.shape[0]

    @property
    def n(self) -> int:
        """The number of points."""
        return self.dataset.shape[1]

    def logpdf(self, x: Any) -> Array:
        """The logarithm of the density at the columns of x[d, m]."""
        points = mnp.atleast_2d(as_inexact(x))
        points = points.T if points.shape == (1, self.d) else points
        if points.ndim != 2 or points.shape[0] != self.d:
            raise _invalid(f"the points must be [{self.d}, m], not {points.type}.")
        points, dataset, lower = promote_inexact(points, self.dataset, mnp.linalg.cholesky(self.covariance))
        offsets = whitened(lower, points.T)[:, None] - whitened(lower, dataset.T)
        log_volume = mnp.log(mnp.diagonal(lower)).sum() + self.d / 2 * math.log(2 * math.pi)
        return logsumexp(-0.5 * mnp.sum(offsets * offsets, -1), 1, self.weights) - log_volume

    def pdf(self, x: Any) -> Array:
        """The density at the columns of x[d, m]."""
        return mnp.exp(self.logpdf(x))

    def evaluate(self, points: Any) -> Array:
        """The same as `pdf`."""
        return self.pdf(points)

    __call__ = evaluate

    def integrate_gaussian(self, mean: Any, cov: Any) -> Array:
        """The integral of the density times that of a normal distribution."""
        mean, cov = mnp.atleast_1d(mnp.squeeze(mean) if mnp.ndim(mean) > 1 else mean), mnp.atleast_2d(cov)
        if (mean.shape, cov.shape) != ((self.d,), (self.d, self.d)):
            raise _invalid(f"it needs mean[{self.d}] and cov[{self.d}, {self.d}], not {mean.type} and {cov.type}.")
        return multivariate_normal.pdf(self.dataset.T, mean, cov + self.covariance) @ self.weights

    def integrate_kde(self, other: "gaussian_kde") -> Array:
        """The integral of the density times that of another estimate."""
        if other.d != self.d:
            raise _invalid(f"both estimates need the same number of dimensions, not {self.d} and {other.d}.")
        overlap = multivariate_normal.pdf(self.dataset.T[:, None], other.dataset.T, self.covariance + other.covariance)
        return self.weights @ overlap @ other.weights

    def integrate_box_1d(self, low: Any, high: Any) -> Array:
        """The mass between two bounds, in one dimension."""
        if self.d != 1 or mnp.ndim(low) or mnp.ndim(high):
            raise _invalid("integrate_box_1d needs data of one dimension, and two numbers as bounds.")
        width = mnp.sqrt(self.covariance[0, 0])
        return (ndtr((high - self.dataset[0]) / width) - ndtr((low - self.dataset[0]) / width)) @ self.weights

    def resample(self, key: Any, shape: Any = ()) -> Array:
        """Draws from the estimate, of shape [d, *shape]."""
        for_points, for_noise = random.split(key)
        centres = random.choice(for_points, self.dataset, shape, p=self.weights, axis=1)
        noise = random.multivariate_normal(for_noise, mnp.zeros(self.d, centres.dtype), self.covariance, shape)
        return centres + mnp.moveaxis(noise, -1, 0)


register_attributes(gaussian_kde, ["neff", "dataset", "weights", "covariance", "inv_cov"])
