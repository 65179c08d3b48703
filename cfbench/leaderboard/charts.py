"""Coordinates for a ranking's two charts. A template draws them as SVG, so that they follow the page's colours."""

import math
from itertools import product
from typing import Any

from cfbench.core.selection import DEFAULT_LEVELS
from cfbench.results.boards import RankedMethod, Ranking
from cfbench.results.schema import BASELINE, ORACLE
from cfbench.results.scores import cost_unit

WIDTH, HEIGHT = 440, 380
LEFT, RIGHT, TOP, BOTTOM = 44, 420, 12, 340
CURVES, POINTS = 6, 24  # the most methods that each chart shows
LETTER, LINE = 6.8, 12  # the width of a label's letter, and the height of its line
LONGEST_LABEL = 24  # enough for a name with its budget, such as contextcite:samples=256
Chart = dict[str, Any]
Box = tuple[float, float, float, float]  # left, top, right, bottom
# Where a label may begin or end, relative to its point, nearest first.
_OFFSETS = sorted(
    product((7, -7, 40, -40, 90, -90), range(-15 * LINE, 16 * LINE, LINE)), key=lambda one: math.hypot(*one)
)


def flip_curves(ranking: Ranking) -> Chart:
    """Return the flip curves of the references, of the best methods and of the worst."""
    others = [entry for entry in ranking.entries if not ranking.is_reference(entry.method)]
    count = CURVES - bool(ranking.best_blind)
    picked = [*others[: count - 1], *others[count - 1 :][-1:]]
    levels = ranking.selection.values
    xs = {level: _between(LEFT, RIGHT, (level - levels[0]) / (levels[-1] - levels[0] or 1)) for level in levels}
    lines = [
        {
            "method": entry.method,
            "style": "baseline" if entry.method == BASELINE else f"line{number}",
            "points": [
                (xs[level], _between(BOTTOM, TOP, share / 100)) for level, share in entry.figures.flip_curve.items()
            ],
        }
        for number, entry in enumerate([*picked, *_references(ranking)])
    ]
    ys = [(str(share), _between(BOTTOM, TOP, share / 100)) for share in range(0, 101, 25)]
    unit = "" if ranking.score.top_k else "%"
    return _frame([(f"{level}{unit}", x) for level, x in xs.items()], ys) | {"lines": lines}


def _references(ranking: Ranking) -> list[RankedMethod]:
    return [entry for name in (ranking.best_blind, BASELINE) if name and (entry := ranking.entry(name))]


def score_against_cost(ranking: Ranking) -> Chart | None:
    """Return scores against costs for the best methods, or None if none has a cost. The references are lines."""
    others = [entry for entry in ranking.entries if not entry.summary.is_blind]
    unit = cost_unit(entry.summary for entry in ranking.entries)
    costs = [(entry, cost) for entry in others if (cost := unit.of(entry.summary))]
    if not (costs := costs[:POINTS]):
        return None
    lines = {entry.method: entry.adjusted_mean for entry in _references(ranking)}
    if ranking.oracle_drop is not None:
        lines[ORACLE] = ranking.oracle_drop
    scores = [*lines.values(), *(entry.adjusted_mean for entry, _ in costs)]
    is_default = ranking.score.is_percent and ranking.selection == DEFAULT_LEVELS
    step = 5 if is_default else _round_step(max(scores) - min(scores))
    ticks = range(math.floor(min(scores) / step - 0.1), math.ceil(max(scores) / step + 0.1) + 1)
    low, high = step * ticks[0], step * ticks[-1]
    powers = [math.log10(cost) for _, cost in costs]
    first, last = math.floor(min(powers)), math.floor(max(powers)) + 1

    def y_of(score: float) -> float:
        return _between(BOTTOM, TOP, (score - low) / (high - low))

    def x_of(power: float) -> float:
        return _between(LEFT, RIGHT, (power - first) / (last - first))

    points = [
        {"method": entry.method, "x": x_of(power), "y": y_of(entry.adjusted_mean), "leads": entry.rank == 1}
        for (entry, _), power in zip(costs, powers, strict=True)
    ]
    xs = [(_power_of_ten(power), x_of(power)) for power in range(first, last + 1)]
    ys = [(f"{step * tick:g}", y_of(step * tick)) for tick in ticks]
    references = [(_shortened(name), y_of(score)) for name, score in lines.items()]
    names = [(RIGHT - LETTER * len(name), y - 3 - LINE, RIGHT, y) for name, y in references]
    _place_labels(points, [*names, *((LEFT, y - 1, RIGHT, y + 1) for _, y in references)])
    contents = {"points": points, "references": references, "is_adjusted": ranking.has_unequal_samples}
    return _frame(xs, ys) | contents | {"unit": unit.name}


def _shortened(name: str) -> str:
    return name if len(name) <= LONGEST_LABEL else name[: LONGEST_LABEL - 1] + "…"


def _power_of_ten(power: int) -> str:
    return f"{10 ** (power - 6)}M" if power > 5 else f"{10 ** (power - 3)}k" if power > 2 else f"{10**power:g}"


def _round_step(span: float) -> float:
    """Return 1, 2 or 5 times a power of ten, which divides the span into at most six parts."""
    power = 10.0 ** math.floor(math.log10(max(span, 0.06) / 6))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if 6 * factor * power >= span)


def _place_labels(points: list[dict[str, Any]], taken: list[Box]) -> None:
    """Put each label in the nearest spot that covers no point, line or other label, or else the fewest of them."""
    taken = [*taken, *((point["x"] - 4, point["y"] - 4, point["x"] + 4, point["y"] + 4) for point in points)]
    for point in points:
        point["name"] = _shortened(point["method"])
        width, best = LETTER * len(point["name"]), None
        for across, rise in _OFFSETS:
            x, y = point["x"] + across, point["y"] + rise
            box = (x if across > 0 else x - width, y - LINE / 2, x + width if across > 0 else x, y + LINE / 2)
            if box[0] >= LEFT and box[2] <= WIDTH and box[1] >= TOP - LINE / 2 and box[3] <= BOTTOM:
                gap = 0 if (abs(across), rise) == (7, 0) else 7  # so that it does not seem to name another point
                covered = sum(_overlap((box[0] - gap, box[1], box[2] + gap, box[3]), other) for other in taken)
                if best is None or covered < best[0]:
                    best, point["label"] = (covered, box), (round(x, 1), round(y, 1), "start" if across > 0 else "end")
                if not covered:
                    break
        assert best
        taken.append(best[1])


def _overlap(box: Box, other: Box) -> bool:
    return box[0] < other[2] and other[0] < box[2] and box[1] < other[3] and other[1] < box[3]


def _between(start: float, end: float, share: float) -> float:
    return round(start + share * (end - start), 1)


def _frame(xs: list[tuple[str, float]], ys: list[tuple[str, float]]) -> Chart:
    return {"size": (WIDTH, HEIGHT), "left": LEFT, "right": RIGHT, "bottom": BOTTOM, "xs": xs, "ys": ys}
