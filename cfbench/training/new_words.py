"""Giving a model tokens that it has never seen."""

from collections.abc import Sequence
from typing import Any

import torch

from cfbench.digests import keyed_rng


def make_room(model: Any, tokenizer: Any) -> torch.Tensor:
    """The input embeddings, with a row for each of the tokenizer's tokens."""
    if len(tokenizer) > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model.get_input_embeddings().weight


@torch.no_grad()
def add_words(model: Any, tokenizer: Any, words: Sequence[str]) -> None:
    """Each is drawn with the embeddings' mean and spread, so that they differ even where embeddings stay frozen."""
    if not words:
        return
    # WordPiece puts the spaces between words back by itself; the other kinds keep them in their tokens.
    space = "" if tokenizer.convert_tokens_to_string(["a", "b"]) == "a b" else " "
    known = model.get_input_embeddings().weight[: len(tokenizer)].float()
    mean, spread = known.mean(0), known.std(0)
    tokenizer.add_tokens([space + word for word in words])
    embeddings = make_room(model, tokenizer)
    for word in words:
        drawn = torch.from_numpy(keyed_rng("new word", word).standard_normal(len(mean)))
        embeddings[tokenizer.convert_tokens_to_ids(space + word)] = (mean + spread * drawn).to(embeddings)
