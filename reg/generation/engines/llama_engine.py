"""The ready-made run's engine, llama.cpp. It remembers what it has read, so a chat's turn costs only its new words."""

import random
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from pathlib import Path
from typing import Any, Self

import torch
import xllamacpp

from reg.config.replying import Decoding
from reg.errors import InputError, JobError
from reg.generation.engines.base import StepCallback, Tokens
from reg.generation.prompt import PromptBuilder
from reg.run.layout import GGUF_MODEL
from reg.runtime.storage import Location

_SLOTS = 4
"""This many replies are written at once."""
_SLOT_TOKENS = 2048
"""The most tokens in a prompt and its reply."""
_MOST_PROMPT_TOKENS = _SLOT_TOKENS - 128
_IDLE_CHATS_MIB = 192
"""The memory for chats that have lost their slot. One of ten turns takes about 25 MiB."""
_FORCING_BIAS = 1e4


class LlamaEngine:
    """Decodes and scores with a GGUF model."""

    def __init__(self, folder: Location, prompts: PromptBuilder) -> None:
        self._banned_tokens = prompts.banned_tokens
        self._end = prompts.tokenizer.eos_token_id
        self._seed: int | None = None
        self._watching = threading.Lock()
        with folder.downloaded() as path:
            self._server = _load(path)

    def remember(self, start: Tokens) -> None:
        """Read the start of the prompts to come, so that the first reply need not wait for it."""
        self._request(start, {"n_predict": 1}, lambda _: False)

    def seeded(self, seed: int) -> Self:
        """Return a copy of this engine whose samples depend only on the seed and the source."""
        other = copy(self)
        other._seed = seed
        return other

    def refusal(self, source: Tokens) -> InputError | None:
        """Return the error for a prompt that leaves no room for a reply."""
        if len(source) <= _MOST_PROMPT_TOKENS:
            return None
        return InputError(f"the prompt has {len(source):,} tokens, of {_MOST_PROMPT_TOKENS:,}; lower search.passages")

    def generate(
        self,
        sources: Sequence[Tokens],
        decoding: Decoding,
        watch: StepCallback | None = None,
        avoid: Sequence[int] = (),
    ) -> list[Tokens]:
        def write(number: int) -> Tokens:
            def on_step(reply: Tokens, has_ended: bool) -> bool:
                with self._watching:
                    return bool(watch and watch(number, reply, has_ended))

            return self._write(sources[number], decoding, avoid, self._random(sources[number]), on_step=on_step)

        with ThreadPoolExecutor(_SLOTS) as pool:
            return list(pool.map(write, range(len(sources))))

    def propose(self, sources: Sequence[Tokens], decoding: Decoding, avoid: Sequence[int] = ()) -> list[list[Tokens]]:
        def candidates(source: Tokens) -> list[Tokens]:
            """Write one after another, since in other slots each would have to read the prompt again."""
            rng = self._random(source)
            replies: list[Tokens] = []
            for _ in range(decoding.candidates):
                taken = [] if decoding.temperature else [(reply or [self._end])[0] for reply in replies]
                replies.append(self._write(source, decoding, avoid, rng, not_first=taken))
            return replies

        with ThreadPoolExecutor(_SLOTS) as pool:
            return list(pool.map(candidates, sources))

    def score(self, sources: Sequence[Tokens], targets: Sequence[Tokens]) -> list[float]:
        def loss(source: Tokens, target: Tokens) -> float:
            """llama.cpp scores only what it writes, so it is made to write each token in turn."""
            choices: list[dict[str, Any]] = []
            for count, token in enumerate(target):
                options = {"n_predict": 1, "n_probs": 1, "logit_bias": [[token, _FORCING_BIAS]]}
                self._request(source + target[:count], options, choices.append)
            return -sum(float(choice["logprobs"]["content"][0]["logprob"]) for choice in choices)

        return list(map(loss, sources, targets))

    def _random(self, source: Tokens) -> random.Random:
        return random.Random(None if self._seed is None else str((self._seed, source)))

    def _write(
        self,
        source: Tokens,
        decoding: Decoding,
        avoid: Sequence[int],
        rng: random.Random,
        not_first: Sequence[int] = (),
        on_step: Callable[[Tokens, bool], bool] | None = None,
    ) -> Tokens:
        """Write one reply. llama.cpp knows no minimum length or ban on repeats, so such a token is taken back."""
        reply: Tokens = []
        refused = list(not_first)
        longest = min(decoding.max_tokens, _SLOT_TOKENS - 1 - len(source))
        is_over = bool(on_step and on_step(reply, False))  # its caller may have left while it waited

        def take(choice: dict[str, Any]) -> bool:
            nonlocal is_over
            token = int(choice["text"])
            is_early = token == self._end and len(reply) < decoding.min_tokens
            if is_early or _ends_in_repeat([*reply, token], decoding.no_repeat_tokens):
                refused.append(token)
                return True
            refused.clear()
            if token != self._end:
                reply.append(token)
            has_ended = token == self._end or len(reply) == longest
            is_over = bool(on_step and on_step(reply, has_ended)) or has_ended
            return is_over and not has_ended

        while not is_over:
            options = {
                "n_predict": 1 if refused else longest - len(reply),
                "logit_bias": [[token, False] for token in (*self._banned_tokens, *avoid, *refused)],
                "temperature": decoding.temperature,
                "top_p": decoding.top_p,
                "seed": rng.getrandbits(31),
            }
            self._request(source + reply, options, take)
        return reply

    def _request(self, prompt: Tokens, options: dict[str, Any], on_token: Callable[[dict[str, Any]], Any]) -> None:
        """Pass each token that follows the prompt to `on_token`, until that returns True."""
        errors: list[Exception] = []
        has_written = False

        def on_chunk(chunk: dict[str, Any]) -> bool:
            nonlocal has_written
            try:
                if "choices" not in chunk:
                    raise JobError(f"llama.cpp failed ({chunk.get('error', chunk).get('type')})")
                [choice] = chunk["choices"]
                has_written |= bool(choice["text"])
                return bool(choice["text"] and on_token(choice))
            except Exception as error:  # the library would swallow it
                errors.append(error)
                return True

        # A prompt that is read in other pieces is rounded otherwise, which could change a seeded sample.
        request = {"prompt": prompt, "stream": True, "cache_prompt": self._seed is None}
        self._server.handle_completions(request | {"samplers": ["temperature", "top_p"]} | options, on_chunk)
        if errors or not has_written:
            raise errors[0] if errors else JobError("llama.cpp wrote nothing")


def _ends_in_repeat(tokens: Tokens, length: int) -> bool:
    starts = range(len(tokens) - length) if length else ()
    return any(tokens[start : start + length] == tokens[-length:] for start in starts)


def _load(folder: Path) -> xllamacpp.Server:
    params = xllamacpp.CommonParams()
    params.model.path = str(folder / GGUF_MODEL)
    # The weights are rearranged for the CPU as they load, so a mapped file would be in memory twice.
    params.load_mode = xllamacpp.llama_load_mode.LLAMA_LOAD_MODE_NONE
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = torch.get_num_threads()
    params.n_parallel = _SLOTS
    params.n_ctx = _SLOTS * _SLOT_TOKENS
    params.n_batch = params.n_ubatch = 128
    params.cache_type_k = params.cache_type_v = xllamacpp.ggml_type.GGML_TYPE_Q8_0
    params.cache_ram_mib = _IDLE_CHATS_MIB
    params.cache_idle_slots = params.fit_params = params.warmup = params.ui = False
    params.n_threads_http = 1
    params.verbosity = 0
    # The library insists on listening. It gets a socket in a private folder, which is then deleted.
    with tempfile.TemporaryDirectory() as private:
        params.hostnames = [f"{private}/s.sock"]
        try:
            return xllamacpp.Server(params)
        except RuntimeError:
            raise JobError(
                f"{folder}: llama.cpp cannot start; check the free memory and that TMPDIR is a short path, "
                "or copy the run again"
            ) from None
