"""Which editors a run on a user's file has, and how many of its rows must be kept apart."""

from cfbench.attribution.finding import find_methods
from cfbench.config.choices import parse_choices
from cfbench.config.profile import Profile
from cfbench.plan import choose_predictor
from cfbench.settings import Settings

TRAINING_SHARE, SMALL_SHARE = 0.5, 0.25  # of the rows: to train on, and for less than training


def _strategy_names(settings: Settings, profile: Profile) -> list[str]:
    names = [choice.name for choice in parse_choices(settings.strategies)] or profile.strategies
    return list(profile.editors) if names == ["all"] else names


def editor_kinds(settings: Settings, profile: Profile) -> set[str]:
    return {profile.editors[name].kind for name in _strategy_names(settings, profile) if name in profile.editors}


def share_needed(settings: Settings, profile: Profile) -> float:
    predictor, known = choose_predictor(profile, settings), find_methods(settings.include_paths, settings.functions)
    if predictor.training or editor_kinds(settings, profile) - {"prompted"}:
        return TRAINING_SHARE
    choices = [choice for choice in parse_choices(settings.methods) if choice.name in known]
    is_aided = any(known[one.name].uses == "donors" or one.options.get("generator", "mlm") != "mlm" for one in choices)
    return SMALL_SHARE * bool(is_aided or predictor.num_fewshot or predictor.calibration_texts)
