"""Whether a candidate works, learnt apart from how fast it is.

Large tiles are both the fastest and those that fail. Counted as slow, failures would drive a search from the very edge
on which the best candidates lie.
"""

from __future__ import annotations

import numpy as np

from torch_autosched.search.model.trees import Array

# Variances of the log odds. A limit on a product of sizes is a sharp plane in their logarithms, so that part is large.
_PLANE, _SMOOTH, _CONSTANT = 6000.0, 3.0, 4.0
_RELEVANCE = 20.0  # of all features together, for the smooth part
_NEWTON_STEPS = 10


class Feasibility:
    """A Gaussian process classifier for one task, by Laplace's approximation. Its `odds` are logarithms."""

    def __init__(self, rows: Array, has_worked: Array, expected_odds: Array) -> None:
        low, high = rows.min(0), rows.max(0)
        self._varies = high > low
        self._centre, self._range = rows.mean(0)[self._varies], (high - low)[self._varies]
        self._points = self._scaled(rows)
        covariance, odds = self._covariance(self._points), np.zeros(len(rows))
        for _ in range(_NEWTON_STEPS):
            chances = logistic(odds + expected_odds)
            curvature = chances * (1 - chances) + 1e-6
            self._inverse = np.linalg.inv(covariance + np.diag(1 / curvature))
            self._weights = self._inverse @ (odds + (has_worked - chances) / curvature)
            odds = covariance @ self._weights

    def chances(self, rows: Array, expected_odds: Array) -> Array:
        """That each works. Doubt draws them towards a half."""
        points = self._scaled(rows)
        between = self._covariance(points)
        prior = _PLANE * (points**2).sum(1) + _SMOOTH + _CONSTANT
        variance = (prior - ((between @ self._inverse) * between).sum(1)).clip(0)
        return logistic((expected_odds + between @ self._weights) / np.sqrt(1 + np.pi * variance / 8))

    def _scaled(self, rows: Array) -> Array:
        return (rows[:, self._varies] - self._centre) / (self._range * np.sqrt(max(1, len(self._range))))

    def _covariance(self, points: Array) -> Array:
        products = points @ self._points.T
        distances = (points**2).sum(1)[:, None] + (self._points**2).sum(1) - 2 * products
        return _PLANE * products + _SMOOTH * np.exp(-0.5 * _RELEVANCE * distances) + _CONSTANT


def logistic(odds: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(odds / 2)
