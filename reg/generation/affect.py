"""Word-level affect: how well each word suits a requested emotion, and decoding that favours suitable words."""

from collections.abc import Mapping
from typing import Annotated

import numpy as np
import safetensors.torch
import torch
from pydantic import BaseModel, Field, StringConstraints
from torch import Tensor

from reg.attributes.affect import AffectModel
from reg.attributes.emotions import NEUTRAL, to_points
from reg.config.section import Share
from reg.corpus.records import read_records
from reg.errors import InputError
from reg.generation.prompt import PromptBuilder
from reg.runtime.progress import printable
from reg.runtime.storage import Location

LIKELY_TOKENS = 20
"""Affect sampling chooses only among this many of the likeliest tokens, which keeps a reply grammatical."""
_FILE = "words.safetensors"
_FULL_RELEVANCE = 0.15
"""The product of a word's and a request's distance from neutral, when both are strong."""


class _LexiconEntry(BaseModel):
    model_config = {"coerce_numbers_to_str": True}

    word: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True), Field(min_length=1)]
    valence: Share
    arousal: Share
    dominance: Share


def read_lexicon(name: str) -> dict[str, np.ndarray]:
    """Read a lexicon file, and return each word's (valence, arousal, dominance) point."""
    lexicon: dict[str, np.ndarray] = {}
    for position, entry in read_records(name, _LexiconEntry):
        point = to_points([entry.model_dump()])[0]
        if (lexicon.setdefault(entry.word, point) != point).any():
            raise InputError(f"{position}: {printable(entry.word)} has other values further up; keep one row")
    return lexicon


def word_offsets(prompts: PromptBuilder, size: int, source: AffectModel | Mapping[str, np.ndarray]) -> Tensor:
    """Return each token's offset from the typical word, [vocabulary, 3]. Tokens that are not rated words get zeros."""
    words = {token: word.lower() for token, word in prompts.words().items() if word.isalpha() and len(word) > 1}
    if isinstance(source, AffectModel):
        distinct = sorted(set(words.values()))
        source = dict(zip(distinct, source(distinct), strict=True))
    rated = {token: source[word] for token, word in words.items() if word in source}
    if not rated:
        raise InputError("affect.lexicon: the generator knows none of its words; give English ones, one on each row")
    points = np.array(list(rated.values()), dtype=np.float32)
    offsets = torch.zeros(size, len(NEUTRAL))
    # A short lexicon lists only emotional words, so its median is not neutral.
    centre = np.median(points, axis=0) if 4 * len(rated) > len(words) else 0.5
    offsets[list(rated)] = torch.tensor(points - centre)
    return offsets


def save_offsets(offsets: Tensor, folder: Location) -> None:
    (folder / _FILE).write_bytes(safetensors.torch.save({"offsets": offsets}))


def load_offsets(folder: Location) -> Tensor:
    return safetensors.torch.load((folder / _FILE).read_bytes())["offsets"]


def relevance(offsets: Tensor, wanted: Tensor) -> Tensor:
    """Return how well each token suits each row's emotion: [rows, vocabulary], from −1 to 1, and 0 if neutral.

    `wanted` is [rows, 3], with NaN for a dimension that was not requested.
    """
    direction = (wanted - wanted.new_tensor(NEUTRAL)).nan_to_num()
    return (direction.float() @ offsets.T.float() / _FULL_RELEVANCE).clamp(-1, 1)


def favour(bonus: Tensor, numbers: list[int], so_far: Tensor, logits: Tensor) -> Tensor:
    """Apply affect sampling: keep only the likeliest tokens, and add each one's bonus to its logit.

    `bonus` is [sources, vocabulary], and `numbers` gives each row's source. A token that is already in the reply
    (`so_far`) loses a positive bonus.
    """
    row_bonus = bonus[numbers].to(logits.device)
    row_bonus = row_bonus.scatter(1, so_far, row_bonus.gather(1, so_far).clamp(max=0))
    top_logits, tokens = logits.topk(min(LIKELY_TOKENS, logits.shape[1]))
    return torch.full_like(logits, -torch.inf).scatter(1, tokens, top_logits + row_bonus.gather(1, tokens))
