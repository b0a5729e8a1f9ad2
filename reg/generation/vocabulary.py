"""Adding the prompt's control tokens to an encoder-decoder model."""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from reg.generation.prompt import CONTROL_TOKENS, EMOTION_STEPS, emotion_token

# A control token starts out meaning these words. Those without an entry start at random.
_MEANINGS = {
    "<sentiment=low>": "negative sad terrible",
    "<sentiment=mid>": "neutral",
    "<sentiment=high>": "positive happy great",
    "<emotional_presence=mid>": "hope luck",
    "<emotional_presence=high>": "sorry sympathy",
    "<interpretation=mid>": "understand",
    "<interpretation=high>": "myself experience",
    "<exploration=mid>": "why",
    "<exploration=high>": "ask question",
    "<exemplar>": "Example",
    "<user>": "Friend",
    "<assistant>": "Me",
}
_POLES = {
    "valence": ("sad terrible awful horrible sorry", "happy wonderful great glad lovely"),
    "arousal": ("calm quiet gentle relaxed peaceful", "excited amazing furious crazy wow"),
    "dominance": ("weak helpless afraid unsure maybe", "strong confident sure should must"),
}


@torch.no_grad()
def add_control_tokens(model: Any, tokenizer: Any) -> None:
    new = [token for token in CONTROL_TOKENS if token not in tokenizer.get_vocab()]
    _add(model, tokenizer, {token: _meaning(model, tokenizer, _MEANINGS.get(token, "")) for token in new})


@torch.no_grad()
def add_emotion_tokens(model: Any, tokenizer: Any) -> None:
    """A dimension's tokens lie on one line, from one pole to the other, so that learning of a few teaches the rest."""
    vectors = {}
    for (name, poles), requested in product(_POLES.items(), (True, False)):
        low, high = (_meaning(model, tokenizer, words) for words in poles)
        middle, direction = _meaning(model, tokenizer, ""), nn.functional.normalize(high - low, dim=0)
        for value in (step / EMOTION_STEPS for step in range(EMOTION_STEPS + 1)):
            vectors[emotion_token(name, value, requested)] = (
                middle + (3 if requested else 1) * (value - 0.5) * direction
            )
    known = tokenizer.get_vocab()
    _add(model, tokenizer, {token: vector for token, vector in vectors.items() if token not in known})


def _meaning(model: Any, tokenizer: Any, words: str) -> Tensor:
    """A unit vector, at random if none of the words is known."""
    table = model.get_input_embeddings().weight
    known = [n for n in tokenizer.encode(words, add_special_tokens=False) if n != tokenizer.unk_token_id]
    return nn.functional.normalize(table[known].mean(dim=0) if known else torch.randn(table.shape[1]), dim=0)


def _add(model: Any, tokenizer: Any, vectors: dict[str, Tensor]) -> None:
    typical_norm = model.get_input_embeddings().weight[: len(tokenizer)].norm(dim=1).median()
    tokenizer.add_tokens(list(vectors), special_tokens=True)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        _grow_vocabulary(model, len(tokenizer), tokenizer.pad_token_id)
    for token, vector in vectors.items():
        model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids(token)] = typical_norm * vector


def _grow_vocabulary(model: Any, size: int, unspoken: int) -> None:
    """Resizing ties the output matrix to the input one, which destroys a model that has one of its own.

    The new tokens become as unlikely as the `unspoken` one. With rows of zeros they would be among the likeliest.
    """
    output = model.get_output_embeddings().weight
    own = None if output is model.get_input_embeddings().weight else output.detach().clone()
    model.resize_token_embeddings(size, mean_resizing=False)
    if own is not None:
        model.get_output_embeddings().weight = nn.Parameter(torch.cat([own, own[[unspoken] * (size - len(own))]]))
