"""The settings of `reg tune`'s methods."""

from typing import Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from reg.config.replying import MAX_TOKENS, AffectAtReply
from reg.config.section import Inputs, Section, Share

Method = Literal["likelihood", "score", "affect", "ratings", "adversarial", "intention", "search"]


class Affect(AffectAtReply):
    """Tuning the generator to express a requested emotion."""

    regulariser: NonNegativeFloat = 0
    """The weight of the tuning loss that penalises neutral words where an emotion is requested."""
    reverse_share: float = Field(default=0.1, ge=0, le=0.5)
    """The share of tuning in which the generator learns to guess the message from the reply, for rerank.reverse."""
    lexicon: str | None = None
    """A table of word, valence, arousal and dominance, each from 0 to 1. If unset, the affect model rates each word."""


class Ratings(Section):
    """Tuning on ratings that compare two sets of replies."""

    replies: Inputs = []
    """The two files of replies that `reg compare` made the rating sheet from."""
    sheets: Inputs = []
    """The filled-in rating sheets."""


class Reward(Section):
    """Tuning by reward, which the score, adversarial and intention methods use."""

    samples: int = Field(default=4, ge=2, le=64)
    """Replies sampled for each context. Their mean reward is the baseline."""
    temperature: PositiveFloat = 0.8
    """The temperature at which replies are sampled."""
    max_tokens: int = Field(default=32, ge=1, le=MAX_TOKENS)
    """The maximum length in tokens of a sampled reply, and of the interlocutor's answer to it."""
    kl_weight: NonNegativeFloat = 0.1
    """The weight of the KL penalty that keeps the generator near the model that it started from."""
    likelihood_weight: NonNegativeFloat = 0
    """The weight of the likelihood loss on the true replies, which is trained alongside the reward."""
    fit_weight: NonNegativeFloat = 0
    """How much a sample's fit to the true reply counts beside its reward. At 1, the two count equally."""
    length_weight: NonNegativeFloat = 0
    """The same for how near a sample's length is to the true reply's."""
    critic_examples: PositiveInt = 1920
    """How many examples the discriminator or the interlocutor is trained on before the generator is tuned."""
    candidates: int = Field(default=2, ge=0, le=16)
    """How many retrieved replies the discriminator reads."""
    discriminator_learning_rate: PositiveFloat = 1e-4
    """The peak learning rate of the discriminator's encoder."""
    interlocutor: str | None = None
    """The model that plays the user: a Hugging Face chat model or an earlier intention run. Trained if unset."""
    more_interlocutors: Inputs = []
    """Others, named in the same way. The reward is the mean over all, so that no one's quirks pay."""
    words: Inputs = []
    """For intention=words: the words that the replies should lead the user to say."""


class Guards(Section):
    """How far validation replies may move from the starting model's before tuning by reward stops."""

    commonest: PositiveFloat = 10
    """The share of the most frequent reply may rise by this many percentage points."""
    diversity: Share = 0.7
    """Dist-2 (the share of distinct word pairs) must keep this fraction of its starting value."""
    fit: Share = 0.85
    """The replies' fit to the true replies must keep this fraction of its starting value."""
    echo: PositiveFloat = 8
    """The share of word triples copied from the dialogue may rise by this many percentage points."""
    length: float = Field(default=1.4, gt=1)
    """The replies' length may grow by this factor."""
    own_words: PositiveFloat = 10
    """The share of replies that themselves use one of `reward.words` may rise by this many percentage points."""
