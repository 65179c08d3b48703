"""The built-in suites' pins name what anyone can get."""

from dataclasses import replace
from pathlib import Path

import pytest
import tiny

from cfbench.config.files import suite_files
from cfbench.config.settings import Settings
from cfbench.core.digests import digest
from cfbench.data.examples import TrainingRows, training_examples
from cfbench.leaderboard.rules import misfit
from cfbench.leaderboard.running import plan_of
from cfbench.leaderboard.suites import load_suite
from cfbench.results.files import LazyResult

ROOT = Path(__file__).parents[2]
RUNS = [(suite, run) for suite in map(load_suite, suite_files()) for run in suite.runs]


@pytest.mark.parametrize(("suite", "run"), RUNS, ids=[f"{suite.suite}:{run.name}" for suite, run in RUNS])
def test_a_run_asks_for_the_revisions_and_rows_that_its_pins_were_made_with(suite, run):
    plan, pin = plan_of(suite, replace_methods(run), Settings()), suite.pins[run.name]
    assert plan.predictor.name_in_results == pin.setup.predictor["name"].removesuffix("+twin")
    models = [(plan.predictor, pin.setup.predictor, plan.predictor_task)]
    models += [(spec, pin.strategies[label], plan.task) for label, spec in plan.strategies.items() if spec]
    models = [one for one in models if "weights" in one[1]]  # neutral swaps whole sentences without a model
    for spec, identity, task in models:
        name, _, commit = spec.model.partition("@")
        assert commit == suite.models[name].revision and suite.models[name].files
        if recipe := identity["trained"]:
            assert (name, commit) == (recipe["model"], recipe["revision"])
            if task.task in ("ag_news", "snli"):  # pinned on a part of their training splits
                assert plan.training_rows[task.task].examples == recipe["examples"]
    if plan.task.twin:
        assert digest([*plan.twin_words.values()]) == pin.setup.predictor["twin"]["words"]
    if plan.task.task.startswith("snli"):
        assert plan.training_rows[plan.task.task]
    if plan.task.task.startswith("hotpot"):  # sampled from a part of its split
        assert set(pin.ids) <= plan.test_rows


def replace_methods(run):
    """With one that needs no look at the model."""
    return run.model_copy(update={"methods": ["random"], "slow_methods": []})


def test_every_small_sample_is_pinned_so_that_a_slow_entry_can_be_submitted():
    for suite, run in RUNS:
        assert set(suite.pins[suite.pin_name(run, size=suite.slow_limit)].ids) <= set(suite.pins[run.name].ids)


def test_pinned_rows_keep_their_labels_where_a_fuller_copy_repeats_a_text_with_another():
    examples = training_examples(tiny.DEMO)
    pinned = examples[::3]
    fuller = [replace(examples[0], label=1 - examples[0].label), *examples[1:]]
    assert TrainingRows.of(tiny.DEMO, pinned).select(tiny.DEMO, fuller) == pinned


def test_a_result_whose_models_learnt_from_another_copy_of_ag_news_fits_the_suite():
    suite, result = load_suite("seven"), LazyResult(next(ROOT.glob("leaderboard/results/seven/ag_news/*/random.json")))
    predictor, editors = result.summary.setup.predictor, result.summary.strategies
    for learnt in (predictor["calibration"], editors["cmlm"]["trained"], editors["causal"]["trained"]):
        learnt["examples"] = "other rows"
    assert misfit(suite, result) == ""
    predictor["calibration"]["texts"] = 8
    assert "its predictor differs from the suite's in calibration" in misfit(suite, result)


def test_the_workflows_that_check_an_entry_have_a_code_owners_pattern():
    lines = (ROOT / ".github/CODEOWNERS").read_text().splitlines()
    assert [line.split()[0] for line in lines if line and not line.startswith("#")] == ["/.github/"]
