"""What a command was asked to do, checked as far as that is possible without data or models."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cfbench.attribution.choosing import ChosenMethod, choose_methods
from cfbench.attribution.registry import find_methods
from cfbench.config.choices import choose_strategies, parse_choices
from cfbench.config.files import validated
from cfbench.config.profile import EditorSpec, PredictorSpec, Profile, load_profile
from cfbench.config.task import Task


@dataclass(frozen=True)
class Settings:
    profile: str = "small"
    methods: Sequence[str] = ()
    strategies: Sequence[str] = ()
    model: str | None = None
    adapter: str | None = None
    prompt_style: str | None = None
    num_fewshot: int | None = None
    limit: int | None = None
    seed: int = 0
    method_seed: int | None = None
    unit: str = "token"
    all_levels: bool = False
    device: str = "auto"
    dtype: str = "auto"
    batch_size: int | None = None
    device_map: str | None = None
    data_dir: Path | None = None
    include_paths: Sequence[Path] = ()


@dataclass(frozen=True)
class Plan:
    task: Task
    profile: Profile
    predictor: PredictorSpec
    methods: list[ChosenMethod]
    strategies: dict[str, EditorSpec | None]  # None for a token strategy
    settings: Settings

    @property
    def editors(self) -> list[EditorSpec]:
        return [editor for editor in self.strategies.values() if editor]

    @property
    def uses_predictor(self) -> bool:
        """Every plan does, but one that only trains editors."""
        return bool(self.methods or not self.editors)

    @property
    def limit(self) -> int:
        return self.settings.limit or self.profile.limit

    @property
    def method_seed(self) -> int:
        return self.settings.seed if self.settings.method_seed is None else self.settings.method_seed


def make_plan(task: Task, settings: Settings) -> Plan:
    profile = load_profile(settings.profile, task, settings.include_paths)
    methods = choose_methods(parse_choices(settings.methods), find_methods(settings.include_paths), profile)
    strategies = choose_strategies(parse_choices(settings.strategies), profile, task)
    return Plan(task, profile, choose_predictor(profile, settings), methods, strategies, settings)


def choose_predictor(profile: Profile, settings: Settings) -> PredictorSpec:
    """A model or adapter named by the user is taken as it is: not calibrated, and not trained further."""
    chosen: dict[str, Any] = profile.predictor.model_dump()
    if name := settings.model or settings.adapter:
        chosen = {"model": name, "adapter": settings.adapter if settings.model else None}
    changes = {"prompt": settings.prompt_style, "num_fewshot": settings.num_fewshot}
    return validated(PredictorSpec, chosen | {k: v for k, v in changes.items() if v is not None}, "The predictor")
