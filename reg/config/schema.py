"""A config file's top level. It is typed, validated on load, and saved with every run."""

from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveInt,
    model_validator,
)

from reg.config.replying import ReplyConfig
from reg.config.section import Section
from reg.config.training import G1, Data, Joint, Precision, Prompt, Retriever, Tagger, Tune
from reg.config.tuning import Affect, Guards, Ratings, Reward


class TrainingConfig(Section):
    """The settings that determine how a run is trained."""

    version: Literal[1] = 1
    """The version of this format."""
    task: Literal["replies", "retriever", "tagger"] = "replies"
    """What is trained: a run that replies; one with no generator, to steer an LLM; or a tagger."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Fixes the held-out conversations, the order of examples and every other random choice."""
    workers: PositiveInt = 1
    """The number of training processes. The batches, and so the result, do not depend on it."""
    threads: PositiveInt | None = None
    """CPU threads for each worker. If unset, the workers share the cluster's cores."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """Where to train. With gpu, each worker takes one GPU. auto uses GPUs if there are enough."""
    wait_seconds: NonNegativeFloat = 30
    """How long to wait for a cluster to fit the workers. After that, a new job is refused and a running one shrinks."""
    precision: Precision = "auto"
    """The precision of matrix products. auto uses bf16 where the hardware has it. Trained weights stay in fp32."""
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
    tagger: Tagger = Tagger()

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        training_stages = ("tagger",) if self.task == "tagger" else ("g1", "joint")
        for name in ("tune",) if self.tune.method else training_stages:
            stage = getattr(self, name)
            micro_batches = getattr(stage, "gradient_accumulation", 1)
            if self.workers * micro_batches > stage.batch_size:
                factor = f" × {name}.gradient_accumulation" * (micro_batches > 1)
                raise ValueError(f"workers{factor} is above {name}.batch_size; each needs an example")
        if self.tune.fsdp and self.tune.method in ("score", "adversarial", "intention", "search"):
            raise ValueError(f"tune.fsdp does not work with {self.tune.method}; for a large model, use tune.lora_rank")
        if (self.intention or self.reward.words) and self.tune.method != "intention":
            raise ValueError("intention and reward.words are for `reg tune RUN intention`")
        if not (self.prompt.levels or self.prompt.exemplars) and self.joint.teacher in ("tokens", "likelihood"):
            raise ValueError("with no levels and no exemplars, G1 cannot tell candidates apart; set joint.teacher=none")
        if self.prompt.exemplars > self.joint.candidates:
            raise ValueError("prompt.exemplars is above joint.candidates, among which they are chosen")
        return self


class Config(TrainingConfig, ReplyConfig):
    """The training and reply settings together, as a config file and a run's manifest hold them."""

    affect: Affect = Affect()
    retriever: Retriever = Retriever()
