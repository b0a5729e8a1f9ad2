"""What the benchmarks of the tunings share: a sample of turns, a run's replies to them, and their measures."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sacrebleu import BLEU

import reg
from reg.bot import Replier
from reg.corpus.pairs import Pair
from reg.evaluation import text
from reg.generation.jobs import Request, Wishes
from reg.retrieval.encoder import Encoder
from reg.run import Run

FIT_ENCODER = "sentence-transformers/all-MiniLM-L12-v2"


def turns(corpus: str, count: int) -> list[Pair]:
    pairs = reg.read(corpus)
    return list(pairs.take(np.random.default_rng(0).permutation(len(pairs))[:count]).to_pylist())


def replier_of(run: str, changes: Mapping[str, Any] | None = None) -> Replier:
    opened = Run.open(run)
    return Replier(opened, opened.config_with(changes or {}), in_bulk=True)


def answered(replier: Replier, pairs: Sequence[Pair], requests: Sequence[Request] = ()) -> tuple[list[str], float]:
    """The replies, and how many came in a second. Without the crisis screen, whose message would blur each measure."""
    started, contexts = time.perf_counter(), [pair["context"] for pair in pairs]
    drafts = replier.draft(contexts, requests or [{}] * len(pairs), list(map(replier.index.own_conversations, pairs)))
    replies = replier.write([one.result() for one in replier.ground(drafts)], [Wishes()] * len(pairs))
    return [reply.text for reply in replies], len(pairs) / (time.perf_counter() - started)


class Quality:
    """BLEU in lower case, and fit by an encoder that REG does not use."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self._encoder, self._references = Encoder.pretrained(FIT_ENCODER, 128), [pair["reply"] for pair in pairs]
        self._wanted = self._encoder.embed_texts(self._references)

    def __call__(self, replies: Sequence[str]) -> dict[str, float]:
        bleu = BLEU(force=True, lowercase=True, max_ngram_order=2).corpus_score(replies, [self._references]).score
        fit = text.fit(self._encoder.embed_texts(replies), self._wanted).mean()
        return {"BLEU-2": bleu, "Dist-2": text.distinct(replies, 2), "fit": float(fit)}
