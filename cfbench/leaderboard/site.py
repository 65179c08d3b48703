"""Building the leaderboard's static site: its pages, its Markdown and its downloads."""

import json
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import resources
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from cfbench import __version__
from cfbench.config.files import read_yaml
from cfbench.core.console import printable
from cfbench.core.errors import UserError
from cfbench.core.files import ensure_writable, rewrite, write_own_files
from cfbench.core.selection import DEFAULT_LEVELS
from cfbench.leaderboard import charts
from cfbench.leaderboard.contents import (
    OWN_METHODS,
    Group,
    by_budget,
    failure,
    finding,
    method_page,
    notices,
    overall_rows,
    status,
)
from cfbench.leaderboard.rules import FAST_PASSES, Marks
from cfbench.leaderboard.standings import leader
from cfbench.leaderboard.suites import REVIEWED_SUITES, load_suite, run_name
from cfbench.reports import marking, tables
from cfbench.reports.html import environment, example_title, gold_note, step_figure
from cfbench.reports.rendering import markdown_rows, markdown_table, markdown_text
from cfbench.reports.report import csv_table
from cfbench.results.boards import NO_BOARDS, Board, Ranking, deciding_ranking
from cfbench.results.cells import ABSENT, Cell, Table, band, figure, of_columns
from cfbench.results.measure import measures
from cfbench.results.schema import BASELINE, Finding, Record, Summary, drops_by_level
from cfbench.results.scores import PASSES, TOKENS, level_name

# The limits of a page of examples.
MOST_METHODS = 24
MOST_UNITS = 60_000  # over all methods and examples, which makes about a megabyte for each strategy
MOST_COMPARED = 60  # methods on a head-to-head page, whose data grows with the square of their number
ANCHOR = "gradnorm2"  # trained weights differ between entries, so each is also set against this method
DOWNLOADS_VERSION = 2
DOWNLOADED = (  # the columns of a ranking's rows
    *("method", "rank", "worst_rank", "mask_percent", "mask_percent_low", "mask_percent_high", "flip_rate", "gain"),
    *("p_value", "examples", "failures", "tokens", "status", "drop", "drop_low", "drop_high", "blind"),
    *("gain_over_blind", "gain_over_blind_low", "gain_over_blind_high", "p_over_blind", "ranked_by", "top_k", "passes"),
)
_HEADLINE = re.compile(r"(<!-- leaderboard(?: top=(\d+))? -->\n).*?(<!-- /leaderboard -->)", re.DOTALL)


def write_site(groups: Sequence[Group], marks: Marks, output: Path, repository: str = "") -> None:
    """Write the whole site into `output`, replacing the files of an earlier build."""
    if not groups:
        raise UserError(NO_BOARDS)
    if repository and not re.fullmatch(r"https?://[\w.:/~%+-]+", repository):
        raise UserError(f"'{repository}' is no repository's web address. Give one that begins with https://.")
    ensure_writable(output, "Give another folder with --output.")
    files = {name: content.encode(errors="replace") for name, content in _files(groups, marks, repository)}
    write_own_files(output, files, "leaderboard", lambda _: True)


def _files(groups: Sequence[Group], marks: Marks, repository: str) -> Iterator[tuple[str, str]]:
    """Yield the path and content of each of the site's files."""
    templates = environment("cfbench.leaderboard")
    boards = [(group, board) for group in groups for board in group.boards]
    explorers = {group.page_of(board): data for group, board in boards if (data := explorer_data(board))}
    shared: dict[str, Any] = {"groups": groups, "repository": repository, "explorers": explorers, "failure": failure}
    shared |= {"short_name": tables.short_name, "band": band, "leader": leader, "version": __version__}

    def page(template: str, root: str, **values: Any) -> str:
        return templates.get_template(template).render(shared, root=root, **values)

    yield "index.html", page("index.html", "", finding=finding, by_budget=by_budget, table=partial(_index_table, marks))
    yield "scores.html", page("scores.html", "")
    suites = [load_suite(name) for name in REVIEWED_SUITES]
    outdated = [suite.suite for suite in suites if any(pin.outdated for pin in suite.pins.values())]
    suites.sort(key=lambda suite: suite.suite in outdated)
    yield "enter.html", page("enter.html", "", suites=suites, outdated=outdated, fast_passes=FAST_PASSES)
    for group in groups:
        yield f"compare/{group.page}", page("compare.html", "../", group=group, data=_pairs_data(group))
    yield "README.md", markdown(groups, marks)
    yield from downloads(groups, marks).items()
    yield "site.css", templates.get_template("site.css").render()
    yield "site.js", (resources.files("cfbench.leaderboard") / "templates" / "site.js").read_text("utf-8")
    entries = defaultdict(list)
    for group, board in boards:
        name = group.page_of(board)
        values = {
            "charts": charts,
            "table": partial(_task_table, group),
            "checks": tables.measure_tables(board, "site"),
        }
        yield f"tasks/{name}", page("task.html", "../", group=group, board=board, **values)
        if name in explorers:
            yield f"examples/{name}", page("examples.html", "../", group=group, board=board, data=explorers[name])
        for summary in board.summaries:
            entries[summary.method].append((group, board, summary))
    for method, runs in entries.items():
        yield f"methods/{method_page(method)}", page("method.html", "../", **_method_data(method, runs, marks))


def _index_table(marks: Marks, group: Group) -> Table:
    rows, noted = [], {one.method for one in group.standings if one.results[0].summary.about.notice}
    for row in overall_rows(group, marks):
        if (method := row.pop("method")).text in noted:
            method = method._replace(detail=f"§ {method.detail}".strip())
        rows.append({"method": method} | row)
    return of_columns(group.title, rows)


def _task_table(group: Group, ranking: Ranking) -> Table:
    is_trained = ranking.largest.summary.setup.predictor.get("trained") or ranking.identity.get("trained")
    rows = tables.page_rows(ranking)
    for entry, cells in zip(ranking.entries, rows, strict=True):
        failures = entry.summary.failures
        failed = (f"{failures} failed", "A failure counts as no change.") if failures else None
        cells["method"] = cells["method"]._replace(link=f"../methods/{method_page(entry.method)}", caution=failed)
        cells["rank"] = cells["rank"]._replace(best=entry.rank == 1)
        cells["flip %"] = figure(entry.figures.flip_rate, ".0f").highest_first()
        if is_trained and ANCHOR in ranking.results:
            lead = figure(ranking.mean_gain(entry.method, ANCHOR), f"+{ranking.score.form}")
            unit, cost = cells.popitem()
            cells |= {f"over {ANCHOR}": lead.highest_first(), unit: cost}
    notes = [*tables.footnotes([ranking], with_strategies=False), *notices(list(ranking.results.values()))]
    table = of_columns(f"Ranking under {ranking.title}", rows, notes=notes)
    # A suite fixes its levels and its metric, so it gets no advice on those.
    return replace(table, warnings=[] if group.name else list(tables.about_metric([ranking])))


# A method's page


def _method_data(method: str, runs: list[tuple[Group, Board, Summary]], marks: Marks) -> dict[str, Any]:
    scores = {ranking.score.heading: ranking.score for _, board, _ in runs for ranking in board.rankings}
    rows, options = defaultdict[str, list[dict[str, Cell]]](list), defaultdict[str, list[str]](list)
    for group, board, summary in runs:
        task = Cell(f"{board.task}, {tables.short_name(board.predictor)}", link=f"../tasks/{group.page_of(board)}")
        given = own.items() if isinstance(own := summary.method_identity.get("options"), dict) else ()
        options[" ".join(f"{name}={value}" for name, value in given)].append(f"{task.text} ({group.label})")
        row, results = {"task": task, "n": figure(summary.n, "d")}, []
        for ranking in board.rankings:
            if entry := ranking.entry(method):
                results.append(ranking.results[method])
                text, failed = figure(entry.score.mean, ranking.score.form).text, failure(ranking)
                cell = Cell(text, band(entry.rank, entry.worst_rank).text, entry.rank == 1)
                name = f"{ranking.strategy}, {ranking.score.heading}" if len(scores) > 1 else ranking.strategy
                row.setdefault(name, cell._replace(caution=("check failed", failed) if failed else None))
        rows[group.title].append(row | {"status": Cell(status(results[:1], marks))})
    return {
        "method": method,
        "first": runs[0][2],
        "is_own": method in OWN_METHODS,
        "options": options,
        "reference": reference_of(runs[0][2].about.citation),
        "scores": scores.values(),
        "tables": {title: _status_last(title, own) for title, own in rows.items()},
        "commands": dict.fromkeys(command(summary, summary.n < board.largest.n) for _, board, summary in runs),
    }


def _status_last(title: str, rows: list[dict[str, Cell]]) -> Table:
    names = sorted(dict.fromkeys(name for row in rows for name in row), key=lambda name: name == "status")
    return of_columns(title, [{name: row.get(name, Cell(ABSENT)) for name in names} for row in rows])


def command(summary: Summary, is_small_sample: bool = False) -> str:
    """Return the command line that reproduces a result."""
    method = ["--attributions", f"{summary.method}=FILE"] if summary.cost is None else ["--method", summary.method]
    if summary.submission:
        method += ["--limit", str(summary.n)] * is_small_sample
        return shlex.join(
            ["cfbench", "evaluate", "--suite", summary.submission.suite, "--task", run_name(summary), *method]
        )
    config, setup = summary.config, summary.setup
    words = ["cfbench", "evaluate", "--task", summary.task]
    if ((task := config.get("task", {})).get("table") or {}).get("labels_optional"):
        words[2:] = ["--data", task["dataset_path"]]
    if "profile" in config:
        words += ["--profile", config["profile"]["profile"]]
    if config.get("predictor", {}).get("model") != config.get("profile", {}).get("predictor", {}).get("model"):
        words += ["--model", setup.predictor["name"]]
    words += ["--limit", str(summary.n)]
    defaults = task.get("defaults") or {}
    for option, value, default in (
        ("--seed", setup.seed, 0),
        ("--method-seed", setup.method_seed, setup.seed),
        ("--dtype", setup.predictor["dtype"], "float32"),
        ("--twin-seed", setup.predictor.get("twin", {}).get("seed", 0), 0),
        ("--unit", setup.unit, None),
        ("--metric", summary.metric, None),
    ):
        if value != default:
            words += [option, str(value)]
    words += [word for measure in measures() for word in measure.options(summary)]
    if setup.selection != DEFAULT_LEVELS or defaults.get("top_k") or defaults.get("levels"):
        words += ["--top-k" if setup.top_k else "--levels", ",".join(map(str, setup.levels))]
    return shlex.join([*words, "--strategy", ",".join(summary.results), *method])


class Reference(NamedTuple):
    title: str
    url: str
    bibtex: str


def reference_of(citation: str) -> Reference | None:
    """Return the work that a method's `citation` names, if it is a known one."""
    if not (fields := _works().get(citation)):
        return None
    kind = "inproceedings" if "booktitle" in fields else "article" if "journal" in fields else "misc"
    surname, year = fields["author"].partition(",")[0], citation[-4:]
    key = re.sub("[^a-z]", "", unicodedata.normalize("NFKD", surname.lower())) + year
    written = fields | {"title": f"{{{fields['title']}}}", "year": year}  # the braces keep its capitals
    lines = "".join(f"  {name} = {{{value}}},\n" for name, value in written.items())
    return Reference(fields["title"], fields["url"], f"@{kind}{{{key},\n{lines}}}")


@cache
def _works() -> dict[str, Any]:
    return read_yaml(Path(__file__).with_name("references.yaml"))


# The data of the pages that a script fills


def _pairs_data(group: Group) -> dict[str, Any]:
    """Return what the head-to-head page needs to compare any two methods, by their positions in `methods`."""
    shown = [
        one
        for place, one in enumerate(group.standings)
        if place < MOST_COMPARED or one.is_blind or one.method == BASELINE
    ]
    names = [one.method for one in shown]
    return {
        "methods": list(map(printable, names)),
        "beats": [[i for i, name in enumerate(names) if name in one.beats] for one in shown],
        "runs": [_run_data(board, names) for board in group.counted],
    }


def _run_data(board: Board, names: Sequence[str]) -> dict[str, Any]:
    """Each pair has the number of shared examples, both scores on them, and 1 or -1 if the first wins or loses."""
    ranking, pairs = deciding_ranking(board), {}
    wins, score = ranking.tests.wins, ranking.score
    for (i, first), (j, second) in combinations([one for one in enumerate(names) if one[1] in ranking.losses], 2):
        if shared := ranking.shared(first, second):
            means = [format(ranking.shared_score(*pair), score.form) for pair in ((first, second), (second, first))]
            pairs[f"{i} {j}"] = [shared, *means, (second in wins[first]) - (first in wins[second])]
    title = printable(f"{board.task}, {tables.short_name(board.predictor)}")
    return {"title": title, "score": score.heading, "pairs": pairs}


def explorer_data(board: Board) -> dict[str, Any] | None:
    """Return the data for a board's page of examples, or None if its results hold no texts."""
    ranking = deciding_ranking(board)
    names = [entry.method for entry in ranking.entries if ranking.results[entry.method].has_texts]
    names = [name for place, name in enumerate(names) if place < MOST_METHODS - 1 or ranking.is_reference(name)]
    if not names:
        return None
    records = {name: {record.id: record for record in ranking.results[name].records} for name in names}
    examples: list[dict[str, Any]] = []
    units = 0
    for id_, first in records[names[0]].items():
        if not all(id_ in by_id for by_id in records.values()):
            continue
        if (units := units + len(names) * len(first.units)) > MOST_UNITS and examples:
            break
        examples.append(
            {
                "id": id_,
                "text": example_title(first),
                "prediction": printable(_prediction(first)),
                "fixed": [list(map(printable, titled)) for titled in marking.fixed_texts(first)],
                "methods": [_card(records[name][id_], ranking) for name in names],
            }
        )
    shown = [name for place, name in enumerate(names) if place < 3 or ranking.is_reference(name)]
    strategies = list(dict.fromkeys([ranking.strategy, *(other.strategy for other in board.rankings)]))
    levels = {level: level_name(level, ranking.score.top_k) for level in ranking.selection.values}
    return {"methods": names, "shown": shown, "strategies": strategies, "levels": levels, "examples": examples}


def _prediction(record: Record) -> str:
    if record.decision == "label":
        said = f"The model says {record.target} rather than {record.foil}, with a margin of {record.margin:.1f}."
    else:
        said = f"The methods explain {marking.decision(record)}."
    return f"{said} The data says {gold}." if (gold := gold_note(record)) else said


def _card(record: Record, ranking: Ranking) -> dict[str, Any]:
    """Return one method's heat map of an example, and the edits that the score counts."""
    score = ranking.score
    heat = [[(printable(text), share and round(share, 2)) for text, share in pieces] for pieces in marking.heat(record)]
    edits = {
        strategy: [
            {
                "percent": step.percent,
                "figure": step_figure(record, step),
                "fields": [
                    [(printable(text), kind) for text, kind in pieces] for pieces in marking.changes(record, step)
                ],
            }
            for step in search.steps
            if score.is_drop or step.percent <= (search.flipped_at or step.percent)
        ]
        for strategy, search in record.strategies.items()
    }
    flips = {strategy: search.flipped_at for strategy, search in record.strategies.items()}
    outcomes = {
        strategy: marking.outcome(record, search, score.top_k) for strategy, search in record.strategies.items()
    }
    for strategy in record.strategies if score.is_drop else ():
        if drops := drops_by_level(record, strategy, ranking.selection):
            outcomes[strategy] = f"{score.heading} {figure(fmean(drops), score.form).text}, {outcomes[strategy]}"
    return {"error": record.error, "heat": heat, "edits": edits, "flips": flips, "outcomes": outcomes}


# Markdown: the whole leaderboard, and the overall table that is kept in a README


def overall_table(group: Group, marks: Marks) -> Table:
    rows = [{name: Cell(cell.text, cell.detail) for name, cell in row.items()} for row in overall_rows(group, marks)]
    notes = [
        f"{board.task}, {tables.short_name(board.predictor)} counts here, but {failed}."
        for board, failed in group.failures
    ]
    notes += filter(None, [group.estimate_note, group.unranked_note, *group.notices])
    table = of_columns(f"Overall, under {group.strategies}", rows, notes=notes)
    return replace(table, name_columns=table.header.index("method") + 1)


def markdown(groups: Sequence[Group], marks: Marks) -> str:
    parts = ["# cfbench leaderboard"]
    for group in groups:
        parts += [
            f"## {markdown_text(group.title)}",
            markdown_text(group.description),
            markdown_table(overall_table(group, marks)),
            markdown_text(group.legend),
            *map(markdown_table, by_budget(group)),
            markdown_text(f"The tables of each task follow. {tables.legend(group.boards)}"),
        ]
        for board in group.boards:
            parts += [f"## {markdown_text(board.title)}", markdown_text(f"{board.data_description} {board.caption}.")]
            overview = replace(tables.overview(board), warnings=list(tables.about_blind(board.rankings)))
            parts += map(markdown_table, [overview, *tables.measure_tables(board, "markdown"), tables.costs(board)])
    return "\n\n".join(filter(None, parts)) + "\n"


def update_readme(path: Path, group: Group, marks: Marks) -> None:
    """Replace the text between the file's leaderboard comments with the group's overall table.

    After `<!-- leaderboard top=8 -->`, the table has only the first eight methods and the baseline.
    """

    def with_table(match: re.Match[str]) -> str:
        opening, top, closing = match.groups()
        count = int(top) if top else len(group.standings)
        shown = [one for place, one in enumerate(group.standings) if place < count or one.method == BASELINE]
        table = overall_table(group._replace(standings=shown), marks)
        lines = "\n\n".join([markdown_rows(table), *map(markdown_text, table.notes)])
        return f"{opening}{lines}\n{closing}"

    def updated(text: str) -> str:
        if not _HEADLINE.search(text):
            raise UserError(
                f"{path} has no place for the table. Add the lines <!-- leaderboard --> and <!-- /leaderboard -->."
            )
        return _HEADLINE.sub(with_table, text)

    rewrite(path, updated)


# Downloads


def downloads(groups: Sequence[Group], marks: Marks) -> dict[str, str]:
    """Return the contents of the site's CSV and JSON downloads, by file name."""
    rankings, standings = list(_rankings(groups, marks)), list(_standings(groups))
    content = {"leaderboard_format_version": DOWNLOADS_VERSION, "overall": standings, "rankings": rankings}
    return {
        "results.csv": csv_table(rankings),
        "overall.csv": csv_table(standings),
        "results.json": json.dumps(content),
    }


def _standings(groups: Sequence[Group]) -> Iterator[Finding]:
    for group in groups:
        for standing in group.standings:
            rank, worst_rank = standing.band or (None, None)
            figures = {
                "gain": standing.gain,
                "tokens": standing.costs.get(TOKENS.name),
                "passes": standing.costs.get(PASSES.name),
                "tasks": len(standing.entries),
                "blind": standing.is_blind,
                "standardised": group.is_standardised,
            }
            yield {"suite": group.name, "method": standing.method, "rank": rank, "worst_rank": worst_rank} | figures


def _rankings(groups: Sequence[Group], marks: Marks) -> Iterator[Finding]:
    for suite, board in ((group.name, board) for group in groups for board in group.boards):
        for ranking in board.rankings:
            names = {"suite": suite, **board.columns, "strategy": ranking.title}
            for entry in ranking.entries:
                row = entry.row(is_brief=True) | {"status": status([ranking.results[entry.method]], marks)}
                yield names | {key: row[key] for key in DOWNLOADED}
