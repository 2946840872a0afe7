"""Where a chart's marks go. The page's template draws them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import ceil, floor, inf, log, log10

from torch_autosched.search.tuning.choice import Trial

WIDTH, HEIGHT = 260, 130  # of the plot, without its labels
_MOST_POINTS = 400
_SLOWEST = 8  # times the best: slower trials sit on the top edge, so that they do not squeeze the others
_ROUND_DIGITS = ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 5, 7), (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9))

Point = tuple[float, float]
Tick = tuple[float, str]


@dataclass
class Chart:
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    points: list[Point]
    line: list[Point]
    levels: dict[str, float] = field(default_factory=dict)
    failures: list[float] = field(default_factory=list)


def duration(us: float | None) -> str:
    if us is None:
        return "–"
    value, unit = (us, "µs") if us < 1e3 else (us / 1e3, "ms") if us < 1e6 else (us / 1e6, "s")
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def tuning_curve(history: Sequence[Trial], levels: dict[str, float | None]) -> Chart | None:
    """Each trial's time, and the best so far. `levels` are times to draw across it."""
    times = [trial.time_us for trial in history if trial.time_us]
    if len(history) < 2 or not times:
        return None
    known = {name: us for name, us in levels.items() if us and us > min(times) / _SLOWEST}
    shown = [*(min(us, _SLOWEST * min(times)) for us in times), *known.values()]
    y, y_ticks = _time_axis(shown, HEIGHT, is_upright=True)
    xs = [round((n + 0.5) / len(history) * WIDTH, 1) for n in range(len(history))]
    line: list[Point] = []
    for x, best in zip(xs, accumulate((trial.time_us or inf for trial in history), min)):
        if best < inf and (not line or y(best) != line[-1][1]):
            line += [(x, level) for _, level in line[-1:]] + [(x, y(best))]
    trials = list(zip(xs, history))[:: ceil(len(history) / _MOST_POINTS)]
    return Chart(
        [(xs[n], str(n + 1)) for n in sorted({0, len(xs) // 2, len(xs) - 1})],
        y_ticks,
        [(x, y(trial.time_us)) for x, trial in trials if trial.time_us],
        [*line, (xs[-1], line[-1][1])],
        {name: y(us) for name, us in known.items()},
        [x for x, trial in trials if not trial.time_us],
    )


def predictions(history: Iterable[Trial]) -> Chart | None:
    """Predicted times across and measured ones up, so that a perfect model stays on the diagonal."""
    pairs = [(trial.predicted_us, trial.time_us) for trial in history if trial.predicted_us and trial.time_us]
    if len(pairs) < 2:
        return None
    times = [us for pair in pairs for us in pair]
    shown = [min(us, _SLOWEST * min(measured for _, measured in pairs)) for us in times]
    (x, x_ticks), (y, y_ticks) = _time_axis(shown, WIDTH, False), _time_axis(shown, HEIGHT, True)
    points = [(x(predicted), y(measured)) for predicted, measured in pairs[:: ceil(len(pairs) / _MOST_POINTS)]]
    return Chart(x_ticks, y_ticks, points, [(0, HEIGHT), (WIDTH, 0)])


def _time_axis(times: Sequence[float], length: int, is_upright: bool) -> tuple[Callable[[float], float], list[Tick]]:
    """Logarithmic, with a few round ticks."""
    low, high = min(times) / 1.12, max(times) * 1.12

    def place(us: float) -> float:
        share = min(log(us / low) / log(high / low), 1)
        return round(length * (1 - share if is_upright else share), 1)

    for digits in _ROUND_DIGITS:
        rounds = (digit * 10.0**power for power in range(floor(log10(low)), ceil(log10(high))) for digit in digits)
        if len(ticks := [us for us in rounds if low <= us <= high]) > 2:
            break
    return place, [(place(us), duration(us)) for us in ticks[:: ceil(len(ticks) / 4) or 1] or [min(times)]]
