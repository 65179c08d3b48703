"""Probing a model when it loads, so that only the optimisations that leave its logits unchanged are used.

The reference is always the "plain pass": one text, no padding and no hooks, called as transformers' documentation
shows.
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
TRIMMING = "trimming"  # the last feed-forward network also runs only at those positions
PROBE_TEXT = "The film opens on a quiet street, where two old friends meet again and talk until the sun comes up."
# The largest error in a logit that counts as rounding, as (absolute, relative to the largest logit). In half
# precision, summing in a different order can change a result by several percent.
TOLERANCES = {"torch.float32": (5e-5, 1e-5), "torch.float16": (0.02, 0.02), "torch.bfloat16": (0.15, 0.1)}
# Architectures whose logits change with padding, as found by benchmarks/architectures.py. They are listed because
# rounding in half precision can hide the change from a probe.
SEES_PADDING = frozenset({"convbert", "dory", "fnet", "funnel", "nystromformer", "prophetnet", "xlnet", "yoso"})


def agrees(compute: Callable[[], "Tensor"], expected: "Tensor", dtype: Any) -> bool:
    """Return whether `compute` gives the expected logits, up to the rounding of `dtype`.

    An exception counts as disagreement, unless the device ran out of memory.
    """
    from cfbench.models.batching import is_out_of_memory

    try:
        actual = compute()
    except Exception as error:  # a model of an unexpected shape can fail in any way
        if is_out_of_memory(error):
            raise
        return False
    absolute, relative = TOLERANCES[str(dtype)]
    actual, expected = actual.float().cpu(), expected.float().cpu()
    limit = absolute + relative * expected.abs().max()
    return actual.shape == expected.shape and bool(((actual - expected).abs() <= limit).all())


def usable(optimisations: Sequence[str], works: Callable[[frozenset[str]], bool]) -> frozenset[str]:
    """Return a set of the optimisations that pass the check `works` together.

    Nearly always all of them do, which takes one trial. Otherwise they are added one at a time.
    """
    if works(chosen := frozenset(optimisations)):
        return chosen
    chosen = frozenset()
    for name in optimisations:
        if works(chosen | {name}):
            chosen |= {name}
    return chosen


def plain_logits(model: Any, ids: Sequence[int], attention: Sequence[int] = (), **more: Sequence[int]) -> "Tensor":
    """Return the logits of a plain pass over one row. `more` holds other per-token inputs, such as token types."""
    from cfbench.models.batching import on_device

    inputs = {"input_ids": ids, "attention_mask": attention or [1] * len(ids), **more}
    return model(**{name: on_device([values], model.device) for name, values in inputs.items()}).logits[0].float()


def unsupported(model: Any, reason: str) -> UserError:
    """Build the error for a model that cfbench can't run."""
    name = model.name_or_path or "this model"
    return UserError(
        f"cfbench can't run {name}, of the architecture '{model.config.model_type}': {reason}. Use another model, or "
        "explain this one through a function from texts to probabilities (--model FILE.py:FUNCTION)."
    )


@contextmanager
def refusing_failures(model: Any) -> Iterator[None]:
    """Turn an exception from a model's first calls into a UserError that says that the model is not supported."""
    from cfbench.models.batching import is_out_of_memory

    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise unsupported(model, f"a trial pass fails ({brief(error)})") from error
