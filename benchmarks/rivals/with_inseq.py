"""Occlusion and LIME by Inseq, for a causal model and one answer token.

Inseq takes one case at a time where the answer is given. Every row is computed in full.

- `erasure` is its occlusion of p(target) - p(foil): the size of the change, without a sign, when a token's embedding
  becomes the unknown token's. It can't be limited to the text, so it takes a row for every token of the prompt, and one
  more. A unit gets the sum of its tokens.
- `kernelshap` is its LIME of the margin, since it has no KernelSHAP: 2n + 34 rows for n units, or 2^n if that is less.
  Its `perturb_func` option limits it to the text's units, with `pad` for the absent ones.
"""

import logging
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import inseq
import numpy as np
import torch

from benchmarks.rivals.case import Case

SAME_DEFINITION: set[str] = set()
ABSENT_SHARE = 0.3  # Inseq's default for LIME


def explainers(
    model: Any, tokenizer: Any, pad: torch.Tensor, batch: int
) -> dict[str, Callable[[list[Case]], list[np.ndarray]]]:
    logging.getLogger("inseq").setLevel(logging.ERROR)  # LIME warns on every call that it takes one case at a time
    model.requires_grad_(False)
    # Inseq has no setting for these, and would compute logits for every position only to read the last.
    model.forward = partial(model.forward, logits_to_keep=1, use_cache=False)
    # It changes the tokenizer's settings, so it gets a copy.
    load = partial(inseq.load_model, model, tokenizer=deepcopy(tokenizer), device=model.device.type)
    occlusion, lime = load("occlusion"), load("lime")
    # It drops pad tokens from its results, and a chat's end-of-turn token can be the pad token. No row is padded here.
    occlusion.pad_token = lime.pad_token = None
    pad = pad.detach().to(model.device, model.dtype)
    return {
        "erasure": lambda cases: [_occlusion(occlusion, case, batch) for case in cases],
        "kernelshap": lambda cases: [_lime(lime, case, pad, batch) for case in cases],
    }


def _occlusion(explainer: Any, case: Case, batch: int) -> np.ndarray:
    def lead(args: Any) -> torch.Tensor:
        probabilities = _label_scores(args, case).softmax(-1)
        return probabilities[:, case.target] - probabilities[:, case.foil]

    return _to_units(case, _attribute(explainer, case, lead, perturbations_per_eval=min(batch, len(case.ids))))


def _lime(explainer: Any, case: Case, pad: torch.Tensor, batch: int) -> np.ndarray:
    units = len(case.unit_tokens)
    samples = min(2 * units + 34, 2**units)
    absent = np.zeros((samples, len(case.ids), 1), dtype=bool)
    for positions in case.unit_tokens:
        absent[:, positions] = (torch.rand(samples, 1, 1) < ABSENT_SHARE).numpy()
    draws = iter(torch.from_numpy(absent).to(pad.device))

    def perturb(inputs: tuple[torch.Tensor], **_: Any) -> tuple[torch.Tensor]:
        return (torch.where(next(draws), pad, inputs[0]),)

    def margin(args: Any) -> torch.Tensor:
        scores = _label_scores(args, case)
        return scores[:, case.target] - scores[:, case.foil]

    explainer.get_attribution_method("lime", override_default_attribution=True, perturb_func=perturb)
    slopes = _attribute(explainer, case, margin, n_samples=samples, perturbations_per_eval=batch)
    # It regresses on every dimension of every embedding: (tokens, width). This is the fitted effect of each token.
    distances = explainer.embed(torch.tensor([case.ids], device=pad.device))[0].float() - pad.float()
    return _to_units(case, (slopes * distances.cpu()).sum(-1))


def _attribute(explainer: Any, case: Case, objective: Callable[[Any], torch.Tensor], **options: int) -> torch.Tensor:
    """(tokens, ...): the prompt's attributions for the target's token."""
    answer = case.outputs[case.target]
    (found,) = explainer.attribute(
        case.prompt,
        case.prompt + explainer.tokenizer.decode([answer]),
        attributed_fn=objective,
        show_progress=False,
        pretty_progress=False,
        **options,
    ).sequence_attributions
    if [token.id for token in found.target] != [*case.ids, answer]:
        raise ValueError("Inseq splits this prompt into other tokens than the case's.")
    return found.target_attributions[: len(case.ids), 0]


def _label_scores(args: Any, case: Case) -> torch.Tensor:
    """(rows, labels)"""
    logits = args.forward_output.logits[:, -1, case.outputs].float()
    return logits - torch.as_tensor(case.offsets).to(logits)


def _to_units(case: Case, token_scores: torch.Tensor) -> np.ndarray:
    values = token_scores.double().numpy()
    return np.array([values[positions].sum() for positions in case.unit_tokens])
