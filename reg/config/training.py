"""The settings that determine how a run is trained. They cannot change afterwards."""

from dataclasses import replace
from typing import Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from reg.config.reading import Options, names_in
from reg.config.replying import RetrieverAtReply
from reg.config.section import Inputs, Names, Section, Share
from reg.config.tuning import Method

Precision = Literal["auto", "fp32", "bf16"]
READY = "reg:ready"
"""The name of the ready-made run and, as a model's name, of its generator."""
OWN_INDEX = "reg:index"
"""When tuning, this value of `data.train` stands for the conversations in the run's own index."""


class Data(Section):
    """Which conversations are used, and how they are read."""

    train: Inputs = Field(default=["empatheticdialogues:train"], min_length=1)
    """The training data: files, folders, globs, URIs, outputs of `reg tag`, or corpus names."""
    valid: Inputs = []
    """The validation data, in the same forms as `train`. If empty, whole conversations of `train` are held out."""
    max_pairs: PositiveInt | None = None
    """Use a random sample of whole conversations with about this many pairs."""
    valid_pairs: PositiveInt = 256
    """How many pairs validation uses. At most a tenth of `train` is held out for it."""
    min_empathy: float | None = Field(default=2.5, ge=1, le=5)
    """Leave out harmful replies, and those scored below this where the turn called for empathy. null keeps all."""
    columns: Names = {}
    """Which column holds each field, where the names are unusual: `data.columns.text=body`."""
    roles: Names = {}
    """Which side each role is on (user, assistant or skip): `data.roles.bot=skip`."""
    keep: Inputs = []
    """Columns that the index keeps, unredacted, to filter and delete by: `data.keep=[tenant,user_id]`."""
    same_id: Literal["join", "apart"] | None = None
    """Whether rows with one id in several files are one conversation. It is needed only where the files do not tell."""
    tagger: str | None = None
    """The tagger: fast, accurate, ngrams or a folder. If unset, tagged input keeps its tags and the rest uses fast."""

    knowledge: Inputs = []
    """For tuning search: topical-chat, a copy of its folder, or tables with context, reply, query and passage."""
    redact: bool = True
    """Replace names, addresses, contact details, passwords and identifying numbers before training and indexing."""
    exclude: Inputs = []
    """Earlier runs whose removals apply here too: what `reg index remove` took out of them is left out."""

    @field_validator("keep")
    @classmethod
    def _split_at_commas(cls, names: list[str]) -> list[str]:
        return names_in(names)

    @property
    def options(self) -> Options:
        return replace(Options.parse(self.columns, self.roles, self.same_id), keep=tuple(self.keep))


class Prompt(Section):
    """What the generators read. G1 is the first-stage generator, and G2 is the final one."""

    instruction: str = ""
    """The start of a chat model's system message."""
    plain_instruction: str = ""
    """In replying, this takes its place until the user shows a feeling or a trouble, or something is requested."""
    context_tokens: int = Field(default=96, ge=8)
    """The generator reads this many tokens from the end of a dialogue."""
    levels: bool = True
    """Show the attribute levels to the generators. Turn it off only for ablations."""
    planned_levels: bool = True
    """Show a chat model the planner's levels too. Otherwise they only steer retrieval, and it sees requested ones."""
    plain_words: bool = False
    """Spell out requests, and how to use passages, for a chat model that has not learnt REG's terms. It then sees no
    planned level."""
    exemplars: NonNegativeInt = 1
    """How many retrieved exemplars G2 reads. G1 reads one, unless this is 0."""
    min_similarity: float | None = Field(default=None, ge=-1, le=1)
    """In replying, G2 reads its exemplars only if the first one's context has this cosine with the dialogue."""
    exemplar_tokens: PositiveInt = 48
    """Each retrieved reply is cut to this many tokens."""
    exemplar_message_tokens: NonNegativeInt = 24
    """Show this many tokens of the message that each retrieved reply answered."""
    passage_titles: bool = False
    """Show each passage's title and headings."""
    passage_tokens: PositiveInt = 96
    """Each passage from a search is cut to this many tokens."""
    reply_tokens: PositiveInt = 48
    """Training cuts the true reply to this many tokens."""


class Retriever(RetrieverAtReply):
    """How exemplars are encoded, scored and indexed."""

    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A Hugging Face name or folder of a BERT-like sentence encoder."""
    context_tokens: int = Field(default=128, ge=8)
    """The encoder reads this many tokens from the end of a dialogue."""
    level_weight: NonNegativeFloat = 0.25
    """The penalty on an exemplar's score for each level that differs from the planned one."""
    feeling_weight: NonNegativeFloat = 1.0
    """The bonus on an exemplar's score for sharing the predicted emotion, where the corpus has emotion labels."""
    clash_weight: NonNegativeFloat = 1.0
    """The penalty on an exemplar's score for a predicted emotion of the opposite polarity."""
    random: bool = False
    """Match exemplars against noise instead of the dialogue's vector. For ablations."""
    shards: int = Field(default=2, ge=1, le=1024)
    """The index is split into this many parts, by conversation."""
    exact_up_to: int = Field(default=50_000, ge=100)
    """A shard with more exemplars than this is compressed, and searched approximately."""
    probes: PositiveInt = 16
    """How many clusters of a compressed shard a search visits. More is slower, and misses fewer matches."""


class Memory(Section):
    """Ways to fit a training step into less memory. They do not change its result."""

    gradient_accumulation: PositiveInt = 1
    """Each worker splits its share of a batch into this many micro-batches."""
    gradient_checkpointing: bool = False
    """Compute each layer's activations again in the backward pass, instead of keeping them."""
    fsdp: bool = False
    """Split the weights, their gradients and the optimizer among the workers."""


class Stage(Memory):
    """The settings that every stage of generator training has."""

    epochs: PositiveFloat = 1
    """Passes over the training pairs."""
    max_examples: PositiveInt | None = None
    """Stop after this many examples, even if the epochs are not finished."""
    batch_size: PositiveInt = 32
    """Examples in a step, over all workers together."""
    learning_rate: PositiveFloat = 8e-4
    """The generator's peak learning rate, reached after a short warm-up and then lowered linearly."""
    planned_share: Share = 0.5
    """The share of examples whose prompt has only the planner's levels, as when a caller requests none."""
    balance: Share = 0
    """How strongly examples outside `planned_share` favour pairs with rare levels, so that those can be requested."""
    hindsight: Share = 0.8
    """The share of examples whose first exemplar is the one most like the true reply, of the retriever's best 32.

    A generator that often meets a wrong exemplar learns to make facts up. After G1, this applies only to a corpus whose
    exemplars hold facts, as the plan's scale shows.
    """
    frozen_layers: NonNegativeInt = 0
    """Freeze this many of the first layers, starting with the encoder's. The backward pass can then skip them."""
    train_embeddings: bool = False
    """Also update the vocabulary's input and output matrices, which costs a fifth more time."""
    lora_rank: PositiveInt | None = None
    """Train LoRA adapters of this rank instead of the layers' full matrices. They are merged in at the end."""


class G1(Stage):
    """The first stage, which trains the generator G1 on what the untrained retriever finds."""

    model: str = "google/flan-t5-small"
    """A Hugging Face name or folder of an encoder-decoder model, or of a chat model; or reg:ready."""
    exemplar_dropout: Share = 0.1
    """The share of examples that show no exemplar, so that G1 also learns to reply by itself."""


class Joint(Stage):
    """The second stage, which trains the retriever together with the final generator, G2."""

    model: str | None = None
    """The model that G2 starts from. If unset, the trained G1."""
    learning_rate: PositiveFloat = 3e-4
    """G2's peak learning rate."""
    retriever_learning_rate: PositiveFloat = 1e-4
    """The retriever's peak learning rate."""
    rounds: PositiveInt = 2
    """The number of training rounds. The index, the planner and the candidates are refreshed after each."""
    candidates: int = Field(default=6, ge=2)
    """How many exemplars the teacher scores for each example."""
    swap_probability: Share = 0.2
    """Candidate augmentation: the probability that a candidate is replaced by a random exemplar."""
    teacher: Literal["likelihood", "tokens", "text", "none"] = "likelihood"
    """How candidate exemplars are scored to train the retriever.

    likelihood: by G1's likelihood of the true reply, given the candidate's text and levels. tokens: by the words that
    G1 writes with them. text: by the candidate's own words. none: the retriever stays untrained.
    """
    teacher_temperature: PositiveFloat = 0.85
    """The softmax temperature of the teacher's scores. Higher is softer."""
    retriever_temperature: PositiveFloat = 0.1
    """The softmax temperature of the retriever's scores. Higher is softer."""
    topic_weight: NonNegativeFloat = 1.0
    """The weight of the loss that keeps the encoder near its untrained vectors, which capture the topic."""


class Tune(Stage):
    """The stage of `reg tune`. Hindsight, freezing, LoRA, balance and memory default to the joint stage's."""

    method: Method | None = None
    """The tuning method. Each method has a preset of the same name."""
    epochs: PositiveFloat = 3
    """Passes over the training pairs."""
    learning_rate: PositiveFloat = 3e-4
    """The generator's peak learning rate."""


class Tagger(Section):
    """How a tagger is trained, with `task=tagger`."""

    start: str = "fast"
    """The tagger to adapt (fast, accurate or a folder), or a Hugging Face name or folder of a BERT encoder."""
    epochs: PositiveInt = 3
    """Passes over the labelled pairs."""
    batch_size: PositiveInt = 16
    """Examples in a step, over all workers together."""
    learning_rate: PositiveFloat = 1e-4
    """The encoder's peak learning rate."""
    balance: Share = 0.6
    """How much rare levels are favoured: 0 aims at plain accuracy, and 1 at equal recall for every level."""
