"""The frozen model that plays the user, and the training of one on a corpus's speaker turns."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reg.config.replying import Decoding
from reg.config.training import Prompt
from reg.errors import InputError
from reg.generation.chat_prompt import ChatPrompts
from reg.generation.engines.base import Engine
from reg.generation.engines.ctranslate2_engine import CTranslate2Engine, convert
from reg.generation.engines.torch_engine import TorchEngine
from reg.generation.generator import Generator, load_prompts
from reg.messages import Dialogue
from reg.run.layout import Layout
from reg.runtime.parts import part
from reg.runtime.storage import Location
from reg.runtime.workers import WorkerPool
from reg.training.data.batches import Round
from reg.training.data.stream import STRIP_PAIRS, Stream
from reg.training.objectives.base import Example
from reg.training.objectives.likelihood import Likelihood
from reg.training.tuning.job import TuningJob
from reg.training.tuning.rewarding import critic_stage

_PROMPT = Prompt(context_tokens=128)


class Interlocutor:
    """Answers replies as the user would. It decodes greedily, so that a reply's reward is deterministic."""

    def __init__(self, folder: Location, max_tokens: int, device: str = "cpu") -> None:
        self._prompts = load_prompts(folder, _PROMPT)
        self._decoding = Decoding(min_tokens=1, max_tokens=max_tokens)
        self._engine: Engine
        if device == "cpu" and not isinstance(self._prompts, ChatPrompts):
            self._engine = CTranslate2Engine(Layout(folder).ctranslate2, self._prompts, device)
        else:
            self._engine = TorchEngine(Generator.load(folder).to(device), self._prompts)

    def __call__(self, dialogues: Sequence[Dialogue], replies: Sequence[str]) -> list[str]:
        sources = [self._prompts.for_simulated_user(*case) for case in zip(dialogues, replies, strict=True)]
        return list(map(self._prompts.text, self._engine.generate(sources, self._decoding)))


def train_interlocutor(job: TuningJob) -> Location:
    """Train an interlocutor on the corpus's user turns, and return its folder.

    It starts from the run's generator, which has already learnt the corpus's language.
    """
    stage = critic_stage(job)
    start = job.workspace / "interlocutor/start"
    pairs = job.workspace / "interlocutor/pairs"
    job.run_once("interlocutor-start", partial(Layout(job.start).generator.copy_to, Layout(start).generator))
    select = partial(_store_answered_pairs, job.workspace / "tagged", pairs)
    sizes = job.run_once("speakers", lambda: job.executor.call(select, WorkerPool(1, threads=1)))

    def write(batches: Round) -> None:
        examples = partial(_SpeakerExamples, Layout(start).generator)
        stream = Stream(pairs, sizes[:-1], job.config.seed)
        batches.write("Preparing", examples, stream, 0, part(pairs, len(sizes) - 1), job.executor, job.allocate())

    folder = Layout(job.train("interlocutor", stage, partial(Likelihood, config=stage), write)).generator
    job.run_once(
        "interlocutor-converted",
        lambda: job.executor.call(partial(convert, folder, Layout(folder).ctranslate2), WorkerPool(1, 1)),
    )
    return folder


def _store_answered_pairs(tagged: Location, out: Location) -> list[int]:
    """Store the pairs in whose context the user answers a reply. Return the parts' sizes, with validation last."""
    sizes: list[int] = []
    for file in tagged.children():
        pairs = file.read_table(columns=["turn", "context"])
        if pairs := pairs.filter(pc.greater(pc.list_value_length(pairs["context"]), 2)):
            part(out, len(sizes)).write_table(pairs, row_group_size=STRIP_PAIRS)
            sizes.append(len(pairs))
    if len(sizes) < 2 or not pairs:
        raise InputError(
            "too few conversations go on after a first reply, so no interlocutor can learn from them; "
            "name a chat model with reward.interlocutor=…, and a new --out"
        )
    return sizes


class _SpeakerExamples:
    """Builds examples whose target is the user's answer to the last reply in the context."""

    def __init__(self, generator: Location) -> None:
        self._prompts = load_prompts(generator, _PROMPT)

    def __call__(self, pairs: pa.Table, random: np.random.Generator) -> list[Example]:
        return [
            {
                "source": self._prompts.for_simulated_user(earlier, reply["content"]),
                "target": self._prompts.target(answer["content"]),
            }
            for *earlier, reply, answer in pairs["context"].to_pylist()
        ]
