"""`reg tune RUN intention` (Su et al. 2021): the reward is a property of what an interlocutor answers to our reply."""

import math
import pkgutil
import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reg.attributes.affect import AffectModel
from reg.config.emotions import NAMED
from reg.config.schema import Config
from reg.config.tuning import Reward
from reg.errors import InputError, JobError
from reg.generation.generator import Generator
from reg.run.layout import Layout
from reg.run.run import Run
from reg.runtime.pretrained import licence_of
from reg.runtime.storage import Location
from reg.training.objectives.base import Batch
from reg.training.objectives.guards import phrases_in
from reg.training.objectives.reward import Critic
from reg.training.tuning.interlocutor import Interlocutor, train_interlocutor
from reg.training.tuning.job import TuningJob, TuningMethod
from reg.training.tuning.rewarding import tune_by_reward

RewardFunction = Callable[[Sequence[str], Sequence[str]], Sequence[float]]
"""Maps the generator's replies and the interlocutor's answers to a reward for each."""
_CHOICES = f"length, words, an emotion ({', '.join(NAMED)}), or your own function as module:name"


def reward_function(intention: str, words: Sequence[str], home: Path) -> RewardFunction:
    """Return the reward function that `intention` names. A user's module is also looked for in `home`."""
    if (name := intention.lower()) == "length":
        return lambda replies, answers: [len(answer.split()) for answer in answers]
    if name == "words":  # a word that the answer repeats from the reply earns nothing
        return lambda replies, answers: [
            len(phrases_in(words, answer) - phrases_in(words, reply))
            for reply, answer in zip(replies, answers, strict=True)
        ]
    if name in NAMED:
        affect_model = AffectModel(threads=torch.get_num_threads())
        return lambda replies, answers: (1 - np.linalg.norm(affect_model(answers) - NAMED[name], axis=1)).tolist()
    if not {":", "."} & set(intention):
        raise InputError(f"unknown intention {intention!r}: use {_CHOICES}")
    sys.path.append(str(home))
    try:
        function = pkgutil.resolve_name(intention)
    except Exception as error:
        raise InputError(
            f"intention={intention}: cannot import it ({error}); give module:name, on every node"
        ) from None
    return lambda replies, answers: [_call_user_reward(intention, function, answer) for answer in answers]


def _call_user_reward(name: str, function: Any, answer: str) -> float:
    """Return the user's reward for an answer. Errors are reported by type, as their text may quote the answer."""
    advice = "it must take any text, an empty one too, and return a finite number"
    try:
        value = float(function(answer))
    except Exception as error:
        raise JobError(f"the reward {name} failed with {type(error).__name__}; {advice}") from None
    if not math.isfinite(value):
        raise JobError(f"the reward {name} returned {value}; {advice}")
    return value


class InterlocutorCritic(Critic):
    """Rewards each reply by the answers that the interlocutors give to it, on average."""

    place: Tensor

    def __init__(self, folders: Sequence[Location], make_reward: Callable[[], RewardFunction], config: Reward) -> None:
        super().__init__()
        self._folders = folders
        self._make_reward = make_reward
        self._max_tokens = config.max_tokens
        self.register_buffer("place", torch.zeros(0))  # an empty buffer that shows which device the loop chose

    @cached_property
    def _interlocutors_and_reward(self) -> tuple[list[Interlocutor], RewardFunction]:
        device = str(self.place.device)
        return [Interlocutor(folder, self._max_tokens, device) for folder in self._folders], self._make_reward()

    def forward(self, rows: Batch, replies: Sequence[str]) -> tuple[Tensor, dict[str, Tensor]]:
        interlocutors, reward = self._interlocutors_and_reward
        dialogues = [row["dialogue"] for row in rows for _ in range(len(replies) // len(rows))]
        rewards = [reward(replies, interlocutor(dialogues, replies)) for interlocutor in interlocutors]
        return torch.tensor(rewards, dtype=torch.float32).mean(dim=0).view(len(rows), -1), {}


class Intention(TuningMethod):
    """Rewards the generator for replies that draw the intended kind of answer."""

    def __init__(self, run: Run, config: Config) -> None:
        super().__init__(run, config)
        if not config.intention:
            raise InputError(f"no intention; add intention=… with {_CHOICES}")
        if (config.intention.lower() == "words") != any(map(str.strip, config.reward.words)):
            raise InputError("intention=words and a list such as reward.words=[thanks,thank you] go together")
        self._make_reward = partial(reward_function, config.intention, config.reward.words, Path.cwd())
        try:
            self._make_reward()(["How are you?"], ["I am fine, thank you."])
        except JobError as error:
            raise InputError(str(error)) from None

        names = filter(None, (config.reward.interlocutor, *config.reward.more_interlocutors))
        self._interlocutors = list(map(self._find, names))

    def _find(self, name: str) -> Location | Generator:
        layout = Layout(Location.of(name))
        if layout.manifest.exists():
            if not layout.interlocutor.files():
                raise InputError(f"reward.interlocutor: the run {name} has none; give one that trained its own")
            return layout.interlocutor
        generator = Generator.pretrained("reward.interlocutor", name, self.config.seed)
        if not generator.is_chat:
            raise InputError(f"reward.interlocutor: {name} is no chat model; leave it out to have one trained")
        self.terms[f"{name}, as interlocutor"] = licence_of(name)
        return generator

    def apply(self, job: TuningJob) -> list[str]:
        job.prepare()
        folders = [job.workspace / f"interlocutor-{number}" for number in range(len(self._interlocutors))]
        for interlocutor, folder in zip(self._interlocutors, folders, strict=True):
            job.run_once(folder.name, partial(_store, interlocutor, folder))
        if not self.config.reward.interlocutor:
            job.interlocutor = train_interlocutor(job)
            folders.append(job.interlocutor)
        lines = tune_by_reward(job, partial(InterlocutorCritic, folders, self._make_reward, self.config.reward))
        return [*lines, "This run steers the people who talk to it. Tell them so."]


def _store(interlocutor: Location | Generator, folder: Location) -> None:
    if isinstance(interlocutor, Location):
        return interlocutor.copy_to(folder)
    with folder.uploaded() as path:
        interlocutor.save(path)
