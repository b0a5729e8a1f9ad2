"""The one config: typed, validated on load, and saved with every run."""

from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from reg.corpus.options import Options, assignments

Share = Annotated[float, Field(ge=0, le=1)]
Inputs = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Names = Annotated[dict[str, str], BeforeValidator(lambda value: assignments(value, "[text=body,order=sent]"))]
Precision = Literal["auto", "fp32", "bf16"]
MAX_TOKENS = 512
OWN_INDEX = "reg:index"
"""As `data.train` of a tuning: the conversations that the run holds."""
AT_REPLY_TIME: tuple[str, ...] = ("decoding.", "rerank.", "search.", "crisis.", "llm.", "serve.")
AT_REPLY_TIME += ("affect.conditioning", "retriever.emotion_weight")
"""What a finished run's user can override."""
Method = Literal["likelihood", "affect", "ratings", "adversarial", "intention", "search"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Data(Section):
    train: Inputs = Field(default=["empatheticdialogues:train"], min_length=1)
    """Files, folders, globs, URIs, outputs of `reg tag`, or corpus names."""
    valid: Inputs = []
    """The same, for validation. If empty, whole conversations of `train` are held out."""
    max_pairs: PositiveInt | None = None
    """Use a random sample of whole conversations with about this many pairs."""
    valid_pairs: PositiveInt = 256
    """How many pairs validation uses. At most a tenth of `train` is held out for it."""
    columns: Names = {}
    """Which column holds what, where the names are unusual: `data.columns.text=body`."""
    roles: Names = {}
    """Which side a role is, or skip: `data.roles.bot=skip`."""
    tagger: str | None = None
    """fast, accurate, ngrams or a tagger's folder. If unset, tagged input keeps its tags and the rest get fast's."""

    knowledge: Inputs = []
    """For tuning search: topical-chat, a copy of its folder, or tables with context, reply, query and passage."""
    redact: bool = True
    """Replace emails, links, and phone, card and account numbers before training and indexing."""
    exclude: Inputs = []
    """Earlier runs. The conversations that `reg index remove` took out of them are left out."""

    @property
    def options(self) -> Options:
        return Options.parse(self.columns, self.roles)


class Prompt(Section):
    context_tokens: int = Field(default=96, ge=8)
    """The generator reads this much of a dialogue's end."""
    levels: bool = True
    """Without, the generators see no attributes. For ablations."""
    exemplars: NonNegativeInt = 2
    """How many retrieved replies G2 reads."""
    exemplar_tokens: PositiveInt = 24
    """Each of them is cut to this length."""
    passage_tokens: PositiveInt = 96
    """Each passage from a search is cut to this length."""
    reply_tokens: PositiveInt = 48
    """Training cuts the true reply to this length."""


class Retriever(Section):
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A Hugging Face name or folder of a BERT-like sentence encoder."""
    context_tokens: int = Field(default=128, ge=8)
    """The encoder reads this much of a dialogue's end."""
    level_weight: NonNegativeFloat = 0.25
    """What an exemplar's score loses for each level that differs from the planned one."""
    feeling_weight: NonNegativeFloat = 1.0
    """What it gains for a predicted emotion in common, where the corpus has emotion labels."""
    clash_weight: NonNegativeFloat = 1.0
    """What it loses for a predicted emotion of the opposite polarity."""
    emotion_weight: NonNegativeFloat = 3.0
    """What it loses for its reply's squared distance from a requested emotion."""
    random: bool = False
    """Match exemplars against noise instead of the dialogue's vector. For ablations."""
    shards: int = Field(default=2, ge=1, le=1024)
    """The index is split into this many parts, by conversation."""
    exact_up_to: int = Field(default=50_000, ge=100)
    """A shard with more exemplars than this is compressed, and searched approximately."""
    probes: PositiveInt = 16
    """How many of such a shard's clusters a search visits. More is slower, and misses less."""


class Memory(Section):
    """Ways to fit a step into less memory. They leave its result as it is."""

    gradient_accumulation: PositiveInt = 1
    """Each worker takes its share of a batch in this many pieces."""
    gradient_checkpointing: bool = False
    """Compute each layer's activations again in the backward pass, instead of keeping them."""
    fsdp: bool = False
    """Split the weights, their gradients and the optimizer among the workers."""


class Stage(Memory):
    epochs: PositiveFloat = 1
    """Passes over the training pairs."""
    max_examples: PositiveInt | None = None
    """Stop after this many examples, if the epochs hold more."""
    batch_size: PositiveInt = 32
    """Examples in a step, over all workers together."""
    learning_rate: PositiveFloat = 8e-4
    """The generator's peak rate, reached after a short warm-up and then lowered linearly."""
    planned_share: Share = 0.5
    """The share of examples that show the planner's levels alone, as replies without a request do."""
    balance: Share = 0
    """How strongly the other examples favour pairs with rare levels, so that requests for those are obeyed too."""
    frozen_layers: NonNegativeInt = 0
    """Leave this many of the first layers as they are, the encoder's first. No gradient need go back through them."""
    train_embeddings: bool = False
    """Also update the vocabulary's input and output matrices, which costs a fifth more time."""
    lora_rank: PositiveInt | None = None
    """Train LoRA adapters of this rank on the layers' matrices, instead of those. They are merged in at the end."""


class G1(Stage):
    model: str = "google/flan-t5-small"
    """A Hugging Face name or folder of an encoder-decoder model, or of a decoder-only one with a chat template."""


class Joint(Stage):
    model: str | None = None
    """The model that G2 starts from. If unset, the trained G1."""
    learning_rate: PositiveFloat = 3e-4
    """G2's peak rate."""
    retriever_learning_rate: PositiveFloat = 2e-5
    """The retriever's peak rate."""
    rounds: PositiveInt = 2
    """The index, the planner and the candidates are refreshed after each round."""
    candidates: int = Field(default=6, ge=2)
    """How many exemplars the teacher scores for each example."""
    swap_probability: Share = 0.5
    """Candidate augmentation: the chance that a candidate gives way to a random exemplar."""
    teacher: Literal["tokens", "likelihood", "text", "none"] = "tokens"
    """Score a candidate by the words G1 writes with its levels, by G1's likelihood of the true reply, or by its own
    words. With none, the retriever stays untrained, and G2 reads the best that it finds."""
    teacher_temperature: PositiveFloat = 0.85
    """Softens the teacher's scores."""
    retriever_temperature: PositiveFloat = 0.8
    """Softens the retriever's scores."""
    topic_weight: NonNegativeFloat = 1.0
    """How firmly the encoder is held near its untrained vectors, which know the topic."""


class Tune(Stage):
    """What `reg tune` trains. Freezing, LoRA, balance, accumulation and checkpointing start as in the joint stage."""

    method: Method | None = None
    """Each has a preset of its name."""
    epochs: PositiveFloat = 3
    """Passes over the training pairs."""
    learning_rate: PositiveFloat = 3e-4
    """The generator's peak rate."""


class Affect(Section):
    conditioning: bool = True
    """The generator reads the emotion."""
    regulariser: NonNegativeFloat = 0
    """In tuning, what a word costs for being neutral where an emotion is requested."""
    reverse_share: float = Field(default=0.1, ge=0, le=0.5)
    """The share of tuning in which the generator learns to guess the message from the reply, for rerank.reverse."""
    lexicon: str | None = None
    """A table with word, valence, arousal and dominance, each from 0 to 1. If unset, the scorer rates each word."""


class Ratings(Section):
    replies: Inputs = []
    """The two files that `reg compare` made the sheet from."""
    sheets: Inputs = []
    """The filled sheets."""


class Reward(Section):
    samples: int = Field(default=4, ge=2, le=64)
    """Replies sampled for each context. Their mean reward is the baseline."""
    temperature: PositiveFloat = 0.8
    """Of those samples."""
    max_tokens: int = Field(default=32, ge=1, le=MAX_TOKENS)
    """A sample is cut at this length, and so is the interlocutor's answer."""
    kl_weight: NonNegativeFloat = 0.1
    """How firmly the generator is held near its start."""
    likelihood_weight: NonNegativeFloat = 0
    """How much it learns the true replies meanwhile."""
    fit_weight: NonNegativeFloat = 0
    """How much a sample's fit to the true reply counts beside its reward. At 1, they count alike."""
    critic_examples: PositiveInt = 1920
    """How many examples the discriminator or the interlocutor learns from first."""
    candidates: int = Field(default=2, ge=0, le=16)
    """How many retrieved replies the discriminator reads."""
    discriminator_learning_rate: PositiveFloat = 1e-4
    """Its encoder's peak rate."""
    interlocutor: str | None = None
    """A Hugging Face chat model, or an earlier intention's run, which has one. If unset, one is trained."""
    words: Inputs = []
    """For intention=words: those that the speaker should come to say."""


class Guards(Section):
    """How far validation replies may move from the starting model's before tuning by reward stops."""

    commonest: PositiveFloat = 10
    """Points that the most frequent reply's share may gain."""
    diversity: Share = 0.7
    """The share of Dist-2 that must remain."""
    fit: Share = 0.85
    """The share of their fit to the true replies that must remain."""
    echo: PositiveFloat = 8
    """Points that the share of word triples copied from the dialogue may gain."""
    length: float = Field(default=1.4, gt=1)
    """The factor by which replies may grow."""
    own_words: PositiveFloat = 10
    """Points that the share of replies which say one of reward.words may gain."""


class Tagger(Section):
    start: str = "fast"
    """The tagger to adapt (fast, accurate or a folder), or a Hugging Face name or folder of a BERT encoder."""
    epochs: PositiveInt = 3
    """Passes over the labelled pairs."""
    batch_size: PositiveInt = 16
    """Examples in a step, over all workers together."""
    learning_rate: PositiveFloat = 1e-4
    """The encoder's peak rate."""
    balance: Share = 0.6
    """0 aims at the most pairs right; 1 at each level being found as often as any other, however rare it is."""


class Decoding(Section):
    engine: Literal["ctranslate2", "torch"] = "ctranslate2"
    """Seeded sampling always uses torch, since CTranslate2 has no seed for a call."""
    candidates: int = Field(default=1, ge=1, le=32)
    """With more than one, the best is chosen as `rerank` says, and a reply no longer streams word by word."""
    temperature: NonNegativeFloat = 0
    """0 decodes greedily; above 0 it samples."""
    top_p: float = Field(default=0.9, gt=0, le=1)
    """Sampling draws from the likeliest tokens that make up this share of the probability."""
    min_tokens: NonNegativeInt = 8
    """A reply cannot end before this length."""
    requested_min_tokens: NonNegativeInt | None = None
    """A lower one for replies with a requested level, which a forced second sentence often spoils."""
    guard_sentiment: bool = False
    """Where a sentiment is requested, forbid the words that VADER's lexicon counts against it."""
    affect_sampling: NonNegativeFloat = 0
    """What a likely word's logit gains for suiting a requested emotion, the first time. It needs torch, and is slow."""
    courtesies: bool = False
    """Give a bare greeting, thanks or goodbye a fixed answer. For corpora that have few of them."""
    max_tokens: int = Field(default=48, ge=1, le=MAX_TOKENS)
    """A reply is cut at this length."""
    no_repeat_tokens: NonNegativeInt = 3
    """No run of this many tokens occurs twice in a reply. 0 allows any."""

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"max_tokens is below min_tokens ({self.min_tokens}); lower that too")
        return self


class Rerank(Section):
    """With several candidates, the weights of their merits. The highest sum wins."""

    exemplars: int = Field(default=16, ge=0, le=100)
    """How many retrieved replies make up the consensus."""
    consensus: float = 2.0
    """For words in common with those replies."""
    context: float = 1.0
    """For the cosine to the dialogue."""
    order: float = 0.03
    """For an opening that the generator ranks higher."""
    length: float = 0.3
    """For its length, as a share of 16 words and marks. Any beyond those earn nothing."""
    levels: float = 1.0
    """For each requested level that the tagger finds."""
    emotion: float = 1.0
    """Against its distance from a requested emotion."""
    likelihood: float = 0
    """For the generator's log-probability of it, by the token."""
    reverse: float = 0
    """For that of the user's message, given the candidate. It needs a run with affect."""
    echo: float = 0.3
    """Against the share of word triples copied from the dialogue."""
    repetition: float = 0.5
    """Against the share of word pairs copied from our own earlier replies."""
    tone: float = 0
    """Against cheer where the planner expects an unpleasant feeling, and the opposite. It needs emotion labels."""
    untidy: float = 0.15
    """Against a missing capital, apostrophe or final mark."""


class Search(Section):
    """These matter only once `--search` names where to search."""

    query: Literal["written", "message"] = "written"
    """Search with the query that the model writes, if it writes one, or always with the user's last message."""
    min_need: Share = 0.2
    """The run's generator writes a query if it gives at least this chance that one is needed."""
    passages: int = Field(default=1, ge=1, le=5)
    """How many of the best passages the run's generator reads."""
    min_similarity: float = Field(default=0.25, ge=-1, le=1)
    """A passage with a lower cosine to the query and the message counts as not found."""
    timeout_seconds: float = Field(default=3, gt=0, le=60)
    """How long a search may take."""
    query_seconds: PositiveFloat = 8
    """How long an LLM may take to write the query."""
    notice: str = "I couldn't look that up."
    """Starts a reply whose search failed or found nothing."""


class Crisis(Section):
    message: str = Field(
        default="I'm really sorry that you're going through this. I'm an AI, and you deserve support from a person. "
        "If you or someone else may be in danger, please call your local emergency number now. In the US and Canada "
        "you can call or text 988, in the UK and Ireland you can call Samaritans on 116 123, and findahelpline.com "
        "lists free helplines elsewhere. If you can, please also tell someone you trust how you feel.",
        pattern=r"\S",
    )
    """The reply to a message that shows signs of suicide or self-harm. Name the help that your users can reach."""


class Llm(Section):
    max_tokens: PositiveInt = 256
    """An LLM's reply is cut at this length."""
    context_characters: PositiveInt = 12_000
    """It reads this much of a dialogue's end, and as much of the system messages."""
    passages: int = Field(default=3, ge=1, le=5)
    """How many of a search's best passages it reads."""
    timeout_seconds: PositiveFloat = 50
    """How long a request to it may take."""
    concurrency: PositiveInt = 32
    """How many requests one process sends it at a time."""


class Serve(Section):
    min_replicas: PositiveInt = 1
    """Generation replicas that are always up."""
    max_replicas: PositiveInt | None = None
    """As load rises. If unset, as many as the cluster's cores hold."""
    threads: PositiveInt = 1
    """CPU threads for each of them."""
    gpus: float = Field(default=0.25, ge=0.01, le=0.8)
    """The share of a GPU for each of them, if Ray sees any. The shards need a fifth of one."""
    batch_size: PositiveInt = 32
    """The most requests that one of them decodes together."""
    target_requests: PositiveFloat = 8
    """A replica is added when each has more requests than this, running or waiting."""
    downscale_seconds: NonNegativeFloat = 120
    """How long the load must stay low before one goes."""
    shard_replicas: PositiveInt = 1
    """Copies of each shard of the index. With two, losing one degrades no reply."""
    max_queue: PositiveInt = 256
    """Beyond this many requests, running or waiting, the next gets a 429."""
    timeout_seconds: PositiveFloat = 60
    """A request that takes longer gets a 504."""
    exemplar_text: bool = False
    """Return the exemplars' text over HTTP. It is other people's words."""

    @model_validator(mode="after")
    def _replicas_agree(self) -> Self:
        if self.max_replicas and self.min_replicas > self.max_replicas:
            raise ValueError("min_replicas is above max_replicas")
        return self


class Config(Section):
    version: Literal[1] = 1
    """The version of this format."""
    task: Literal["replies", "retriever", "tagger"] = "replies"
    """What is trained: a run that replies; one with no generator, to steer an LLM; or a tagger."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Fixes the held-out conversations, the order of examples and every other random choice."""
    workers: PositiveInt = 1
    """Training processes. The batches, and so the result, do not depend on it."""
    threads: PositiveInt | None = None
    """CPU threads for each worker. If unset, the workers share the cluster's cores."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """With gpu, each worker takes one GPU. auto does so if there are enough."""
    wait_seconds: NonNegativeFloat = 30
    """How long a cluster gets to make room for the workers. Then a new job is refused, and a running one shrinks."""
    precision: Precision = "auto"
    """auto multiplies in bf16 where the hardware has it. Trained weights stay in fp32."""
    checkpoint_steps: PositiveInt = 100
    """Steps between checkpoints, each with a validation pass."""
    intention: str | None = None
    """For `reg tune RUN intention`: length, words, an emotion's name, or a function as module:name."""
    data: Data = Data()
    prompt: Prompt = Prompt()
    retriever: Retriever = Retriever()
    g1: G1 = G1()
    joint: Joint = Joint()
    tune: Tune = Tune()
    affect: Affect = Affect()
    ratings: Ratings = Ratings()
    reward: Reward = Reward()
    guards: Guards = Guards()
    decoding: Decoding = Decoding()
    rerank: Rerank = Rerank()
    search: Search = Search()
    crisis: Crisis = Crisis()
    llm: Llm = Llm()
    serve: Serve = Serve()
    tagger: Tagger = Tagger()

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        for name in ("tune",) if self.tune.method else ("tagger",) if self.task == "tagger" else ("g1", "joint"):
            stage = getattr(self, name)
            pieces = getattr(stage, "gradient_accumulation", 1)
            if self.workers * pieces > stage.batch_size:
                factor = f" × {name}.gradient_accumulation" * (pieces > 1)
                raise ValueError(f"workers{factor} is above {name}.batch_size; each needs an example")
        if self.tune.fsdp and self.tune.method in ("adversarial", "intention", "search"):
            raise ValueError(f"tune.fsdp does not work with {self.tune.method}; for a large model, use tune.lora_rank")
        if (self.intention or self.reward.words) and self.tune.method != "intention":
            raise ValueError("intention and reward.words are for `reg tune RUN intention`")
        if not self.prompt.levels and self.joint.teacher in ("tokens", "likelihood"):
            raise ValueError("prompt.levels=false leaves G1 nothing to tell candidates by; set joint.teacher=text")
        if self.prompt.exemplars > self.joint.candidates:
            raise ValueError("prompt.exemplars is above joint.candidates, among which they are chosen")
        return self
