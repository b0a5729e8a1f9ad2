"""An ablation's metrics and their bootstrap intervals.

Each metric in `MEASURES` is a function of sums over the turns, so a resample only has to reweight the turns.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sacrebleu import BLEU

from reg.attributes.levels import to_codes
from reg.attributes.tagger import LoadedTagger
from reg.attributes.tagger_model import TaggerModel
from reg.corpus.pairs import Pair
from reg.evaluation.answers import Answers, losses, perplexity
from reg.evaluation.generate import reply_json_line
from reg.generation.tasks import SamplingParams
from reg.generation.words import copied_share
from reg.metrics import text
from reg.reply.pipeline import BATCH, ReplyPipeline
from reg.retrieval.encoder import Encoder
from reg.runtime.progress import in_slices
from reg.runtime.storage import Location

RESAMPLES = 2000
_BLEU = BLEU(force=True, max_ngram_order=2, effective_order=True)


def bleu_counts(reply: str, reference: str) -> list[int]:
    """Return the BLEU-2 statistics of a reply: both lengths, then its matched and total n-gram counts."""
    score = _BLEU.sentence_score(reply, [reference])
    return [score.sys_len, score.ref_len, *score.counts, *score.totals]


def _bleu_2(sums: np.ndarray) -> float:
    """Return corpus BLEU-2, given the sum of `bleu_counts` over the turns."""
    length, reference_length, *counts = sums.astype(int).tolist()
    return float(BLEU.compute_bleu(counts[:2], counts[2:], length, reference_length, "exp", max_ngram_order=2).score)


def _mean(total_and_count: np.ndarray) -> float:
    return float(total_and_count[0] / max(total_and_count[1], 1))


MEASURES: dict[str, Callable[[np.ndarray], float]] = {
    "perplexity": perplexity,
    "bleu_2": _bleu_2,
    "rouge_l": _mean,
    "fit": _mean,
    "blind_alignment": _mean,
}


def score_variant(pipeline: ReplyPipeline, pairs: Sequence[Pair], label: str, replies: Location) -> dict[str, Any]:
    """Score a variant, and write its replies as `reg generate` would.

    In the result, "turns" holds each turn's statistics for `MEASURES`, and "whole" the corpus-level metrics, which
    get no interval.
    """
    assert pipeline.generator
    answers = Answers(pipeline, SamplingParams(seed=0))
    swapped_losses = []
    for batch in in_slices(pairs, BATCH, f"Scoring {label}"):
        drafts = answers.add(batch)
        references = [pair["reply"] for pair in batch]
        # If the generator (G2) does as well with another turn's exemplars, it is ignoring its exemplars.
        swapped = [replace(draft, exemplars=drafts[n - len(drafts) // 2].exemplars) for n, draft in enumerate(drafts)]
        swapped_losses += losses(pipeline.generator, swapped, references)
    replies.write_bytes(b"".join(map(reply_json_line, pairs, answers.replies)))

    layout = pipeline.run.layout
    references = [pair["reply"] for pair in pairs]
    encoder = Encoder.load(layout.topic_encoder).to(pipeline.device)
    tagger = LoadedTagger(TaggerModel.load(layout.tagger))
    truth = to_codes(tagger.tag([pair["context"][-1]["content"] for pair in pairs], references))
    averaged = {
        "rouge_l": list(map(text.rouge_l, answers.texts, references)),
        "fit": text.fit(encoder.embed_texts(answers.texts), encoder.embed_texts(references)).tolist(),
    }
    corpus_level = {"dist_2": text.distinct(answers.texts, 2)}
    turns: dict[str, list] = {"perplexity": answers.losses, "bleu_2": list(map(bleu_counts, answers.texts, references))}
    turns |= {name: [(value, 1) for value in values] for name, values in averaged.items()}
    if pipeline.run.config.prompt.exemplars:
        aligned = np.zeros((len(pairs), 2))
        rows = answers.retrieved
        aligned[rows, 0] = 100 * (to_codes(answers.top_exemplars) == truth[rows]).all(axis=1)
        aligned[rows, 1] = 1  # the count: a turn without exemplars stays out of the mean
        turns["blind_alignment"] = aligned.tolist()
        copied = (copied_share(answers.texts[row], [answers.drafts[row].exemplars[0]["reply"]], 3) for row in rows)
        corpus_level["copied"] = 100 * sum(copied) / max(len(rows), 1)
        corpus_level["perplexity_with_wrong_exemplars"] = perplexity(np.sum(swapped_losses, axis=0))
    return {"turns": turns, "whole": corpus_level}


def compared(scores: Mapping[str, Mapping[str, Any]], full: str, conversations: Sequence[str]) -> dict[str, Any]:
    """Return each variant's metrics, and the 95% interval of its difference from `full`, by a paired bootstrap.

    Whole conversations are resampled, since their turns are not independent.
    """
    names, conversation_of_turn = np.unique(conversations, return_inverse=True)

    def resampled(measure: str, turns: np.ndarray) -> np.ndarray:
        random = np.random.default_rng(0)  # using the same draws for each variant makes the bootstrap paired
        resamples = (
            np.bincount(random.integers(len(names), size=len(names)), minlength=len(names)) for _ in range(RESAMPLES)
        )
        return np.array([MEASURES[measure](weights[conversation_of_turn] @ turns) for weights in resamples])

    baseline = {measure: resampled(measure, np.array(turns)) for measure, turns in scores[full]["turns"].items()}
    figures: dict[str, Any] = {}
    for name, variant_scores in scores.items():
        figures[name] = {}
        for measure, turns in variant_scores["turns"].items():
            figure = figures[name][measure] = {"value": MEASURES[measure](np.sum(turns, axis=0))}
            if name != full:
                differences = resampled(measure, np.array(turns)) - baseline[measure]
                figure["difference_from_full"] = np.percentile(differences, [2.5, 97.5]).tolist()
        figures[name] |= {measure: {"value": value} for measure, value in variant_scores["whole"].items()}
    return figures
