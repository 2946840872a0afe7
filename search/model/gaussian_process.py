"""A Gaussian process over one task's candidates. It learns from a dozen trials, and knows what it has not seen."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torch_autosched.search.model.trees import Array

_STEPS, _STEP_SIZE, _LONGEST_STEP = 6, 0.25, 0.5
_SLOPE_VARIANCE = 0.03


class Beliefs(NamedTuple):
    """The settings before any data."""

    relevance: float  # of all features together: at 1, opposite corners of the space correlate by a half
    noise: float  # as a share of the labels' variance
    least_deviation: float  # of the labels, however alike those so far are
    spread: float  # of the logarithm of each of these settings
    pessimism: float = 0  # the unknown is expected so many deviations below the trials, which were chosen to be good


class GaussianProcess:
    """Labels are `slope * trend + f(features) + noise`, with f smooth. How much each feature matters is learnt.

    f has the Matérn 5/2 covariance, which allows for the steps that a kernel's speed takes better than a Gaussian one.
    Each fit goes on from the settings of the last, so a few steps up the likelihood are enough.
    """

    def __init__(self, width: int, beliefs: Beliefs) -> None:
        self._beliefs = beliefs
        self._low, self._high = np.full(width, np.inf), np.full(width, -np.inf)
        self._log_factors = np.zeros(width + 2)  # on each feature's relevance, on f's variance, and on the noise's

    def widen(self, rows: Array) -> None:
        """Features are scaled by the range that the task's candidates span."""
        self._low, self._high = np.minimum(self._low, rows.min(0)), np.maximum(self._high, rows.max(0))

    def fit(self, rows: Array, trend: Array, labels: Array) -> None:
        self.widen(rows)
        self._varies = self._high > self._low
        self._origin, self._range = self._low[self._varies], (self._high - self._low)[self._varies]
        self._scale = max(labels.std(), self._beliefs.least_deviation)
        self._mean, self._mean_trend = labels.mean() - self._beliefs.pessimism * self._scale, trend.mean()
        self._points, self._trend = self._scaled(rows, trend)
        residuals, free = (labels - self._mean) / self._scale - self._trend, np.append(self._varies, [True, True])
        for _ in range(_STEPS):
            ascent = self._gradient(residuals) - self._log_factors[free] / self._beliefs.spread**2
            self._log_factors[free] += np.clip(_STEP_SIZE * ascent, -_LONGEST_STEP, _LONGEST_STEP)
        self._gradient(residuals)

    def predict(self, rows: Array, trend: Array) -> tuple[Array, Array]:
        """Each label's mean and standard deviation."""
        points, trend = self._scaled(rows, trend)
        between = self._covariances(points)[0] + _SLOPE_VARIANCE * np.outer(trend, self._trend)
        variance = self._variance + _SLOPE_VARIANCE * trend**2 - ((between @ self._inverse) * between).sum(1)
        return self._mean + self._scale * (trend + between @ self._weights), self._scale * np.sqrt(variance.clip(0))

    def _scaled(self, rows: Array, trend: Array) -> tuple[Array, Array]:
        return (rows[:, self._varies] - self._origin) / self._range, (trend - self._mean_trend) / self._scale

    def _covariances(self, points: Array) -> tuple[Array, Array]:
        """Of f, between these points and the measured ones; and how fast each falls with half the squared distance."""
        a, b = points * np.sqrt(self._relevance), self._points * np.sqrt(self._relevance)
        distance = np.sqrt(5 * ((a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T).clip(0))
        decay = self._variance * np.exp(-distance)
        return (1 + distance + distance**2 / 3) * decay, 5 / 3 * (1 + distance) * decay

    def _gradient(self, residuals: Array) -> Array:
        """Solves for the present settings, and gives the log likelihood's gradient in their logarithms."""
        points, factors = self._points, np.exp(self._log_factors)
        self._relevance = factors[:-2][self._varies] * self._beliefs.relevance / max(1, points.shape[1])
        self._variance, noise = factors[-2], self._beliefs.noise * factors[-1] + 1e-3
        smooth, falls = self._covariances(points)
        linear = _SLOPE_VARIANCE * np.outer(self._trend, self._trend)
        self._inverse = np.linalg.inv(smooth + linear + noise * np.eye(len(points)))
        self._weights = self._inverse @ residuals
        surprise = np.outer(self._weights, self._weights) - self._inverse
        pulls = surprise * falls
        distances = pulls.sum(1) @ points**2 - ((pulls @ points) * points).sum(0)
        return 0.5 * np.array([*(-self._relevance * distances), (surprise * smooth).sum(), noise * surprise.trace()])
