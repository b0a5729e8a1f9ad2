"""Writing replies with the run's own generator."""

import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from copy import copy
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from reg.attributes.emotions import to_points
from reg.attributes.levels import ATTRIBUTES, to_codes
from reg.attributes.sentiment import valence, works_against
from reg.config.replying import MAX_TOKENS, Decoding, ReplyConfig
from reg.generation import affect
from reg.generation.chat_prompt import ChatPrompts, steady_length
from reg.generation.draft import Draft
from reg.generation.engines.base import Engine, Tokens
from reg.generation.engines.ctranslate2_engine import CTranslate2Engine
from reg.generation.engines.devices import check_llama_can_run
from reg.generation.engines.torch_engine import TorchEngine, seeded
from reg.generation.generator import Generator, load_prompts
from reg.generation.prompt import NO_QUERY
from reg.generation.tasks import Completion, WritingTask
from reg.messages import Dialogue
from reg.run.layout import GGUF_MODEL, Layout
from reg.run.run import Run
from reg.runtime.pretrained import uses_bf16
from reg.runtime.storage import Location
from reg.safety.crisis import is_crisis_reply

if TYPE_CHECKING:
    from reg.generation.engines.llama_engine import LlamaEngine

_RERANKED_TOGETHER = 4
"""The most replies in a batch with several candidates each.

Such a batch cannot be stopped early, so this limits how long it delays others or runs on after its callers have left.
"""
_LARGE_BYTES = 2**28
_AFTER_CRISIS = "I'm so sorry."
"""Replaces an earlier crisis reply in the prompt. The full text would fill the context and be echoed back garbled."""
_NOTHING_FOUND = "Help pages: Nothing here answers this. Ask the team."
_QUERY_DECODING = Decoding(min_tokens=1, max_tokens=24)


class _BatchSettings(NamedTuple):
    """The settings that tasks must have in common to share a batch."""

    decoding: Decoding
    sentiment: str | None
    seed: int | None


class LocalWriter:
    """A writer that decodes with the run's generator, batching tasks where it can."""

    def __init__(self, run: Run, config: ReplyConfig, device: str, in_bulk: bool, models: Layout[Location]) -> None:
        self._run = run
        self._models = models
        self._config = config
        self._device = device
        self._in_bulk = in_bulk
        self._torch_thread = ThreadPoolExecutor(1)
        self.prompts = load_prompts(models.generator, run.config.prompt)
        self._plain_prompts = copy(self.prompts)
        self._plain_prompts.limits = run.config.prompt.model_copy(
            update={"instruction": run.config.prompt.plain_instruction}
        )
        self._llama: LlamaEngine | None = None
        self.engine = self._default_engine()

    def _default_engine(self) -> Engine:
        is_gguf = (self._models.gguf / GGUF_MODEL).exists()
        # The llama.cpp that is installed has no CUDA.
        if self._config.decoding.engine == "torch" or (is_gguf and torch.device(self._device).type == "cuda"):
            return self._torch
        if not is_gguf:
            return CTranslate2Engine(self._models.ctranslate2, self.prompts, self._device, self._in_bulk)
        check_llama_can_run()
        from reg.generation.engines.llama_engine import LlamaEngine

        self._llama = LlamaEngine(self._models.gguf, self.prompts)
        if isinstance(self.prompts, ChatPrompts) and not self._in_bulk:
            self._llama.remember(self.prompts.shared_start)
        return self._llama

    @cached_property
    def _torch(self) -> TorchEngine:
        # In fp32 the ready-made run's model would take 10 GB.
        is_large = isinstance(self.prompts, ChatPrompts) and self._run.generator_bytes > _LARGE_BYTES
        dtype = torch.bfloat16 if is_large and uses_bf16(torch.device(self._device), "auto") else torch.float32
        return TorchEngine(Generator.load(self._models.generator, dtype).to(self._device), self.prompts)

    @cached_property
    def _word_offsets(self) -> torch.Tensor:
        return affect.load_offsets(self._run.layout.affect)

    @cached_property
    def _valences(self) -> dict[int, float]:
        """The valence of each token that is a word with a non-zero valence."""
        return {token: value for token, word in self.prompts.words().items() if (value := valence(word))}

    def source(self, draft: Draft) -> Tokens:
        """Build the prompt's tokens for a draft."""
        has_titles = self._run.config.prompt.passage_titles
        passages = [source.titled if has_titles else source.passage for source in draft.sources]
        if draft.found_nothing and not draft.notice:  # the reply itself must then say so
            passages = [_NOTHING_FOUND]
        exemplars = draft.exemplars[: self._run.config.prompt.exemplars * (draft.exemplars_read and not passages)]
        levels = to_codes([draft.attributes])[0]
        requested = [name in draft.requested for name in ATTRIBUTES]
        emotion = [(value, name in draft.requested) for name, value in draft.emotion.items()]
        dialogue = [
            message | {"content": _AFTER_CRISIS} if is_crisis_reply(self._config.crisis, message) else message
            for message in draft.dialogue[-self._run.config.prompt.context_tokens :]
        ]
        if self._llama:
            dialogue = dialogue[-steady_length(len(draft.dialogue), self.prompts.messages_that_fit(dialogue)) :]
        return (self.prompts if draft.needs_empathy else self._plain_prompts).source(
            dialogue, levels, requested, exemplars, emotion if self._config.affect.conditioning else (), passages
        )

    def queries(self, dialogues: Sequence[Dialogue]) -> list[str]:
        """Return a search query for each dialogue, or an empty string where no search is needed."""
        sources = list(map(self.prompts.for_query, dialogues))
        no_query = self.prompts.target(NO_QUERY)
        losses = self.engine.score(sources, [no_query] * len(sources))
        needing_search = [n for n, loss in enumerate(losses) if 1 - math.exp(-loss) >= self._config.search.min_need]
        generated = self.engine.generate([sources[n] for n in needing_search], _QUERY_DECODING, avoid=no_query[-2:-1])
        queries = dict(zip(needing_search, map(self.prompts.text, generated), strict=True))
        return [queries.get(n, "") for n in range(len(sources))]

    def start(self, tasks: Sequence[WritingTask]) -> None:
        """Batch tasks with the same settings. A single-candidate task can finish before the rest of its batch."""
        groups: dict[_BatchSettings, list[WritingTask]] = defaultdict(list)
        for task in (task for task in tasks if not task.future.done()):
            if self._llama and (error := self._llama.refusal(self.source(task.draft))):
                task.fail(error)
            else:
                groups[self._settings(task)].append(task)
        for settings, group in groups.items():
            size = len(group) if self._in_bulk or settings.decoding.candidates == 1 else _RERANKED_TOGETHER
            size = size if settings.seed is None else 1
            for start in range(0, len(group), size):
                batch = group[start : start + size]
                write = partial(self._write, settings, batch, [self.source(task.draft) for task in batch])
                # Torch is slow and would delay later batches, so it runs on a separate thread. There is only one
                # such thread, because all torch work shares a random state.
                if self._needs_torch(settings) and not isinstance(self.engine, TorchEngine):
                    self._torch_thread.submit(write)
                else:
                    write()

    def _needs_torch(self, settings: _BatchSettings) -> bool:
        """CTranslate2 takes no seed, and only torch can adjust the logits."""
        return (settings.seed is not None and not self._llama) or settings.decoding.affect_sampling > 0

    def _settings(self, task: WritingTask) -> _BatchSettings:
        """Combine the configured decoding settings with the task's parameters and draft."""
        defaults = self._config.decoding
        params = task.params
        draft = task.draft
        temperature = defaults.temperature if params.temperature is None else params.temperature
        top_p = defaults.top_p if params.top_p is None else params.top_p
        # Below this, dividing logits by the temperature overflows, and sampling is greedy anyway.
        is_sampling = temperature > 1e-3 and top_p > 0
        changes = {"temperature": temperature, "top_p": top_p} if is_sampling else {"temperature": 0, "top_p": 1}
        changes["candidates"] = task.candidates
        if draft.sources:  # forcing a second sentence makes it likelier that the fact is distorted
            changes["min_tokens"] = min(defaults.min_tokens, 1)
            changes["no_repeat_tokens"] = 2 * defaults.no_repeat_tokens  # or a second £1,000 could not be written
        if draft.sources or not draft.requested_emotion:
            changes["affect_sampling"] = 0
        if draft.requested_levels and not draft.sources and defaults.requested_min_tokens is not None:
            changes["min_tokens"] = min(defaults.requested_min_tokens, defaults.min_tokens)
        is_guarded = defaults.guard_sentiment and "sentiment" in draft.requested
        sentiment = draft.attributes["sentiment"] if is_guarded else None
        return _BatchSettings(defaults.model_copy(update=changes), sentiment, params.seed if is_sampling else None)

    def _write(self, settings: _BatchSettings, tasks: list[WritingTask], sources: list[Tokens]) -> None:
        """Decode a batch unless all its tasks are already done. An error fails every task in it."""
        try:
            if not all(task.future.done() for task in tasks):
                with nullcontext() if settings.seed is None else seeded(settings.seed, sources[0]):
                    self._decode(settings, tasks, sources)
        except Exception as error:
            for task in tasks:
                task.fail(error)

    def _decode(self, settings: _BatchSettings, tasks: list[WritingTask], sources: list[Tokens]) -> None:
        limits = [min(task.params.max_tokens or settings.decoding.max_tokens, MAX_TOKENS) for task in tasks]
        decoding = settings.decoding.model_copy(update={"max_tokens": max(*limits, settings.decoding.min_tokens)})
        engine = self._torch if self._needs_torch(settings) else self.engine
        if self._llama and settings.seed is not None:
            engine = self._llama.seeded(settings.seed)
        if decoding.affect_sampling:
            wanted = torch.tensor(to_points(task.draft.requested_emotion for task in tasks))
            bonus = decoding.affect_sampling * affect.relevance(self._word_offsets, wanted)
            engine = self._torch.adjusted(partial(affect.favour, bonus))
        avoid: list[int] = []
        if settings.sentiment:
            avoid = [token for token, value in self._valences.items() if works_against(value, settings.sentiment)]

        def completion(row: int, tokens: Tokens) -> Completion:
            full = len(tokens) >= limits[row]
            tokens = tokens[: limits[row]]
            return Completion(self.prompts.text(tokens), "length" if full else "stop", len(sources[row]), len(tokens))

        def watch(row: int, tokens: Tokens, ended: bool) -> bool:
            task = tasks[row]
            full = len(tokens) >= limits[row]
            if task.future.done():
                return True
            if ended or full or (task.on_text and task.on_text(self.prompts.text(tokens))):
                task.finish([completion(row, tokens)])
            return task.future.done()

        if decoding.candidates == 1:
            engine.generate(sources, decoding, watch, avoid)
            return
        for row, candidates in enumerate(engine.propose(sources, decoding, avoid)):
            tasks[row].finish([completion(row, tokens) for tokens in candidates])
