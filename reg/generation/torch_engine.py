"""The slower decoding engine, which can sample from a seed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from transformers import LogitsProcessor, NoRepeatNGramLogitsProcessor, StoppingCriteria

from reg.config import Decoding
from reg.generation.engines import Tokens, Watch
from reg.generation.generator import Generator
from reg.generation.prompt import PromptBuilder
from reg.storage import Location

_BATCH = 32


@contextmanager
def seeded(seed: int, source: Tokens) -> Iterator[None]:
    """Samples then depend on the seed and the source alone, and the caller's random state stays as it was."""
    with torch.random.fork_rng():
        torch.manual_seed(hash((seed, *source)))
        yield


class _NoRepeats(LogitsProcessor):
    """Within the reply alone: it may well use the user's words, or an exemplar's."""

    def __init__(self, length: int, reply: slice) -> None:
        self._ban, self._reply = NoRepeatNGramLogitsProcessor(length), reply

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return self._ban(input_ids[:, self._reply], scores)


class _Openings(LogitsProcessor):
    """Each row must begin with the token of its rank."""

    def __init__(self, ranks: Sequence[int], reply: slice) -> None:
        self._ranks, self._reply = torch.tensor(ranks)[:, None], reply

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if input_ids[:, self._reply].numel():
            return scores
        chosen = scores.argsort(dim=1, descending=True).gather(1, self._ranks.to(scores.device))
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0)


class _Watched(StoppingCriteria):
    def __init__(self, watch: Watch, first: int, reply: slice, end: int, max_tokens: int) -> None:
        self._watch, self._first, self._reply, self._end, self._max_tokens = watch, first, reply, end, max_tokens

    def __call__(self, input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        stops = [
            self._watch(number, row[: row.index(self._end)], True)
            if self._end in row
            else self._watch(number, row, len(row) == self._max_tokens)
            for number, row in enumerate(input_ids[:, self._reply].tolist(), self._first)
        ]
        return torch.tensor(stops, device=input_ids.device)


class TorchEngine:
    def __init__(
        self, folder: Location, prompts: PromptBuilder, device: str, dtype: torch.dtype = torch.float32
    ) -> None:
        self._generator = Generator.load(folder, dtype).to(device)
        spare = range(len(prompts.tokenizer), self._generator.model.config.vocab_size)
        self._unspeakable = [*prompts.unspeakable, *spare]

    def generate(
        self, sources: Sequence[Tokens], decoding: Decoding, watch: Watch | None = None, avoid: Sequence[int] = ()
    ) -> list[Tokens]:
        return self._decode(sources, decoding, watch, avoid, [])

    def propose(self, sources: Sequence[Tokens], decoding: Decoding, avoid: Sequence[int] = ()) -> list[list[Tokens]]:
        count = decoding.candidates
        ranks = [] if decoding.temperature else [*range(count)] * len(sources)
        replies = self._decode([source for source in sources for _ in range(count)], decoding, None, avoid, ranks)
        return [replies[start : start + count] for start in range(0, len(replies), count)]

    def _decode(
        self, sources: Sequence[Tokens], decoding: Decoding, watch: Watch | None, avoid: Sequence[int], ranks: list[int]
    ) -> list[Tokens]:
        sampling = {"do_sample": True, "top_k": 0, "top_p": decoding.top_p, "temperature": decoding.temperature}
        model, end = self._generator.model, self._generator.tokenizer.eos_token_id
        replies = []
        for start in range(0, len(sources), _BATCH):
            inputs = self._generator.inputs(sources[start : start + _BATCH])
            reply = slice(inputs["input_ids"].shape[1] if self._generator.is_chat else 1, None)
            rows = model.generate(
                **inputs,
                min_new_tokens=decoding.min_tokens,
                max_new_tokens=decoding.max_tokens,
                logits_processor=[
                    *([_NoRepeats(decoding.no_repeat_tokens, reply)] if decoding.no_repeat_tokens else []),
                    *([_Openings(ranks[start : start + _BATCH], reply)] if ranks else []),
                ],
                suppress_tokens=[*self._unspeakable, *avoid],
                stopping_criteria=[_Watched(watch, start, reply, end, decoding.max_tokens)] if watch else None,
                **(sampling if decoding.temperature else {}),
            )
            replies += [row[: row.index(end)] if end in row else row for row in rows[:, reply].tolist()]
        return replies

    @torch.no_grad()
    def score(self, sources: Sequence[Tokens], targets: Sequence[Tokens]) -> list[float]:
        batches = (slice(start, start + _BATCH) for start in range(0, len(sources), _BATCH))
        return [loss for rows in batches for loss in self._generator(sources[rows], targets[rows]).tolist()]
