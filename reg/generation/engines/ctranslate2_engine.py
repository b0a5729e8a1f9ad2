"""The fast decoding engine, built on CTranslate2. `torch_engine.py` covers the features that it lacks."""

import tempfile
from collections.abc import Sequence
from typing import Any

import ctranslate2
import torch
from ctranslate2.converters import TransformersConverter

from reg.config.replying import Decoding
from reg.generation.chat_prompt import ChatPrompts
from reg.generation.engines.base import StepCallback, Tokens
from reg.generation.engines.devices import working_device
from reg.generation.engines.smoothing import smooth
from reg.generation.generator import Generator
from reg.generation.prompt import PromptBuilder
from reg.runtime.storage import Location

Options = dict[str, Any]
_BATCH = 32
_PARALLEL_BATCHES = 4
_CHAT_BATCH = 8
"""Up to this many, a chat model's step on a CPU takes little longer than for one: it waits for its weights."""
_SLACK_TOKENS = 24
_SCORED_TOKENS = 1024
"""The tokens in a chat model's scoring batch. It is small because prompt tokens get vocabulary-sized logits too."""


def convert(generator: Location, out: Location, quantization: str = "int8_float32") -> None:
    """Write a stored generator in CTranslate2's format."""
    with generator.downloaded() as path, tempfile.TemporaryDirectory() as scratch:
        converter = _Converter(str(path))
        Location.of(converter.convert(f"{scratch}/model", quantization=quantization)).copy_to(out)


class _Converter(TransformersConverter):
    def load_model(self, model_class: Any, path: str, **options: Any) -> Any:
        generator = Generator.load(Location.of(path), "auto")
        smooth(generator.model, generator.tokenizer)
        return generator.model


def of_like_length(lengths: Sequence[int], slack: int) -> list[list[int]]:
    """Group the indices of chat prompts into batches, in which each is at most `slack` longer than the one before.

    The single prefill pass stops at the end of the shortest, and the others' remaining tokens each take a step. That
    costs less than a batch of their own as long as they are fewer than a reply's.
    """
    batches: list[list[int]] = []
    for number in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batches and len(batches[-1]) < _CHAT_BATCH and lengths[number] - lengths[batches[-1][-1]] <= slack:
            batches[-1].append(number)
        else:
            batches.append([number])
    return batches


class CTranslate2Engine:
    """Decodes and scores with a generator that has been converted to CTranslate2's format."""

    def __init__(self, folder: Location, prompts: PromptBuilder, device: str, in_bulk: bool = False) -> None:
        """With `in_bulk`, batches run in parallel, which raises throughput but slows a single reply."""
        self._tokenizer = prompts.tokenizer
        self._is_chat = isinstance(prompts, ChatPrompts)
        self._banned_tokens = prompts.banned_tokens
        self._start = self._token_strings([prompts.shared_start])[0] if isinstance(prompts, ChatPrompts) else []
        device = working_device(device)
        threads = torch.get_num_threads()
        # A chat model's batches run one after another, so it gains nothing from more workers.
        workers = min(threads, _PARALLEL_BATCHES) if in_bulk and device == "cpu" and not self._is_chat else 1
        with folder.downloaded() as path:
            model_class = ctranslate2.Generator if self._is_chat else ctranslate2.Translator
            self._model = model_class(str(path), device=device, inter_threads=workers, intra_threads=threads // workers)

    def generate(
        self,
        sources: Sequence[Tokens],
        decoding: Decoding,
        watch: StepCallback | None = None,
        avoid: Sequence[int] = (),
    ) -> list[Tokens]:
        return [candidates[0] for candidates in self._in_batches(sources, decoding, avoid, watch, {})]

    def propose(self, sources: Sequence[Tokens], decoding: Decoding, avoid: Sequence[int] = ()) -> list[list[Tokens]]:
        options = {"num_hypotheses": decoding.candidates, "return_alternatives": not decoding.temperature}
        return self._in_batches(sources, decoding, avoid, None, options)

    def score(self, sources: Sequence[Tokens], targets: Sequence[Tokens]) -> list[float]:
        options: dict[str, Any] = {"max_batch_size": _BATCH, "max_input_length": 0}
        pairs = zip(sources, targets, strict=True)
        if self._is_chat:
            options |= {"batch_type": "tokens", "max_batch_size": _SCORED_TOKENS}
            results = self._model.score_batch(
                self._token_strings([source + target for source, target in pairs]), **options
            )
            return [-sum(result.log_probs[-len(target) :]) for result, target in zip(results, targets, strict=True)]
        # CTranslate2 appends an end token to each target itself.
        without_end = [target[:-1] if target[-1] == self._tokenizer.eos_token_id else target for target in targets]
        results = self._model.score_batch(self._token_strings(sources), self._token_strings(without_end), **options)
        return [-sum(result.log_probs[: len(target)]) for result, target in zip(results, targets, strict=True)]

    def _in_batches(
        self,
        sources: Sequence[Tokens],
        decoding: Decoding,
        avoid: Sequence[int],
        watch: StepCallback | None,
        options: Options,
    ) -> list[list[Tokens]]:
        """Decode the sources in batches, and return each one's candidates in the original order."""
        sampling = {"sampling_topk": 0, "sampling_topp": decoding.top_p, "sampling_temperature": decoding.temperature}
        options = options | {
            "beam_size": 1,
            "max_batch_size": _BATCH,
            "no_repeat_ngram_size": decoding.no_repeat_tokens,
            "suppress_sequences": [[token] for token in self._token_strings([[*self._banned_tokens, *avoid]])[0]],
            **(sampling if decoding.temperature else {}),
        }
        batches = [list(range(len(sources)))] if sources else []
        if self._is_chat:
            # The ban on repeats would take a longer prompt's last tokens for part of its reply.
            slack = 0 if options.get("return_alternatives") or decoding.no_repeat_tokens else _SLACK_TOKENS
            batches = of_like_length(list(map(len, sources)), slack)
        replies: dict[int, list[Tokens]] = {}
        for numbers in batches:
            decoded = self._decode(
                self._token_strings([sources[n] for n in numbers]), numbers, decoding, watch, options
            )
            replies |= zip(numbers, decoded, strict=True)
        return [replies[number] for number in range(len(sources))]

    def _decode(
        self,
        sources: list[list[str]],
        numbers: list[int],
        decoding: Decoding,
        watch: StepCallback | None,
        options: Options,
    ) -> list[list[Tokens]]:
        """Decode one batch. `numbers` are the sources' original indices, which are passed to `watch`."""
        so_far: list[Tokens] = [[] for _ in sources]
        end = self._tokenizer.eos_token_id

        def step(result: ctranslate2.GenerationStepResult) -> bool:
            if result.token_id != end:
                so_far[result.batch_id].append(result.token_id)
            return bool(watch and watch(numbers[result.batch_id], so_far[result.batch_id], result.is_last))

        options = options | {"callback": watch and step}
        shortest = decoding.min_tokens
        longest = decoding.max_tokens
        try:
            if self._is_chat:
                options |= {"include_prompt_in_result": False, "end_token": [end]}
                if options.get("return_alternatives"):  # in this mode the lengths include the prompt's tokens
                    shortest += len(sources[0]) - 1
                    longest += len(sources[0]) - 1
                shared = len(self._start)
                if shared and all(source[:shared] == self._start for source in sources):
                    options["static_prompt"] = self._start
                    sources = [source[shared:] for source in sources]
                results = self._model.generate_batch(sources, min_length=shortest, max_length=longest, **options)
                return [result.sequences_ids for result in results]
            results = self._model.translate_batch(
                sources, min_decoding_length=shortest, max_decoding_length=longest, max_input_length=0, **options
            )
            return [list(map(self._tokenizer.convert_tokens_to_ids, result.hypotheses)) for result in results]
        finally:
            # The model's thread releases `step` a little later. If `step` held the last reference to this engine
            # (through `watch`), the thread would destroy its own pool, which aborts the process.
            watch = None

    def _token_strings(self, rows: Sequence[Tokens]) -> list[list[str]]:
        return [self._tokenizer.convert_ids_to_tokens(row) for row in rows]
