"""`reg.load`, and the bot and the replies that it gives."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from reg.attributes.emotions import Emotion, parse_emotion
from reg.attributes.levels import parse_request
from reg.config.loading import flatten
from reg.errors import InputError
from reg.generation.tasks import SamplingParams
from reg.generation.writers.endpoint import Endpoint
from reg.messages import dialogue_to_answer, parse_messages, salvaged_dialogue
from reg.ready.cache import open_run
from reg.reply.pipeline import Answer, ReplyPipeline
from reg.reply.turn import ReplyRequest
from reg.retrieval.filters import Where, check_columns, parse_where
from reg.runtime.storage import PathLike
from reg.search.places import parse_search_source

Messages = Iterable[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    attributes: dict[str, str]
    """The four levels that steered the reply: the requested ones, and the planner's for the rest."""
    emotion: dict[str, float] = field(default_factory=dict)
    """Likewise its valence, arousal and dominance. A run without affect plans none."""
    exemplars: list[dict[str, Any]]
    """Best first, each with conversation_id, turn, score, the four levels, context, reply and any kept column."""
    exemplars_read: bool = False
    """Whether the writer was shown them. The ready-made run reads only one that is close to the dialogue."""
    crisis: bool = False
    """Someone may be in danger. `text` is a fixed reply, and nothing steered it."""
    risk: str | None = None
    """The kind of crisis: self_harm, medical, abuse or harm_to_others."""
    degraded: bool = False
    """A search failed or found nothing or, in the service, a shard of the index did not answer."""
    withheld: bool = False
    """The written reply looked harmful or went beyond its sources, and `text` is a fixed one."""
    query: str | None = None
    """What was searched for, if anything."""
    sources: list[dict[str, Any]] = field(default_factory=list)
    """The passages that the reply was written from, each with title, url and passage."""

    @classmethod
    def of(cls, answer: Answer) -> Self:
        completion = answer.completions[0]
        return cls(text=completion.text, withheld=completion.withheld, **answer.draft.explanation())


class Bot:
    """A loaded run. Made by `reg.load`."""

    def __init__(self, pipeline: ReplyPipeline) -> None:
        self._pipeline = pipeline

    def reply(
        self,
        messages: Messages,
        attributes: Mapping[str, str] | None = None,
        *,
        emotion: Emotion | None = None,
        seed: int | None = None,
        search: PathLike | None = None,
        where: Mapping[str, Any] | None = None,
    ) -> Reply:
        """Answer a dialogue that ends with the user. The planner chooses what `attributes` and `emotion` leave out.

        `emotion` is a name such as "calm", or any of valence, arousal and dominance, from 0 to 1.
        `seed` makes a sampled reply repeatable. Greedy decoding, the default, needs none.
        `search` is as for `load`, and holds for this call. `where` is as for `retrieve`.
        """
        return self.replies([messages], attributes, emotion=emotion, seed=seed, search=search, where=where)[0]

    def replies(
        self,
        dialogues: Iterable[Messages],
        attributes: Mapping[str, str] | None = None,
        *,
        emotion: Emotion | None = None,
        seed: int | None = None,
        search: PathLike | None = None,
        where: Mapping[str, Any] | None = None,
    ) -> list[Reply]:
        """`reply` for many dialogues, in batches."""
        self._pipeline.run.check_can_reply(self._pipeline.writer is not None)

        def request_for(messages: Messages) -> ReplyRequest:
            messages = list(messages) if isinstance(messages, Iterator) else messages
            try:
                steering, place = {**parse_request(attributes), **parse_emotion(emotion)}, parse_search_source(search)
                conditions = self._conditions(where)
                if not isinstance(seed, int | None):
                    raise InputError("seed must be a whole number")
                dialogue, instructions = dialogue_to_answer(parse_messages(messages))
            except InputError:
                # Someone at risk gets their answer, whatever else is wrong with the call.
                dialogue = salvaged_dialogue(messages)
                [verdict] = self._pipeline.screen([dialogue])
                if not verdict.risk:
                    raise
                return ReplyRequest(dialogue, verdict=verdict)
            return ReplyRequest(
                dialogue,
                steering,
                (SamplingParams(seed=seed, instructions=instructions),),
                where=conditions,
                search=place,
            )

        return [Reply.of(answer) for answer in self._pipeline.answer([request_for(one) for one in dialogues])]

    def retrieve(
        self,
        messages: Messages,
        k: int = 5,
        where: Mapping[str, Any] | None = None,
        *,
        attributes: Mapping[str, str] | None = None,
    ) -> list[dict[str, Any]]:
        """Return the best `k` exemplars for a dialogue, as in `Reply.exemplars`. Someone at risk gets none.

        `where` filters by the columns that the index keeps, as in {"tenant": "a"}. A list allows any of its values.
        """
        if not isinstance(k, int) or k < 1:
            raise InputError("k must be a whole number from 1")
        dialogue, _ = dialogue_to_answer(parse_messages(messages))
        request = ReplyRequest(dialogue, parse_request(attributes), (), exemplars=k, where=self._conditions(where))
        return self._pipeline.answer([request])[0].draft.exemplars

    def _conditions(self, where: Mapping[str, Any] | None) -> Where:
        if conditions := parse_where(where):
            check_columns(conditions, self._pipeline.index.kept_columns)
        return conditions


def load(
    run: PathLike | None = None,
    *,
    model: str | None = None,
    decoding: Mapping[str, Any] | None = None,
    llm_url: str | None = None,
    llm_model: str | None = None,
    crisis: Mapping[str, Any] | None = None,
    crisis_message: str | None = None,
    check: Mapping[str, Any] | None = None,
    search: PathLike | None = None,
) -> Bot:
    """Open a run's folder or URI, with no Ray. `decoding`, `crisis` and `check` override those config sections.

    With no run, it is the ready-made one, whose models are downloaded on first use. `model` names another chat model
    for it. With `llm_url` and `llm_model`, that OpenAI-compatible server writes the replies. With `search`,
    replies look facts up in that folder or JSON Lines file, or at that SearXNG address. Nothing else uses the network.
    """
    llm = Endpoint.parse(llm_url, llm_model)
    opened = open_run(run, model, needs_generator=llm is None)
    overrides = flatten({"decoding": decoding or {}, "crisis": crisis or {}, "check": check or {}})
    config = opened.reply_config(overrides | ({} if crisis_message is None else {"crisis.message": crisis_message}))
    return Bot(ReplyPipeline(opened, config, llm, parse_search_source(search)))
