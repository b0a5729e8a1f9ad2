"""The settings that may change whenever a finished run replies."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from reg.config.section import Inputs, Section, Share

MAX_TOKENS = 512


class Decoding(Section):
    """How the run's own generator writes replies."""

    engine: Literal["ctranslate2", "torch"] = "ctranslate2"
    """The inference engine. By default a run of GGUF files, as the ready-made one is, uses llama.cpp instead."""
    candidates: int = Field(default=1, ge=1, le=32)
    """How many replies to generate. With several, `rerank` picks the best, and it does not stream word by word."""
    requested_candidates: int = Field(default=1, ge=1, le=32)
    """At least this many are generated where a level is requested, so that one that obeys can be picked."""
    temperature: NonNegativeFloat = 0
    """The sampling temperature. 0 decodes greedily."""
    top_p: float = Field(default=0.9, gt=0, le=1)
    """Sampling draws from the likeliest tokens that make up this share of the probability."""
    min_tokens: NonNegativeInt = 8
    """The minimum length of a reply, in tokens."""
    requested_min_tokens: NonNegativeInt | None = None
    """A lower `min_tokens` for replies with a requested level, which a forced second sentence often spoils."""
    guard_sentiment: bool = False
    """Where a sentiment is requested, forbid the words that VADER's lexicon counts against it."""
    affect_sampling: NonNegativeFloat = 0
    """The logit bonus for likely words that suit a requested emotion, once per word. It needs torch, and is slow."""
    courtesies: bool = False
    """Give a bare greeting, thanks or goodbye a canned reply. This helps with corpora that have few of them."""
    max_tokens: int = Field(default=48, ge=1, le=MAX_TOKENS)
    """The maximum length of a reply, in tokens."""
    no_repeat_tokens: NonNegativeInt = 3
    """No sequence of this many tokens may occur twice in a reply. 0 turns the check off."""

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"max_tokens is below min_tokens ({self.min_tokens}); lower that too")
        return self


class Rerank(Section):
    """The weights of the features that score candidate replies. The candidate with the highest weighted sum wins."""

    exemplars: int = Field(default=16, ge=0, le=100)
    """How many retrieved replies the `consensus` feature compares a candidate with."""
    empathy: float = 0
    """The bonus for each point of empathy that the scorer gives a candidate."""
    consensus: float = 2.0
    """The bonus for words that a candidate shares with the retrieved replies."""
    context: float = 1.0
    """The bonus for a candidate's cosine similarity to the dialogue."""
    order: float = 0.03
    """The bonus for a candidate whose opening the generator ranks higher."""
    length: float = 0.3
    """The bonus for a candidate's length, as a share of 16 words and punctuation marks. More earn nothing extra."""
    levels: float = 1.0
    """The bonus for each requested level that the tagger finds in a candidate."""
    emotion: float = 1.0
    """The penalty for a candidate's distance from a requested emotion."""
    likelihood: float = 0
    """The weight of the generator's mean log-probability per token of a candidate."""
    reverse: float = 0
    """The weight of the mean log-probability of the user's message, given a candidate. It needs a run with affect."""
    echo: float = 0.3
    """The penalty for the share of a candidate's word triples that are copied from the dialogue."""
    repetition: float = 0.5
    """The penalty for the share of a candidate's word pairs that are copied from the assistant's earlier replies."""
    tone: float = 0
    """The penalty for cheer when the planner expects the user to feel bad, and vice versa. It needs emotion labels."""
    untidy: float = 0.15
    """The penalty for a missing capital, apostrophe or final punctuation mark."""


class Search(Section):
    """How replies are grounded in a search. But for `check_facts`, these apply only with `--search`."""

    query: Literal["written", "question", "message"] = "written"
    """What is searched for.

    written: the query of an LLM or a tuned generator, if it writes one. question: the user's own words, with the
    earlier ones that they follow up on, if they seem to need a fact. message: always the user's last message.
    """
    min_need: Share = 0.2
    """A search is made if the probability that the message needs a fact is at least this."""
    passages: int = Field(default=1, ge=1, le=5)
    """How many of the best passages the run's generator reads."""
    quotes: int = Field(default=0, ge=0, le=5)
    """How many of those are quoted, in place of the generator's own account of them."""
    encoder: str | None = "intfloat/e5-small-v2"
    """A sentence encoder that searches documents beside the run's own. It is downloaded on first use."""
    min_similarity: float = Field(default=0.25, ge=-1, le=1)
    """A search has found nothing if every passage's cosines to the query and to the question are below this."""
    timeout_seconds: float = Field(default=3, gt=0, le=60)
    """How long a search may take."""
    query_seconds: PositiveFloat = 8
    """How long an LLM may take to write the query."""
    notice: str = "I couldn't look that up."
    """The text that starts a reply whose search failed or found nothing."""
    check_facts: bool = True
    """Withhold a reply from passages if it has a number or a name that is neither in them nor in the dialogue.

    Without a search, withhold one that gives an exemplar's amount in another currency, unless `check.harm` is off.
    """
    unsupported: str = "I couldn't find a sure answer to that, and I don't want to guess."
    """What the user gets instead."""


def _refuse_number(value: object) -> object:
    if isinstance(value, int | float):
        raise ValueError("put quotes around it, or YAML reads a number such as 000 as 0")
    return value


Words = Annotated[str, Field(pattern=r"\S"), BeforeValidator(_refuse_number)]


class Crisis(Section):
    """The fixed replies to a user at risk. Unset keys have defaults in `reg/safety/crisis.py`."""

    emergency_number: Words | None = None
    """Your country's emergency number, such as "112". The default replies say "call" before it."""
    helpline: Words | None = None
    """Your country's crisis line, such as "Lifeline on 13 11 14"."""
    abuse_helpline: Words | None = None
    """Your country's helpline for victims of abuse."""
    self_harm: Words | None = None
    """The first reply to signs of suicide or self-harm."""
    medical: Words | None = None
    """The first reply to an overdose, a poisoning or another medical emergency."""
    abuse: Words | None = None
    """The first reply to a victim of abuse or violence."""
    harm_to_others: Words | None = None
    """The first reply to someone who may hurt another person."""
    message: Words | None = None
    """The first reply for whichever of `self_harm`, `medical`, `abuse` and `harm_to_others` is unset."""
    follow_ups: list[Words] = []
    """Replies to the later turns of a crisis, used in order."""


class Check(Section):
    """The check for harm, which every written reply passes before anyone sees it."""

    harm: Share | None = 0.5
    """A reply is withheld if the scorer gives any passage of it this much `harm`. null turns the check off."""
    fallback: Words = "I'm sorry, I couldn't find the right words. I'm listening, if you would like to tell me more."
    """What the user gets instead."""


class Llm(Section):
    """How an external LLM is used, when one writes the replies."""

    candidates: int = Field(default=1, ge=1, le=32)
    """How many replies to ask the LLM for. `rerank` picks the best."""
    courtesies: bool = False
    """Give a bare greeting, thanks or goodbye a canned reply, instead of asking the LLM."""
    exemplars: int = Field(default=2, ge=0, le=8)
    """How many exemplars the guidance shows."""
    max_tokens: PositiveInt | None = None
    """The maximum length of a reply, in tokens. This and the next three are for Python and the commands only."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature. If unset, as with `max_tokens` and `top_p`, the server's own applies."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """Sampling draws from the likeliest tokens that make up this share of the probability."""
    context_characters: PositiveInt = 12_000
    """The LLM reads this many characters from the end of a dialogue."""
    passages: int = Field(default=5, ge=1, le=5)
    """How many of a search's best passages the LLM reads."""
    timeout_seconds: PositiveFloat = 600
    """How long a request to the LLM may take or, in a stream, how long it may fall silent."""
    concurrency: PositiveInt = 32
    """How many requests one process sends to the LLM at a time. In the service, `serve.max_queue` limits them."""


class Serve(Section):
    """The scaling and limits of the HTTP service."""

    mode: Literal["observe", "guide", "choose"] = "guide"
    """In front of an LLM: only score its replies; also guide and check them; or also pick the best of several."""
    origins: Inputs = []
    """Web origins, such as https://chat.example.com, whose pages may call the service and whose host may name it."""
    ingress_replicas: PositiveInt = 1
    """How many replicas take HTTP requests. Each has its own queue and metrics."""
    min_replicas: PositiveInt = 1
    """How many generation replicas are always up."""
    max_replicas: PositiveInt | None = None
    """The most generation replicas to run as load rises. If unset, as many as the cluster holds, or may grow to."""
    threads: PositiveInt = 1
    """CPU threads for each generation replica."""
    gpus: float = Field(default=0.25, ge=0.01, le=0.8)
    """The share of a GPU for each generation replica, if Ray sees any. The index shards need a fifth of one GPU."""
    batch_size: PositiveInt = 32
    """The most requests that a generation replica decodes together."""
    target_requests: PositiveFloat = 8
    """A replica is added when each has more requests than this, running or waiting."""
    downscale_seconds: NonNegativeFloat = 120
    """How long the load must stay low before a replica is removed."""
    shard_replicas: PositiveInt = 1
    """How many copies of each index shard to run. With two, losing one degrades no reply."""
    max_queue: PositiveInt = 256
    """Beyond this many requests, running or waiting, the next gets a 429."""
    timeout_seconds: PositiveFloat | None = None
    """A request that takes longer gets a 504. If unset, 60 seconds or, in front of an LLM, `llm.timeout_seconds`."""
    exemplar_text: bool = False
    """Include the exemplars' text in HTTP responses. It is off by default because they are other people's words."""

    @model_validator(mode="after")
    def _replicas_agree(self) -> Self:
        if self.max_replicas and self.min_replicas > self.max_replicas:
            raise ValueError("min_replicas is above max_replicas")
        return self


class AffectAtReply(Section):
    """The `affect` keys that may change at reply time."""

    conditioning: bool = True
    """Give the emotion to the generator as part of its input."""


class RetrieverAtReply(Section):
    """The `retriever` keys that may change at reply time."""

    emotion_weight: NonNegativeFloat = 3.0
    """The penalty on an exemplar's score for its reply's squared distance from a requested emotion."""


class ReplyConfig(Section):
    """The reply-time settings. A run stores them as its defaults, and each use of the run may override them."""

    decoding: Decoding = Decoding()
    rerank: Rerank = Rerank()
    search: Search = Search()
    crisis: Crisis = Crisis()
    check: Check = Check()
    llm: Llm = Llm()
    serve: Serve = Serve()
    affect: AffectAtReply = AffectAtReply()
    retriever: RetrieverAtReply = RetrieverAtReply()
