"""The one reply path: dialogue, plan, exemplars, prompt, reply."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from reg.attributes.levels import parse_request, to_codes, to_names
from reg.attributes.planner import Planner
from reg.config import Decoding, validated
from reg.corpus.pairs import Dialogue, parse_dialogue
from reg.errors import InputError
from reg.generation.engines import CTranslate2Engine, Engine, TorchEngine
from reg.generation.generator import load_tokenizer
from reg.generation.prompt import PromptBuilder
from reg.pretrained import best_device
from reg.retrieval import scoring
from reg.retrieval.encoder import Encoder
from reg.retrieval.index import Excluded, Index, Shard
from reg.run import Run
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


@dataclass(frozen=True)
class Draft:
    """Everything about a reply but its words."""

    attributes: dict[str, str]
    exemplars: list[dict[str, Any]]
    source: list[int]


class Replier:
    """The path's steps, for the commands. Users of the library get them through `Bot`."""

    def __init__(self, run: Run, decoding: Mapping[str, Any] | None = None, device: str | None = None) -> None:
        self.run, self.config, self.device = run, run.manifest.config, device or best_device()
        self.decoding = validated(Decoding, self.config.decoding.model_dump() | dict(decoding or {}))
        self.encoder = Encoder.load(run.folder / "retriever").to(self.device)
        self.planner = Planner.load(run.folder / "planner")
        self.index = Index(map(Shard.load, run.shards))
        self.prompts = PromptBuilder(load_tokenizer(run.folder / "generator"), self.config.prompt)
        self.engine: Engine = (
            self._torch
            if self.decoding.engine == "torch"
            else CTranslate2Engine(run.folder / "ctranslate2", self.prompts, self.device)
        )

    @cached_property
    def _torch(self) -> TorchEngine:
        return TorchEngine(self.run.folder / "generator", self.prompts, self.device)

    def draft(
        self, dialogues: Sequence[Dialogue], requests: Sequence[Mapping[str, str]], exclude: Sequence[Excluded]
    ) -> list[Draft]:
        """`exclude` names each dialogue's own conversation, in case the index holds it."""
        vectors = self.encoder.embed(dialogues)
        plan = self.planner.plan(dialogues, vectors, to_codes(requests))
        queries = scoring.queries(self.encoder, vectors, scoring.steering(plan, self.config.retriever, strict=True))
        count = self.config.prompt.exemplars
        found = self.index.search(queries, max(count, 1), exclude)
        drafts = []
        for dialogue, levels, requested, hits in zip(dialogues, plan.levels, plan.requested, found, strict=True):
            exemplars = [hit.exemplar() for hit in hits]
            source = self.prompts.source(dialogue, levels, requested, [e["reply"] for e in exemplars[:count]])
            drafts.append(Draft(to_names(levels), exemplars, source))
        return drafts

    def write(self, drafts: Sequence[Draft], seed: int | None = None) -> list[Reply]:
        sources = [draft.source for draft in drafts]
        if seed is not None and self.decoding.temperature:
            written = [self._torch.sample(source, self.decoding, seed) for source in sources]
        else:
            written = self.engine.generate(sources, self.decoding)
        return [
            Reply(text=self.prompts.text(tokens), attributes=draft.attributes, exemplars=draft.exemplars)
            for draft, tokens in zip(drafts, written, strict=True)
        ]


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
        request, parsed = parse_request(attributes), [parse_dialogue(messages) for messages in dialogues]
        if not isinstance(seed, int | None):
            raise InputError("seed must be a whole number")
        replies = []
        for start in range(0, len(parsed), BATCH):
            batch = parsed[start : start + BATCH]
            replies += self._replier.write(self._replier.draft(batch, [request] * len(batch), [()] * len(batch)), seed)
        return replies


def load(run: PathLike, *, decoding: Mapping[str, Any] | None = None) -> Bot:
    """Open a run's folder or URI, with no network and no Ray. `decoding` overrides that section of its config."""
    return Bot(Replier(Run.open(run), decoding))
