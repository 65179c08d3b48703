"""Giving what is in memory a name that the pipeline can load it by. The caller's objects are never changed."""

import copy
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from cfbench.core.console import note, warn
from cfbench.core.errors import UserError
from cfbench.core.files import OTHER_CACHE, cache_dir, ensure_writable, write_atomically
from cfbench.predictors.user_functions import registered

# These pipelines only tokenise, call their model and read its output, so explaining the model explains them.
_PLAIN_PIPELINES = ("TextClassificationPipeline", "TextGenerationPipeline")


@contextmanager
def _scratch() -> Iterator[Path]:
    ensure_writable(cache_dir(), OTHER_CACHE)
    with tempfile.TemporaryDirectory(prefix="lent-", dir=cache_dir()) as folder:
        yield Path(folder)


@contextmanager
def model_settings(model: Any, tokenizer: Any) -> Iterator[dict[str, Any]]:
    model = _unwrapped(model)
    if any(kind.__name__ == "Pipeline" and kind.__module__.startswith("transformers.") for kind in type(model).__mro__):
        _check_pipeline(model)
        model, tokenizer = _unwrapped(model.model), model.tokenizer if tokenizer is None else tokenizer
    if hasattr(model, "save_pretrained"):
        with _scratch() as folder:
            yield {"model": str(folder), "model_name": _save(model, tokenizer, folder)}
    elif tokenizer is not None:
        raise UserError("'tokenizer' goes with a transformers model in memory. Leave it out.")
    elif model is None or isinstance(model, str | os.PathLike):
        yield {"model": model and os.fspath(model)}
    elif callable(model) or hasattr(model, "predict_proba"):
        with registered(partial(_by_class, model) if hasattr(model, "predict_proba") else model) as name:
            yield {"model": name, "model_name": getattr(model, "__name__", type(model).__name__)}
    else:
        raise UserError(f"A {type(model).__name__} is no model. Give a name, a transformers model, or a function.")


def _check_pipeline(pipeline: Any) -> None:
    kind = type(pipeline)
    if kind.__name__ == "ZeroShotClassificationPipeline":
        raise UserError(
            "A zero-shot-classification pipeline runs its model once for each candidate label, so the model's own "
            "outputs are not those labels. Give a function that calls it, as in: model=lambda texts: "
            "[dict(zip(one['labels'], one['scores'])) for one in pipe(texts, candidate_labels=['sport', 'politics'])]"
        )
    if kind.__name__ not in _PLAIN_PIPELINES or not kind.__module__.startswith("transformers."):
        raise UserError(
            f"cfbench can't explain a {kind.__name__}. Give a text-classification or text-generation pipeline, or a "
            "function that calls yours and returns each label's probability for each text."
        )


def _wrapper_attribute(model: Any) -> str | None:
    """Where torch.compile's and the data-parallel wrappers keep the model."""
    if (torch := sys.modules.get("torch")) is None or not isinstance(model, torch.nn.Module):
        return None
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in dict(model.named_children()) else None


def _unwrapped(model: Any) -> Any:
    while attribute := _wrapper_attribute(model):
        model = getattr(model, attribute)
    return model


def _plain_weights(model: Any) -> dict[str, Any]:
    """The weights under the names that they have without wrappers around any of the model's parts."""
    import torch

    weights = model.state_dict()
    # transformers saves and loads again the models that it has quantised itself.
    if not getattr(model, "is_quantized", False) and any(
        not isinstance(value, torch.Tensor) or value.is_quantized for value in weights.values()
    ):
        raise UserError(
            "This model is quantised, so it has no gradients and can't be copied. Give the model as it was before "
            "quantisation, or a function that calls this one and returns each label's probability for each text."
        )
    for name, part in reversed(list(model.named_modules())):  # inner wrappers first
        if attribute := _wrapper_attribute(part):
            prefix = f"{name}.{attribute}."
            weights = {
                f"{name}.{key.removeprefix(prefix)}" if key.startswith(prefix) else key: value
                for key, value in weights.items()
            }
    return weights


def _by_class(model: Any, texts: list[Any]) -> Any:
    rows = model.predict_proba(texts)
    return [dict(zip(model.classes_, row, strict=True)) for row in rows] if hasattr(model, "classes_") else rows


def _save(model: Any, tokenizer: Any, folder: Path) -> str:
    if tokenizer is None:
        raise UserError("A model in memory needs its tokenizer. Give it as tokenizer=….")
    if hasattr(model, "merge_and_unload"):
        model = _unwrapped(copy.deepcopy(model).merge_and_unload())
    if not type(model).__module__.startswith(("transformers.", "transformers_modules.")):
        raise UserError(
            f"{type(model).__name__} is a class of your own, which would not be loaded as it is. "
            "Give a function from texts to probabilities instead."
        )
    config, weights = model.config, _plain_weights(model)
    earlier = dict(vars(config))  # saving writes the architecture and dtype into it
    try:
        model.save_pretrained(folder, state_dict=None if weights.keys() == model.state_dict().keys() else weights)
    finally:
        vars(config).clear()
        vars(config).update(earlier)
    tokenizer.save_pretrained(folder)
    return model.name_or_path or type(model).__name__


@contextmanager
def data_path(data: Any) -> Iterator[Path | None]:
    if data is None or isinstance(data, str | os.PathLike):
        yield None if data is None else Path(data)
        return
    with _scratch() as folder:
        write_atomically(folder / "data.jsonl", (f"{json.dumps(row, default=_plain)}\n" for row in _rows(data)))
        yield folder / "data.jsonl"


def _rows(data: Any) -> list[Mapping[Any, Any]]:
    if hasattr(data, "to_pylist"):  # Arrow's
        data = data.to_pylist()
    elif hasattr(data, "to_dicts"):  # Polars'
        data = data.to_dicts()
    elif hasattr(data, "columns") and hasattr(data, "notna"):
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    elif isinstance(data, Mapping):
        if any(hasattr(one, "features") for one in data.values()):
            raise UserError(f"'data' has splits. Give one of them, as in data[{next(iter(data))!r}].")
        if len(set(map(len, data.values()))) > 1:
            raise UserError("The columns of 'data' differ in length. Give each a value for every row.")
        data = [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
    if not (rows := list(data)):
        raise UserError("'data' is empty. Give it some texts.")
    if isinstance(rows[0], tuple | list):
        if not all(len(row) == 2 for row in rows):
            raise UserError("A tuple in 'data' is a pair of texts, or a text and its label. Give dicts instead.")
        are_texts = any(isinstance(second, str) and len(second.split()) > 2 for _, second in rows)
        if are_texts:
            warn(
                "Each tuple in 'data' is read as a pair of texts. If its second part is a label, give dicts instead: "
                "{'text': …, 'label': …}."
            )
        else:
            note(
                "Each tuple in 'data' is read as a text and its label. If it is a pair of texts, give dicts instead: "
                "{'text': …, 'text_pair': …}."
            )
        return [{"text": first, "text_pair" if are_texts else "label": second} for first, second in rows]
    return [
        {str(key): cell for key, cell in row.items()} if isinstance(row, Mapping) else {"text": row} for row in rows
    ]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
