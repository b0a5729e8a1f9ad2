"""Writing replies with the run's own generator."""

import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import torch

from reg.attributes.emotions import to_points
from reg.attributes.levels import ATTRIBUTES, to_codes
from reg.attributes.sentiment import valence, works_against
from reg.config import MAX_TOKENS, Config, Decoding
from reg.corpus.pairs import Dialogue
from reg.generation import affect
from reg.generation.engines import CTranslate2Engine, Engine, Tokens
from reg.generation.generator import Generator, load_prompts
from reg.generation.jobs import Draft, Job, Written
from reg.generation.prompt import NO_QUERY, ChatPrompts
from reg.generation.reranking import Reranker, without_repeats
from reg.generation.stock import stock_answer
from reg.generation.torch_engine import TorchEngine, seeded
from reg.pretrained import uses_bf16
from reg.retrieval.encoder import Encoder
from reg.storage import Location

_RERANKED_TOGETHER = 4
"""Candidates cannot be cut short, so this many replies at most keep the others waiting, or outlive their callers."""
_AFTER_CRISIS = "I'm so sorry."
"""What the generator reads in place of an earlier crisis message, which would fill its context and be garbled back."""
_QUERY_DECODING = Decoding(min_tokens=1, max_tokens=24)


class _Manner(NamedTuple):
    """What jobs must have in common to share a batch."""

    decoding: Decoding
    sentiment: str | None
    seed: int | None

    @property
    def needs_torch(self) -> bool:
        return self.seed is not None or self.decoding.affect_sampling > 0


class LocalWriter:
    def __init__(self, run: Location, config: Config, device: str, encoder: Encoder, in_bulk: bool) -> None:
        self._run, self._config, self._device, self._in_bulk = run, config, device, in_bulk
        self.prompts = load_prompts(run / "generator", config.prompt)
        self.engine: Engine = (
            self._torch
            if config.decoding.engine == "torch"
            else CTranslate2Engine(run / "ctranslate2", self.prompts, device, in_bulk)
        )
        self._aside, self.reranker = ThreadPoolExecutor(1), Reranker(run, encoder, self.prompts, self.engine)

    @cached_property
    def _torch(self) -> TorchEngine:
        is_large = isinstance(self.prompts, ChatPrompts) and self._device == "cuda"
        dtype = torch.bfloat16 if is_large and uses_bf16(torch.device("cuda"), "auto") else torch.float32
        return TorchEngine(Generator.load(self._run / "generator", dtype).to(self._device), self.prompts)

    @cached_property
    def _word_offsets(self) -> torch.Tensor:
        return affect.load_offsets(self._run / "affect")

    @cached_property
    def _valences(self) -> dict[int, float]:
        """Of the tokens that are words with one."""
        return {token: value for token, word in self.prompts.words().items() if (value := valence(word))}

    def source(self, draft: Draft) -> Tokens:
        passages = [source.passage for source in draft.sources]
        shown = [] if passages else [one["reply"] for one in draft.exemplars[: self._config.prompt.exemplars]]
        levels, requested = to_codes([draft.attributes])[0], [name in draft.requested for name in ATTRIBUTES]
        emotion = [(value, name in draft.requested) for name, value in draft.emotion.items()]
        crisis = self._config.crisis.message.strip()
        dialogue = [one | {"content": _AFTER_CRISIS} if one["content"] == crisis else one for one in draft.dialogue]
        return self.prompts.source(
            dialogue, levels, requested, shown, emotion if self._config.affect.conditioning else (), passages
        )

    def queries(self, dialogues: Sequence[Dialogue]) -> list[str]:
        """Empty where no search is needed."""
        sources, refusal = list(map(self.prompts.for_query, dialogues)), self.prompts.target(NO_QUERY)
        losses = self.engine.score(sources, [refusal] * len(sources))
        needy = [n for n, loss in enumerate(losses) if 1 - math.exp(-loss) >= self._config.search.min_need]
        written = self.engine.generate([sources[n] for n in needy], _QUERY_DECODING, avoid=refusal[-2:-1])
        queries = dict(zip(needy, map(self.prompts.text, written), strict=True))
        return [queries.get(n, "") for n in range(len(sources))]

    def start(self, jobs: Sequence[Job]) -> None:
        """Jobs of one manner share a batch. With one candidate, each finishes as its reply does, not with the batch."""
        groups: dict[_Manner, list[Job]] = defaultdict(list)
        for job in (job for job in jobs if not job.future.done()):
            manner, draft = self._manner(job), job.draft
            if text := stock_answer(draft.dialogue[-1]["content"], manner.decoding.courtesies and not draft.requested):
                job.finish(Written(text, "stop", 0, 0))
            else:
                groups[manner].append(job)
        for manner, group in groups.items():
            size = len(group) if self._in_bulk or manner.decoding.candidates == 1 else _RERANKED_TOGETHER
            size = size if manner.seed is None else 1
            for some in (group[start : start + size] for start in range(0, len(group), size)):
                write = partial(self._write, manner, some, [self.source(job.draft) for job in some])
                # Torch would hold up every batch behind it. All its work takes turns, since it shares a random state.
                if manner.needs_torch and manner.decoding.engine != "torch":
                    self._aside.submit(write)
                else:
                    write()

    def _manner(self, job: Job) -> _Manner:
        own, wishes, draft = self._config.decoding, job.wishes, job.draft
        temperature = own.temperature if wishes.temperature is None else wishes.temperature
        top_p = own.top_p if wishes.top_p is None else wishes.top_p
        # Below this, dividing logits by the temperature overflows, and sampling is greedy anyway.
        samples = temperature > 1e-3 and top_p > 0
        changes = {"temperature": temperature, "top_p": top_p} if samples else {"temperature": 0, "top_p": 1}
        if not wishes.rerank:
            changes["candidates"] = 1
        if draft.sources:  # another opening, or a forced second sentence, would more likely bend the fact
            changes |= {"candidates": 1, "min_tokens": min(own.min_tokens, 1)}
        if draft.sources or not draft.wanted_emotion:
            changes["affect_sampling"] = 0
        if draft.wanted_levels and not draft.sources and own.requested_min_tokens is not None:
            changes["min_tokens"] = min(own.requested_min_tokens, own.min_tokens)
        sentiment = draft.attributes["sentiment"] if own.guard_sentiment and "sentiment" in draft.requested else None
        return _Manner(own.model_copy(update=changes), sentiment, wishes.seed if samples else None)

    def _write(self, manner: _Manner, jobs: list[Job], sources: list[Tokens]) -> None:
        try:
            if not all(job.future.done() for job in jobs):
                with nullcontext() if manner.seed is None else seeded(manner.seed, sources[0]):
                    self._decode(manner, jobs, sources)
        except Exception as error:
            for job in jobs:
                job.fail(error)

    def _decode(self, manner: _Manner, jobs: list[Job], sources: list[Tokens]) -> None:
        limits = [min(job.wishes.max_tokens or manner.decoding.max_tokens, MAX_TOKENS) for job in jobs]
        decoding = manner.decoding.model_copy(update={"max_tokens": max(*limits, manner.decoding.min_tokens)})
        engine = self._torch if manner.needs_torch else self.engine
        if decoding.affect_sampling:
            wanted = torch.tensor(to_points(job.draft.wanted_emotion for job in jobs))
            bonus = decoding.affect_sampling * affect.relevance(self._word_offsets, wanted)
            engine = self._torch.adjusted(partial(affect.favour, bonus))
        avoid = [t for t, v in self._valences.items() if works_against(v, manner.sentiment)] if manner.sentiment else []

        def written(row: int, tokens: Tokens) -> Written:
            full, tokens = len(tokens) >= limits[row], tokens[: limits[row]]
            return Written(self.prompts.text(tokens), "length" if full else "stop", len(sources[row]), len(tokens))

        def watch(row: int, tokens: Tokens, ended: bool) -> bool:
            job, full = jobs[row], len(tokens) >= limits[row]
            if job.future.done():
                return True
            if ended or full or ((job.listener or job.wishes.stop) and job.hear(self.prompts.text(tokens))):
                job.finish(written(row, tokens))
            return job.future.done()

        if decoding.candidates == 1:
            engine.generate(sources, decoding, watch, avoid)
            return
        for row, candidates in enumerate(engine.propose(sources, decoding, avoid)):
            jobs[row].finish(self._best(jobs[row], sources[row], [written(row, tokens) for tokens in candidates]))

    def _best(self, job: Job, source: Tokens, candidates: list[Written]) -> Written:
        """One that reaches the limit stops in mid-sentence, so it is chosen only if all do."""
        whole = [one for one in candidates if one.finish_reason == "stop"] or candidates
        fresh = [replace(one, text=without_repeats(one.text, job.draft.dialogue)) for one in whole]
        texts = [job.before_stop(one.text)[0] for one in fresh]
        best = fresh[self.reranker.best(self._config.rerank, job.draft, source, texts)]
        if job.wishes.rival and (others := [one for one in fresh if one.text != best.text]):
            return others[zlib.crc32(best.text.encode()) % len(others)]
        return best
