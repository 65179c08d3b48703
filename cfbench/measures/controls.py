"""Controls: a placebo edit toward the target, a method's order reversed, and an oracle that asks the predictor."""

from collections.abc import Iterator
from statistics import fmean

import numpy as np

from cfbench.results.boards import Board, Ranking
from cfbench.results.cells import EXAMPLES, METHOD, STRATEGY, Cell, Column, Table, figure, of_columns, ranged
from cfbench.results.comparisons import Comparison, compare, comparison_columns
from cfbench.results.measure import Failure, Measure
from cfbench.results.schema import BASELINE, ORACLE, PLACEBO, REVERSED, Finding, Result, with_interval
from cfbench.results.scores import Score
from cfbench.results.statistics import estimate


class Controls(Measure):
    name, order = "controls", 31

    def rows_under(self, ranking: Ranking) -> Iterator[Finding]:
        """Yield a row for each control. Its gain is the method's over the control, or the oracle's over the baseline.

        A control stops at its first flip, so these gains are in mask % whatever the ranking's metric is. With one
        level there are none, and only the flip rate tells.
        """
        strategy = ranking.strategy
        if not all(run.summary.can_flip for run in ranking.results.values()):
            return

        def row(control: str, method: str | None, run: Result, comparison: Comparison | None) -> Finding:
            can_flip = ~np.isnan(flips := run.flips(strategy, control))
            levels = run.levels(strategy, control)[can_flip]
            return {
                "control": control,
                "method": method,
                **with_interval("mask_percent", None if ranking.without_mask_percent else estimate(levels)),
                "flip_rate": 100 * fmean(flips[can_flip] > 0),
                **comparison_columns(None if ranking.without_mask_percent else comparison),
                **ranking.score.by_flips.columns,
            }

        if ranking.oracle_run and ranking.oracle_losses is None:
            yield row(ORACLE, None, ranking.oracle_run, ranking.oracle_against(BASELINE))
        for control in (PLACEBO, REVERSED):
            results = {method: ranking.results[method] for method in ranking.tests.order}
            runs = {method: run for method, run in results.items() if run.has_control(strategy, control)}
            controlled = {f"{method} {control}": ranking.control_levels(run, control) for method, run in runs.items()}
            for pair in compare(ranking.levels | controlled, list(zip(runs, controlled, strict=True))):
                yield row(control, pair.method, runs[pair.method], pair)

    def tables(self, rows: list[Finding], board: Board) -> Iterator[Table]:
        score = Score.of(rows[0])
        lines = [
            {
                "strategy": Cell(row["strategy"]),
                "control": Cell(row["control"] if row["control"] == ORACLE else f"{row['method']} {row['control']}"),
                score.heading: ranged(row, "mask_percent", score.form),
                "flip %": figure(row["flip_rate"]),
                "gain": score.gain(row),
            }
            for row in rows
        ]
        controls, sentences = {row["control"] for row in rows}, []
        if controls != {ORACLE}:
            sentences.append(f"Gain is the control's {score.heading} minus the method's.")
        if any(row["control"] == ORACLE and row["gain"] is not None for row in rows):
            sentences.append(f"The oracle's gain is {BASELINE}'s {score.heading} minus its own.")
        if ORACLE in controls:
            sentences.append("The oracle is never ranked.")
        note = " ".join(sentences)
        if all(row["mask_percent"] is None for row in rows):
            note = "With one level, only the flip rate can differ."
        yield of_columns("Controls", lines, 2, [note])

    def failure(self, ranking: Ranking) -> Failure | None:
        advice = f"Not even the oracle beats {BASELINE} here, so this set-up can't rank methods."
        return Failure(f"not even the oracle beats {BASELINE} significantly", advice) if ranking.uninformative else None


class Ceiling(Measure):
    """The oracle in a ranking by drop, and how much of its gain each method has."""

    name, order = "ceiling", 32
    title = "Room below the ceiling"
    columns = (
        STRATEGY,
        METHOD,
        EXAMPLES,
        Column("drop", "drop", ".2f"),
        Column(
            "share %",
            "share",
            ".0f",
            f"Share is a method's gain over {BASELINE}, as a percent of the oracle's on the same examples. The oracle "
            "picks units greedily by trying the very edits that are scored, so it is a ceiling and is never ranked.",
        ),
    )

    def rows_under(self, ranking: Ranking) -> Iterator[Finding]:
        if (oracle := ranking.oracle_losses) is None or (baseline := ranking.losses.get(BASELINE)) is None:
            return
        for method, losses in {ORACLE: oracle, **{name: ranking.losses[name] for name in ranking.tests.order}}.items():
            shared = np.isfinite(losses + baseline)
            if method != BASELINE and (room := (baseline - oracle)[shared].sum()) > 0:
                yield {
                    "method": method,
                    "blind": method != ORACLE and ranking.results[method].summary.is_blind,
                    "examples": int(shared.sum()),
                    "drop": -float(losses[shared].mean()),
                    "share": float(100 * (baseline - losses)[shared].sum() / room),
                }
