"""Interpreto's ready `Occlusion` and `KernelShap`, called as its documentation shows, for a causal model.

They explain the answer token's logit, and perturb the prompt's own words too. `kernelshap` gets cfbench's number of
samples, although it then has more features to fit.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from interpreto import Granularity, KernelShap, Occlusion

from benchmarks.rivals.case import Case

SAME_DEFINITION: set[str] = set()


def explainers(
    model: Any, tokenizer: Any, pad: torch.Tensor, batch: int
) -> dict[str, Callable[[list[Case]], list[np.ndarray]]]:
    """Each gives a score for every token that Interpreto sees, not for every unit."""
    tokenizer = deepcopy(tokenizer)  # Interpreto adds a token to it
    settings = {"batch_size": batch, "granularity": Granularity.TOKEN, "device": model.device}
    occlusion = Occlusion(model.requires_grad_(False), tokenizer, **settings)
    shap = KernelShap(model, tokenizer, **settings)

    def explain(explainer: Any, cases: list[Case]) -> list[np.ndarray]:
        answers = [tokenizer.decode(case.outputs[case.target]) for case in cases]
        return [one.attributions[0].numpy() for one in explainer.explain([case.prompt for case in cases], answers)]

    def sampled(case: Case) -> np.ndarray:
        units = len(case.unit_tokens)
        shap.perturbator.n_perturbations = min(2 * units + 34, 2**units)
        return explain(shap, [case])[0]

    return {"erasure": lambda cases: explain(occlusion, cases), "kernelshap": lambda cases: list(map(sampled, cases))}
