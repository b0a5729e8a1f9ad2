"""The one reply path: crisis screen, plan, exemplars, prompt, reply."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from reg.attributes.levels import parse_request, to_codes, to_names
from reg.attributes.planner import Planner
from reg.config import Config
from reg.corpus.pairs import Dialogue, awaiting_reply, parse_messages
from reg.errors import InputError
from reg.generation.endpoint import Endpoint
from reg.generation.jobs import Draft, Job, Wishes, Writer
from reg.generation.llm import LlmWriter
from reg.generation.local import LocalWriter
from reg.pretrained import best_device
from reg.retrieval import scoring
from reg.retrieval.encoder import Encoder
from reg.retrieval.index import Excluded, Finder, Index
from reg.run import Run
from reg.safety.screen import Screen
from reg.storage import PathLike

Messages = Iterable[Mapping[str, Any]]
BATCH = 256


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    attributes: dict[str, str]
    """The four levels that steered the reply: the requested ones, and the planner's for the rest."""
    exemplars: list[dict[str, Any]]
    """Best first, each with conversation_id, turn, score, the four levels, context and reply."""
    crisis: bool = False
    """The message shows signs of suicide or self-harm. `text` is the crisis message, and nothing steered it."""
    degraded: bool = False
    """A shard of the index did not answer, so the exemplars may not be the best. Only the service has this."""


class Replier:
    """The path's steps, for the commands and the service. Users of the library get them through `Bot`."""

    def __init__(
        self,
        run: Run,
        config: Config | None = None,
        llm: Endpoint | None = None,
        device: str | None = None,
        shards: Finder | None = None,
        in_bulk: bool = False,
    ) -> None:
        """`shards` stands in for the index, which is then never loaded. `in_bulk` favours throughput over latency."""
        self.run, self.config, self.device = run, config or run.manifest.config, device or best_device()
        self._finder = shards or self.index
        int8 = self.device == "cpu" and self.config.decoding.engine == "ctranslate2"
        self.encoder = Encoder.load(run.folder / "retriever", int8).to(self.device)
        self.planner = Planner.load(run.folder / "planner")
        self.writer: Writer | None = None
        if llm:
            self.writer = LlmWriter(llm, self.config)
        elif run.has_generator:
            self.writer = LocalWriter(run.folder, self.config, self.device, self.encoder, in_bulk)

    @cached_property
    def index(self) -> Index:
        self.run, index = Index.load(self.run)
        return index

    @cached_property
    def _screen(self) -> Screen:
        return Screen(threads=torch.get_num_threads())

    def answer(
        self,
        dialogues: Sequence[Dialogue],
        request: Mapping[str, str],
        exclude: Sequence[Excluded],
        wishes: Sequence[Wishes],
    ) -> list[Reply]:
        def reply_to(rows: list[int]) -> list[Reply]:
            drafts = self.draft([dialogues[row] for row in rows], [request] * len(rows), [exclude[row] for row in rows])
            return self.write(drafts, [wishes[row] for row in rows])

        return self.screened(dialogues, reply_to)

    def screened(self, dialogues: Sequence[Dialogue], reply_to: Callable[[list[int]], list[Reply]]) -> list[Reply]:
        """`reply_to` gets the numbers of the dialogues that pass. The others get the crisis message."""
        passed = [row for row, caught in enumerate(self._screen(dialogues)) if not caught]
        replies = dict(zip(passed, reply_to(passed) if passed else [], strict=True))
        return [
            replies.get(row) or Reply(text=self.config.crisis.message, attributes={}, exemplars=[], crisis=True)
            for row in range(len(dialogues))
        ]

    def draft(
        self,
        dialogues: Sequence[Dialogue],
        requests: Sequence[Mapping[str, str]],
        exclude: Sequence[Excluded],
        counts: Sequence[int | None] | None = None,
    ) -> list[Draft]:
        """`exclude` names each dialogue's own conversation, in case the index holds it; `counts`, its exemplars."""
        wanted = [count or max(self.config.prompt.exemplars, 1) for count in counts or [None] * len(dialogues)]
        vectors = self.encoder.embed(dialogues)
        plan = self.planner.plan(dialogues, vectors, to_codes(requests))
        steering = scoring.steering(plan, self.config.retriever, strict=True)
        queries = scoring.queries(self.encoder, vectors, steering, self.config.retriever)
        neighbours = self.config.rerank.exemplars if self.config.decoding.candidates > 1 else 0
        found, degraded = self._finder.find(queries, max(*wanted, neighbours), exclude)
        return [
            Draft(
                dialogue,
                to_names(levels),
                frozenset(request),
                [one.exemplar for one in own[:count]],
                degraded,
                tuple(one.exemplar["reply"] for one in own[:neighbours]),
            )
            for dialogue, levels, request, own, count in zip(
                dialogues, plan.levels, requests, found, wanted, strict=True
            )
        ]

    def write(self, drafts: Sequence[Draft], wishes: Sequence[Wishes]) -> list[Reply]:
        assert self.writer
        jobs = [Job(draft, own) for draft, own in zip(drafts, wishes, strict=True)]
        try:
            self.writer.start(jobs)
            return [
                Reply(text=job.future.result().text, attributes=job.draft.attributes, exemplars=job.draft.exemplars)
                for job in jobs
            ]
        finally:
            for job in jobs:
                job.future.cancel()  # after one failure or an interrupt, the rest need not be sent


class Bot:
    """A loaded run. Made by `reg.load`."""

    def __init__(self, replier: Replier) -> None:
        self._replier = replier

    def reply(
        self, messages: Messages, attributes: Mapping[str, str] | None = None, *, seed: int | None = None
    ) -> Reply:
        """Answer a dialogue that ends with the user. The planner chooses the levels that `attributes` leaves out.

        `seed` makes a sampled reply repeatable. Greedy decoding, the default, needs none.
        """
        return self.replies([messages], attributes, seed=seed)[0]

    def replies(
        self, dialogues: Iterable[Messages], attributes: Mapping[str, str] | None = None, *, seed: int | None = None
    ) -> list[Reply]:
        """`reply` for many dialogues, in batches."""
        request, parsed = parse_request(attributes), [awaiting_reply(parse_messages(one)) for one in dialogues]
        if not isinstance(seed, int | None):
            raise InputError("seed must be a whole number")
        replies = []
        for start in range(0, len(parsed), BATCH):
            batch, instructions = zip(*parsed[start : start + BATCH], strict=True)
            wishes = [Wishes(seed=seed, instructions=own) for own in instructions]
            replies += self._replier.answer(batch, request, [()] * len(batch), wishes)
        return replies


def load(
    run: PathLike,
    *,
    decoding: Mapping[str, Any] | None = None,
    llm_url: str | None = None,
    llm_model: str | None = None,
    crisis_message: str | None = None,
) -> Bot:
    """Open a run's folder or URI, with no Ray. `decoding` overrides that section of its config.

    With `llm_url` and `llm_model`, that OpenAI-compatible server writes the replies. Nothing else uses the network.
    """
    opened, llm = Run.open(run), Endpoint.parse(llm_url, llm_model)
    overrides = {f"decoding.{key}": value for key, value in (decoding or {}).items()}
    config = opened.config_with(overrides | ({} if crisis_message is None else {"crisis.message": crisis_message}))
    opened.check_can_reply(llm is not None)
    return Bot(Replier(opened, config, llm))
