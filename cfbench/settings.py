"""All that a user can ask for. The command line's options and the Python functions' keywords both end up here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

BY_COMMAS = {"controls", "labels", "label_map"}  # lists that may come as one text


@dataclass(frozen=True)
class Settings:
    profile: str = "small"
    methods: Sequence[str] = ()
    functions: Sequence[Any] = ()  # the `Method`s in memory, which `methods` may name
    attributions: Sequence[str] = ()
    skips_misfits: bool = False  # a method that doesn't suit the predictor is left out, and not refused
    strategies: Sequence[str] = ()
    include_paths: Sequence[Path] = ()
    data_dir: Path | None = None

    limit: PositiveInt | None = None
    seed: int = 0
    method_seed: int | None = None
    unit: Literal["token", "word", "sentence"] = "token"
    all_levels: bool = False
    ood: bool = False
    aopc: bool = False
    naopc: bool = False
    beams: PositiveInt = 2
    controls: Sequence[str] = ()
    fitness: bool = False

    model: str | None = None
    model_name: str | None = None  # of a model in memory
    adapter: str | None = None
    prompt_style: Literal["plain", "chat", "tuned"] | None = None
    num_fewshot: NonNegativeInt | None = None
    calibrate: bool = False
    max_tokens: int | None = None
    trust_remote_code: bool = False

    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    batch_size: PositiveInt | None = None
    device_map: Literal["auto"] | None = None

    # In place of a task file
    data: Path | None = None
    text_columns: Sequence[str] = ()
    label_column: str | None = None
    header: bool = True
    sheet: str | None = None
    encoding: str | None = None
    labels: Sequence[str] = ()
    label_map: Sequence[str] = ()  # VALUE=LABEL
    prompt: str | None = None
    cues: Sequence[str] = ()  # LABEL=WORDS
    train_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    # What `own_task` makes of those
    is_own: bool = False
    labels_in_order: bool = False


IN_PLACE_OF_A_TASK = {
    "data": "--data",
    "text_columns": "--text-column",
    "label_column": "--label-column",
    "header": "--no-header",
    "sheet": "--sheet",
    "encoding": "--encoding",
    "labels": "--labels",
    "label_map": "--label-map",
    "prompt": "--prompt",
    "cues": "--cue",
    "train_share": "--train-share",
}
