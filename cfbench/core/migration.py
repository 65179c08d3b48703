"""Opening what earlier releases stored: results, detection files, suites' pins and trained models.

Each function takes a file's JSON and returns it as this release would have written it. The files stay as they are, and
no other module knows an earlier format.

Results pair, and trained models are found, by comparing their migrated contents. So to add a field to a set-up, an
identity or a recipe, raise `FORMAT_VERSION` and add a step that gives earlier files the value that they were computed
with. A step spells out its values, because today's defaults may change.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from cfbench.core.digests import digest
from cfbench.core.errors import UserError

Json = dict[str, Any]
FORMAT_VERSION = 3


def summary(content: Any, source: object) -> Any:
    return _migrated(content, source, "format_version", {3: _summary_3})


def detection(content: Any, source: object) -> Any:
    return _migrated(content, source, "detection_format_version", {3: _detection_3})


def pin(content: Any, task: str, source: object) -> Any:
    return _migrated(content, source, "format_version", {3: lambda pinned: _pin_3(pinned, task)})


def manifest(content: Any, source: object) -> Any:
    return _migrated(content, source, "format_version", {3: lambda trained: _recipe_3(trained["recipe"])})


def _migrated(content: Any, source: object, key: str, steps: dict[int, Callable[[Json], None]]) -> Any:
    """Apply the steps that lead to later versions than the file's. Raise ValueError for a malformed file."""
    if not isinstance(content, dict) or not isinstance(version := content.get(key, 1), int):
        return content
    if version > FORMAT_VERSION:
        raise UserError(f"{source} has format version {version}, and was written by a newer cfbench. Upgrade cfbench.")
    if version == FORMAT_VERSION:
        return content
    migrated = deepcopy(content)
    try:
        for step in (step for to, step in steps.items() if to > version):
            step(migrated)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"a key is missing or malformed: {error}") from error
    return migrated | {key: FORMAT_VERSION}


def _fill(content: Json, **values: Any) -> None:
    content.update(values | content)


# To version 3. Versions 1 and 2 left out whatever had its default value, and differed only in the form of the samples.

# The digests of the built-in methods' files, which were part of their identities.
_BUILT_IN_SOURCES = (
    *("6318129d44e0028c", "3842b52355e1ae75", "8d244e8031b936da", "9fbcfc23949f7166", "6c0abeb87a8876a2"),
    *("cfc8733cfa9404d1", "1867d0494f39fc35", "cc06c7ecdc762302", "7dcf0953caa68b98", "09a8906149aff2f4"),
    *("0d975943be99035f", "a48d91f2f58f1c70", "2bf4e3496fe4871f", "28b71cbe2b1aa112", "94f5a1df4c095b23"),
    *("beab6e7de243f59f", "a586243b103b8a1e", "5cd5aef79761db0e", "76ca0b0a9e1830e2", "55859e450e161334"),
)
_ADDED_OPTIONS: dict[str, Json] = {"kernelshap": {"extra": 32}, "lime": {"removal": "pad", "width": 1.0}}


def _summary_3(summary: Json) -> None:
    _fill(summary, compact=summary.get("format_version") == 2, metric="mask_percent", grading_version=1)
    if summary.get("submission"):
        _fill(summary["submission"], metric="mask_percent")
    _method_3(summary["method_identity"])
    _pin_3(summary, summary["task"])


def _detection_3(detection: Json) -> None:
    _setup_3(detection["setup"], detection["task"])
    for row in detection["rows"]:
        (_strategy_3 if row["kind"] == "strategy" else _method_3)(row["identity"])


def _pin_3(pinned: Json, task: str) -> None:
    _setup_3(pinned["setup"], task)
    for identity in pinned["strategies"].values():
        _strategy_3(identity)


def _setup_3(setup: Json, task: str) -> None:
    model = {key: value for key, value in setup["predictor"].items() if key not in ("name", "trained")}
    _fill(setup, id=digest(task, setup | {"predictor": model})[:8])
    _fill(setup, levels=[10, 20, 30, 40, 50], top_k=False, decision="label", versions={"unit": 1, "predictor": 1})
    _predictor_3(setup["predictor"])


def _predictor_3(identity: Json) -> None:
    if "prompt_style" in identity:  # a language model
        _fill(identity, output_type="multiple_choice", length_normalised=False)
        _fill(identity, generation_kwargs={"until": [], "max_gen_toks": 32})
    _recipe_3(identity.get("trained"))


def _strategy_3(identity: Json) -> None:
    _fill(identity, version=1)
    if "model" in identity:
        _fill(identity, offensive=None)
    _recipe_3(identity.get("trained"))


def _method_3(identity: Json) -> None:
    for method in (identity, identity.get("other_method", {})):
        if method.get("source") in _BUILT_IN_SOURCES:
            del method["source"]
        if added := _ADDED_OPTIONS.get(method.get("name", "")):
            method["options"] = added | method.get("options", {})
    _predictor_3(identity.get("other_model", {}))
    _recipe_3(identity.get("generator", {}).get("trained"))


def _recipe_3(recipe: Json | None) -> None:
    if recipe:
        _fill(recipe["training"], freeze_embeddings=False, early_stopping=None)
