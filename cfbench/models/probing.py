"""Trying a model when it loads, so that only the optimisations which give its plain answers are used.

The reference is always the plain pass: one text, no padding, no hooks, called as transformers' documentation shows.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from cfbench.core.errors import UserError, brief

if TYPE_CHECKING:
    from torch import Tensor

# The optimisations that are tried.
BATCHING = "batching"  # several rows go into one pass
PADDING = "padding"  # those rows may differ in length
NO_MASK = "no mask"  # an attention mask that hides nothing is left out, which allows faster kernels
NARROW_OUTPUT = "narrow output"  # the output layer runs only at the positions that are read
TRIMMING = "trimming"  # so does the last feed-forward layer
PROBE_TEXT = "The film opens on a quiet street, where two old friends meet again and talk until the sun comes up."
# The largest error in a logit that counts as rounding: an absolute part, and a share of the largest logit. In half
# precision, any two orders of adding up differ by several percent.
TOLERANCES = {"torch.float32": (5e-5, 1e-5), "torch.float16": (0.02, 0.02), "torch.bfloat16": (0.15, 0.1)}
# Architectures whose answers change with padding, as benchmarks/architectures.py finds. They are listed because half
# precision's rounding can hide the change from a probe.
SEES_PADDING = frozenset({"convbert", "dory", "fnet", "funnel", "nystromformer", "prophetnet", "xlnet", "yoso"})


def agrees(compute: Callable[[], "Tensor"], expected: "Tensor", dtype: Any) -> bool:
    """Whether `compute` gives these logits, up to the rounding of `dtype`. An exception counts as disagreement."""
    from cfbench.models.batching import is_out_of_memory

    try:
        found = compute()
    except Exception as error:  # a model of an unexpected shape can fail in any way
        if is_out_of_memory(error):
            raise
        return False
    absolute, relative = TOLERANCES[str(dtype)]
    found, expected = found.float().cpu(), expected.float().cpu()
    limit = absolute + relative * expected.abs().max()
    return found.shape == expected.shape and bool(((found - expected).abs() <= limit).all())


def usable(optimisations: Sequence[str], works: Callable[[frozenset[str]], bool]) -> frozenset[str]:
    """Those that work together. Nearly always that is all of them, which takes one trial."""
    if works(chosen := frozenset(optimisations)):
        return chosen
    chosen = frozenset()
    for name in optimisations:
        if works(chosen | {name}):
            chosen |= {name}
    return chosen


def plain_logits(model: Any, ids: Sequence[int], attention: Sequence[int] = (), **more: Sequence[int]) -> "Tensor":
    """The model's logits for one row. `more` holds further inputs with a value for each token."""
    from cfbench.models.batching import on_device

    inputs = {"input_ids": ids, "attention_mask": attention or [1] * len(ids), **more}
    return model(**{name: on_device([values], model.device) for name, values in inputs.items()}).logits[0].float()


def unsupported(model: Any, reason: str) -> UserError:
    name = model.name_or_path or "this model"
    return UserError(
        f"cfbench can't run {name}, of the architecture '{model.config.model_type}': {reason}. Use another model, or "
        "explain this one through a function from texts to probabilities (--model FILE.py:FUNCTION)."
    )


@contextmanager
def refusing_failures(model: Any) -> Iterator[None]:
    """Turns an exception from the first calls of a model into a message that the model is not supported."""
    from cfbench.models.batching import is_out_of_memory

    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise unsupported(model, f"a trial pass fails ({brief(error)})") from error
