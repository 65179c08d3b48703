"""Coordinates for a ranking's two charts. A template draws them as SVG, so that they follow the page's colours."""

import math
from typing import Any

from cfbench.core.selection import LEVELS
from cfbench.results.boards import Ranking
from cfbench.results.schema import BASELINE

WIDTH, HEIGHT = 440, 290
LEFT, RIGHT, TOP, BOTTOM = 38, 425, 12, 250
CURVES, POINTS = 6, 24  # the most methods that each chart shows
LETTER, LINE = 6.2, 12  # the width of a label's letter, and the height of its line
Chart = dict[str, Any]


def flip_curves(ranking: Ranking) -> Chart:
    """Return the flip curves of the baseline, and of methods spread evenly from the best to the worst."""
    others = [entry for entry in ranking.entries if entry.method != BASELINE]
    picked = sorted({round(i * (len(others) - 1) / (CURVES - 1)) for i in range(CURVES)}) if others else []
    xs = {level: _between(LEFT, RIGHT, (level - LEVELS[0]) / (LEVELS[-1] - LEVELS[0])) for level in LEVELS}
    lines = [
        {
            "method": entry.method,
            "style": "baseline" if entry.method == BASELINE else f"line{number}",
            "points": [
                (xs[level], _between(BOTTOM, TOP, share / 100)) for level, share in entry.figures.flip_curve.items()
            ],
        }
        for number, entry in enumerate([*(others[i] for i in picked), *filter(None, [ranking.entry(BASELINE)])])
    ]
    ys = [(str(share), _between(BOTTOM, TOP, share / 100)) for share in range(0, 101, 25)]
    return _frame([(f"{level}%", x) for level, x in xs.items()], ys) | {"lines": lines}


def score_against_cost(ranking: Ranking) -> Chart | None:
    """Return mask % against tokens for the best methods, or None if none has a cost. The baseline is a line."""
    means = [(entry, ranking.results[entry.method].summary.mean_tokens) for entry in ranking.entries]
    costs = [(entry, tokens) for entry, tokens in means if tokens]
    if not (costs := costs[:POINTS]):
        return None
    baseline = ranking.entry(BASELINE)
    scores = [entry.figures.mask_percent for entry in filter(None, [baseline, *(entry for entry, _ in costs)])]
    low, high = 5 * math.floor(min(scores) / 5 - 0.1), 5 * math.ceil(max(scores) / 5 + 0.1)
    powers = [math.log10(tokens) for _, tokens in costs]
    first, last = math.floor(min(powers)), math.floor(max(powers)) + 1

    def y_of(score: float) -> float:
        return _between(BOTTOM, TOP, (score - low) / (high - low))

    def x_of(power: float) -> float:
        return _between(LEFT, RIGHT, (power - first) / (last - first))

    points = [
        {"method": entry.method, "x": x_of(power), "y": y_of(entry.figures.mask_percent), "leads": entry.rank == 1}
        for (entry, _), power in zip(costs, powers, strict=True)
    ]
    _place_labels(points)
    xs = [
        (f"{10**power / 1000:g}k" if power > 2 else f"{10**power:g}", x_of(power)) for power in range(first, last + 1)
    ]
    ys = [(str(score), y_of(score)) for score in range(low, high + 1, 5)]
    return _frame(xs, ys) | {"points": points, "baseline": baseline and y_of(baseline.figures.mask_percent)}


def _place_labels(points: list[dict[str, Any]]) -> None:
    """Put each label in the nearest spot that covers no point or other label. A name with no spot shows on hover."""
    taken = [(point["x"] - 4, point["y"] - 4, point["x"] + 4, point["y"] + 4) for point in points]
    for point in points:
        width, point["label"] = LETTER * len(point["method"][:20]), None
        for rise in (0, -1, 1, -2, 2):
            for left in (point["x"] + 7, point["x"] - 7 - width):
                box = (left, (y := point["y"] + rise * LINE) - LINE / 2, left + width, y + LINE / 2)
                is_inside = box[0] >= LEFT and box[2] <= WIDTH and box[1] >= TOP - LINE / 2 and box[3] <= BOTTOM
                if not point["label"] and is_inside and not any(_overlap(box, other) for other in taken):
                    taken.append(box)
                    is_right = left > point["x"]
                    point["label"] = (left if is_right else left + width, y, "start" if is_right else "end")


def _overlap(box: tuple[float, ...], other: tuple[float, ...]) -> bool:
    return box[0] < other[2] and other[0] < box[2] and box[1] < other[3] and other[1] < box[3]


def _between(start: float, end: float, share: float) -> float:
    return round(start + share * (end - start), 1)


def _frame(xs: list[tuple[str, float]], ys: list[tuple[str, float]]) -> Chart:
    return {"size": (WIDTH, HEIGHT), "left": LEFT, "right": RIGHT, "bottom": BOTTOM, "xs": xs, "ys": ys}
