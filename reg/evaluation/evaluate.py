"""`reg evaluate`: score a run on a set of pairs, using the same reply pipeline as serving."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reg.attributes.levels import ATTRIBUTES, LEVELS, to_codes, to_names
from reg.attributes.tagger import LoadedTagger
from reg.attributes.tagger_model import TaggerModel
from reg.corpus.pairs import Pair
from reg.corpus.reply_files import Answer, Turn
from reg.errors import InputError
from reg.evaluation import grounding
from reg.evaluation.answers import Answers
from reg.evaluation.retrieval import Exemplars
from reg.generation.tasks import SamplingParams
from reg.metrics import text
from reg.reply.pipeline import BATCH, ReplyPipeline
from reg.retrieval.encoder import Encoder
from reg.run.run import Run
from reg.runtime.gpus import best_device
from reg.runtime.progress import in_slices, say


def evaluate(pipeline: ReplyPipeline, pairs: Sequence[Pair], planned: Answers | None = None) -> dict[str, Any]:
    """Return the metrics of a run's replies and retrieval. The planned answers are collected in `planned`, if given.

    Each pair is answered twice: with nothing known of its true reply ("planned"), and with that reply's levels
    requested ("steered"). An LLM's replies have no perplexity. A run that cannot reply has only retrieval metrics.
    """
    if sum(len(shard.sizes) for shard in pipeline.index.shards) < 2:
        raise InputError(f"{pipeline.run.folder}: its index is all but empty; fill it with `reg index add`")
    tagger = LoadedTagger(TaggerModel.load(pipeline.run.layout.tagger))
    topic_encoder = Encoder.load(pipeline.run.layout.topic_encoder).to(pipeline.device)
    contexts = [pair["context"] for pair in pairs]
    references = [pair["reply"] for pair in pairs]
    messages = [context[-1]["content"] for context in contexts]
    truth = to_codes(tagger.tag(messages, references))
    if pipeline.run.manifest.taggers != [tagger.model.name]:
        say(f"The run's levels were not all made by {tagger.model.name}, which judges here: expect lower alignment")

    # Steered replies are not reranked, because reranking uses the same tagger that measures obedience.
    modes = {
        "planned": planned or Answers(pipeline, SamplingParams(seed=0)),
        "steered": Answers(pipeline, SamplingParams(seed=0, rerank=False)),
    }
    for rows in in_slices(range(len(pairs)), BATCH, "Evaluating"):
        batch = [pairs[row] for row in rows]
        modes["planned"].add(batch)
        modes["steered"].add(batch, [to_names(truth[row]) for row in rows])

    results: dict[str, Any] = {
        "pairs": len(pairs),
        "crisis": sum(bool(draft.risk) for draft in modes["planned"].drafts),
    }
    if pipeline.writer:
        texts_by_mode = {mode: answers.texts for mode, answers in modes.items()}
        results["replies"] = {
            name: ({"perplexity": modes[name].perplexity} if name in modes else {}) | figures
            for name, figures in _text_metrics(texts_by_mode, pairs, topic_encoder).items()
        }
        levels = (to_codes(tagger.tag(messages, texts_by_mode[mode])) for mode in ("steered", "planned"))
        results["obedience"] = obedience(truth, *levels)
        if pipeline.search:
            results["search"] = {"planned": grounding.measure(modes["planned"], pairs)}
    if rows := modes["planned"].retrieved:
        exemplars = Exemplars(pipeline.run)
        retrieved = [pairs[row] for row in rows]
        topics = topic_encoder.embed([pair["context"] for pair in retrieved])
        blind, steered = (exemplars.rows_of(answers.top_exemplars) for answers in modes.values())
        excluded = [pipeline.index.conversations_to_exclude(pair) for pair in retrieved]
        top_rows = {"reg": (blind, steered)} | exemplars.baselines(topics, truth[rows], excluded)
        results["retrieval"] = {
            name: exemplars.measure(retrieved, topics, truth[rows], *top) for name, top in top_rows.items()
        }
    return results


def evaluate_replies(run: Run, pairs: Sequence[Pair], answers: Mapping[Turn, Answer], name: str) -> dict[str, Any]:
    """Score another system's replies on the pairs it answered, using the run's tagger and untrained encoder."""
    answered = [pair for pair in pairs if (pair["conversation_id"], pair["turn"]) in answers]
    if not answered:
        raise InputError(f"{name}: has no conversation_id and turn of the input; name them as `reg generate` does")
    if len(answered) < min(len(pairs), len(answers)):
        say(f"Only {len(answered):,} replies of {name} match the input. Are its turns counted as REG's (2, 4, …)?")
    replies = []
    for pair in answered:
        answer = answers[pair["conversation_id"], pair["turn"]]
        answer.check_answers(pair["context"], name)
        replies.append(answer.reply)
    references = [pair["reply"] for pair in answered]
    messages = [pair["context"][-1]["content"] for pair in answered]
    tagger = LoadedTagger(TaggerModel.load(run.layout.tagger))
    encoder = Encoder.load(run.layout.topic_encoder)
    same_level = to_codes(tagger.tag(messages, replies)) == to_codes(tagger.tag(messages, references))
    return {
        "pairs": len(answered),
        "unanswered_pairs": len(pairs) - len(answered),
        "unmatched_replies": len(answers) - len(answered),
        "replies": _text_metrics({"given": replies}, answered, encoder.to(best_device())),
        "levels": {"given": dict(zip(ATTRIBUTES, (100 * same_level.mean(axis=0)).tolist(), strict=True))},
    }


def _text_metrics(
    systems: Mapping[str, list[str]], pairs: Sequence[Pair], encoder: Encoder
) -> dict[str, dict[str, Any]]:
    """Return the metrics of each system's replies, and under "human" the reference-free metrics of the true ones."""
    references = [pair["reply"] for pair in pairs]
    emotions = [pair.get("emotion") for pair in pairs]
    reference_vectors = encoder.embed_texts(references)

    def reference_free(texts: list[str]) -> dict[str, Any]:
        return text.diversity(texts) | text.habits(texts, [pair["context"] for pair in pairs], emotions)

    return {
        name: text.overlap(texts, references)
        | {"fit": float(text.fit(encoder.embed_texts(texts), reference_vectors).mean())}
        | reference_free(texts)
        for name, texts in systems.items()
    } | {"human": reference_free(references)}


def obedience(requested: np.ndarray, steered: np.ndarray, unsteered: np.ndarray) -> dict[str, dict[str, float]]:
    """Return how often steered replies have the requested level, and how often unsteered ones have it anyway.

    The arrays hold level codes and have the shape [pairs, 4].
    """
    table = {}
    for column, name in enumerate(ATTRIBUTES):
        cases = {f"{name}={level}": requested[:, column] == code for code, level in enumerate(LEVELS)}
        for label, rows in ({name: np.ones(len(requested), dtype=bool)} | cases).items():
            if rows.any():
                table[label] = {
                    "requests": int(rows.sum()),
                    "obeyed": 100 * float((steered == requested)[rows, column].mean()),
                    "unsteered": 100 * float((unsteered == requested)[rows, column].mean()),
                }
    return table
