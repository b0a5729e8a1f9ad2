"""The one reply path: crisis screen, plan, exemplars, search, prompt, reply."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from reg.attributes.emotions import DIMENSIONS, Emotion, parse_emotion, to_points, to_values
from reg.attributes.levels import parse_request, to_codes, to_names
from reg.attributes.planner import Planner
from reg.config import Config
from reg.corpus.pairs import Dialogue, awaiting_reply, parse_messages
from reg.errors import InputError
from reg.generation.endpoint import Endpoint
from reg.generation.jobs import Draft, Job, Request, Wishes, Writer
from reg.generation.llm import LlmWriter
from reg.generation.local import LocalWriter
from reg.pretrained import best_device
from reg.retrieval import scoring
from reg.retrieval.encoder import Encoder
from reg.retrieval.index import Excluded, Finder, Index
from reg.run import Run
from reg.safety.screen import Screen
from reg.search.grounding import Grounder, settled
from reg.search.places import Place, parse_place
from reg.storage import PathLike

Messages = Iterable[Mapping[str, Any]]
BATCH = 256


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    attributes: dict[str, str]
    """The four levels that steered the reply: the requested ones, and the planner's for the rest."""
    emotion: dict[str, float] = field(default_factory=dict)
    """Likewise its valence, arousal and dominance. A run without affect plans none."""
    exemplars: list[dict[str, Any]]
    """Best first, each with conversation_id, turn, score, the four levels, context and reply."""
    crisis: bool = False
    """The message shows signs of suicide or self-harm. `text` is the crisis message, and nothing steered it."""
    degraded: bool = False
    """A search failed or found nothing or, in the service, a shard of the index did not answer."""
    query: str | None = None
    """What was searched for, if anything."""
    sources: list[dict[str, Any]] = field(default_factory=list)
    """The passages that the reply was written from, each with title, url and passage."""


class Replier:
    """The path's steps, for the commands and the service. Users of the library get them through `Bot`."""

    def __init__(
        self,
        run: Run,
        config: Config | None = None,
        llm: Endpoint | None = None,
        search: Place | None = None,
        *,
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
        self._int8, self._in_bulk, self._llm = int8, in_bulk, LlmWriter(llm, self.config) if llm else None
        self.writer: Writer | None = self._llm or (self._local if run.has_generator else None)
        self.search = search
        if search:
            self.grounder.provider(search)  # so that bad documents are refused now

    @cached_property
    def _local(self) -> LocalWriter:
        return LocalWriter(self.run.folder, self.config, self.device, self.encoder, self._in_bulk)

    @cached_property
    def grounder(self) -> Grounder:
        """A generator that has learnt to write queries does so even for an LLM, which saves a round trip."""
        self.run.check_can_search(self._llm is not None)
        encoder = Encoder.load(self.run.folder / "topic-encoder", self._int8).to(self.device)
        asker = self._llm if self._llm and not self.run.was_tuned("search") else self._local
        return Grounder(self.config, encoder, asker, (self.config.llm if self._llm else self.config.search).passages)

    @cached_property
    def index(self) -> Index:
        self.run, index = Index.load(self.run)
        return index

    @cached_property
    def _screen(self) -> Screen:
        return Screen(threads=torch.get_num_threads())

    def check(self, request: Request) -> None:
        self.run.check_request(request, self._llm is not None)

    def answer(
        self,
        dialogues: Sequence[Dialogue],
        request: Request,
        exclude: Sequence[Excluded],
        wishes: Sequence[Wishes],
        search: Place | None = None,
    ) -> list[Reply]:
        self.check(request)

        def reply_to(rows: list[int]) -> list[Reply]:
            drafts = self.draft([dialogues[row] for row in rows], [request] * len(rows), [exclude[row] for row in rows])
            return self.write([one.result() for one in self.ground(drafts, search)], [wishes[row] for row in rows])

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
        requests: Sequence[Request],
        exclude: Sequence[Excluded],
        counts: Sequence[int | None] | None = None,
    ) -> list[Draft]:
        """`exclude` names each dialogue's own conversation, in case the index holds it; `counts`, its exemplars."""
        wanted = [count or max(self.config.prompt.exemplars, 1) for count in counts or [None] * len(dialogues)]
        vectors = self.encoder.embed(dialogues)
        plan = self.planner.plan(dialogues, vectors, to_codes(requests), to_points(requests))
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
                to_values(emotion) | {name: request[name] for name in DIMENSIONS if name in request},
                tuple(mood.tolist()),
            )
            for dialogue, levels, emotion, mood, request, own, count in zip(
                dialogues, plan.levels, plan.emotion, plan.mood, requests, found, wanted, strict=True
            )
        ]

    def ground(self, drafts: Sequence[Draft], search: Place | None = None) -> list[Future[Draft]]:
        """Only for dialogues that have passed the crisis screen. With nowhere to search, it changes nothing."""
        if drafts and (place := search or self.search):
            return self.grounder.start(drafts, self.grounder.provider(place))
        return list(map(settled, drafts))

    def write(self, drafts: Sequence[Draft], wishes: Sequence[Wishes]) -> list[Reply]:
        assert self.writer
        jobs = [Job(draft, own) for draft, own in zip(drafts, wishes, strict=True)]
        try:
            self.writer.start(jobs)
            return [Reply(text=job.future.result().text, **job.draft.behind()) for job in jobs]
        finally:
            for job in jobs:
                job.future.cancel()  # after one failure or an interrupt, the rest need not be sent


class Bot:
    """A loaded run. Made by `reg.load`."""

    def __init__(self, replier: Replier) -> None:
        self._replier = replier

    def reply(
        self,
        messages: Messages,
        attributes: Mapping[str, str] | None = None,
        *,
        emotion: Emotion | None = None,
        seed: int | None = None,
        search: PathLike | None = None,
    ) -> Reply:
        """Answer a dialogue that ends with the user. The planner chooses what `attributes` and `emotion` leave out.

        `emotion` is a name such as "calm", or any of valence, arousal and dominance, from 0 to 1.
        `seed` makes a sampled reply repeatable. Greedy decoding, the default, needs none.
        `search` is as for `load`, and holds for this call.
        """
        return self.replies([messages], attributes, emotion=emotion, seed=seed, search=search)[0]

    def replies(
        self,
        dialogues: Iterable[Messages],
        attributes: Mapping[str, str] | None = None,
        *,
        emotion: Emotion | None = None,
        seed: int | None = None,
        search: PathLike | None = None,
    ) -> list[Reply]:
        """`reply` for many dialogues, in batches."""
        request, place = {**parse_request(attributes), **parse_emotion(emotion)}, parse_place(search)
        parsed = [awaiting_reply(parse_messages(one)) for one in dialogues]
        if not isinstance(seed, int | None):
            raise InputError("seed must be a whole number")
        replies = []
        for start in range(0, len(parsed), BATCH):
            batch, instructions = zip(*parsed[start : start + BATCH], strict=True)
            wishes = [Wishes(seed=seed, instructions=own) for own in instructions]
            replies += self._replier.answer(batch, request, [()] * len(batch), wishes, place)
        return replies


def load(
    run: PathLike,
    *,
    decoding: Mapping[str, Any] | None = None,
    llm_url: str | None = None,
    llm_model: str | None = None,
    crisis_message: str | None = None,
    search: PathLike | None = None,
) -> Bot:
    """Open a run's folder or URI, with no Ray. `decoding` overrides that section of its config.

    With `llm_url` and `llm_model`, that OpenAI-compatible server writes the replies. With `search`, replies look
    facts up in that folder or JSON Lines file, or at that SearXNG address. Nothing else uses the network.
    """
    opened, llm = Run.open(run), Endpoint.parse(llm_url, llm_model)
    overrides = {f"decoding.{key}": value for key, value in (decoding or {}).items()}
    config = opened.config_with(overrides | ({} if crisis_message is None else {"crisis.message": crisis_message}))
    opened.check_can_reply(llm is not None)
    return Bot(Replier(opened, config, llm, parse_place(search)))
