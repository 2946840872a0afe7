"""Which graphs a model's calls reach, with which sizes and how often; and the ranges that are to serve them.

Each graph gets one range that holds all its calls. Up to two smaller *variants* may join it, since the best schedule
for a few rows is seldom the best for thousands. `variants.py` drops those that turn out to gain nothing.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from torch_autosched.graph.sizes import Sizes, Values, top_of_range
from torch_autosched.session.routing import Router
from torch_autosched.session.sources import GraphKey, Source

MOST_VARIANTS = 2
_USUAL_STEP, _WIDE_STEP, _WIDE = 4, 8, 256  # from one range's tops to the next's; past `_WIDE` they are further apart


def step_between_ranges(tops: Sequence[int]) -> int:
    return _WIDE_STEP if max(tops, default=0) > _WIDE else _USUAL_STEP


class Survey:
    """Each call counts for `weight`. One that is made only to see what it reaches has none."""

    def __init__(self) -> None:
        self.weight = 0
        self._calls: dict[Source, Counter[GraphKey]] = defaultdict(Counter)

    def note(self, call: GraphKey, source: Source, counts: bool) -> None:
        self._calls[source][call] += self.weight if counts else 0

    @property
    def has_calls(self) -> bool:
        return any(calls.total() for calls in self._calls.values())

    def add_ranges(self, router: Router, is_declared: bool, with_variants: bool) -> None:
        """Ranges that the user has declared end exactly there, and are all taken to be in use."""
        for source, calls in self._calls.items():
            first = next(iter(calls))
            has_variants = with_variants and not router.target_of(source).is_emulated  # whose times mean nothing
            for settings in dict.fromkeys(call.settings for call in calls):
                for sizes in router.exported_ranges(source, source.values(first)):
                    router.add_range(first._replace(settings=settings), source, sizes)
            for group in _alike([call for call in calls if not router.covering(call, source)], source):
                by_weight = sorted(group, key=lambda call: -calls[call])
                called = [source.values(call) for call in by_weight if calls[call] or is_declared]
                seen = [source.values(call) for call in by_weight]
                for sizes in _ranges(source, seen, called if has_variants else [], rounds_up=not is_declared):
                    router.add_range(group[0], source, sizes)
            for call, count in calls.items():
                router.covering(call, source)[0].calls += count
        for graph in router.pending:
            graph.is_searched = is_declared or graph.calls > 0


def _alike(calls: Sequence[GraphKey], source: Source) -> list[list[GraphKey]]:
    """In groups that one set of kernels can serve."""
    groups: dict[Hashable, list[GraphKey]] = defaultdict(list)
    for call in calls:
        values = source.values(call)
        groups[call.settings, frozenset((s, values[s]) for s in source.symbols_to_fix(values))].append(call)
    return list(groups.values())


def _ranges(source: Source, seen: Sequence[Values], called: Sequence[Values], rounds_up: bool) -> list[Sizes]:
    """The whole range of what was `seen`, and each variant of it that some of the `called` would use."""
    least, most = ({symbol: end(values[symbol] for values in seen) for symbol in seen[0]} for end in (min, max))
    fixed = {symbol for symbol in most if least[symbol] == most[symbol]}
    whole = Sizes(seen[0], fixed, Sizes(most).tops if rounds_up else most)
    step, ranges = step_between_ranges([top for s, top in whole.tops.items() if s not in fixed]), [whole]
    for level in range(MOST_VARIANTS, 0, -1):
        tops = {s: min(top, top_of_range(max(top // step**level, least[s]))) for s, top in whole.tops.items()}
        inside = [values for values in called if all(values[symbol] <= top for symbol, top in tops.items())]
        if inside and tops != whole.tops:
            ranges.append(Sizes(inside[0], fixed, tops))
            called = [values for values in called if values not in inside]
    return ranges
