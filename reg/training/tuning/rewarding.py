"""The examples, stages and report shared by the methods that tune by reward."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
from tabulate import tabulate

from reg.config.training import Stage
from reg.metrics.names import heading
from reg.training.data.examples import RetrievalExamples
from reg.training.loop import History, best_record
from reg.training.objectives.base import Example
from reg.training.objectives.reward import Critic, PolicyGradient
from reg.training.tuning.job import TuningJob

_MAX_MESSAGES = 7
_MAX_CHARACTERS = 2000


class RewardExamples(RetrievalExamples):
    """Builds examples that also hold a seed for sampling replies, and the text that a critic reads."""

    def __call__(self, pairs: pa.Table, random: np.random.Generator) -> list[Example]:
        shown = self.config.reward.candidates
        self.count = max(self.count, shown)
        retrieved = self.retrieve(pairs, random)
        limit = self.config.reward.max_tokens
        # Pass the true replies through the tokeniser, or a critic could recognise them by their spelling.
        replies = [self.prompts.text(self.prompts.target(pair["reply"], limit)) for pair in retrieved.pairs]
        return [
            example
            | {
                "seed": int(random.integers(2**62)),
                "dialogue": [
                    message | {"content": message["content"][-_MAX_CHARACTERS:]}
                    for message in pair["context"][-_MAX_MESSAGES:]
                ],
                "reply": replies[n],
                "misplaced": replies[n - 1],
                "candidates": [candidate.exemplar["reply"][:_MAX_CHARACTERS] for candidate in candidates[:shown]],
            }
            for n, (example, pair, candidates) in enumerate(
                zip(self.examples(retrieved), retrieved.pairs, retrieved.candidates, strict=True)
            )
        ]


def critic_stage(job: TuningJob) -> Stage:
    """Return the settings for training the discriminator or the interlocutor, before the generator is tuned."""
    tune = job.config.tune
    overrides = {
        "max_examples": job.config.reward.critic_examples,
        "batch_size": max(tune.batch_size, 16),
        "balance": 0,
    }
    return tune.model_copy(update=overrides | {"learning_rate": 5e-4})


def tune_by_reward(job: TuningJob, critic: Callable[[], Critic]) -> list[str]:
    """Tune the generator by policy gradient on the critic's rewards, and return lines to show the user."""
    objective = partial(PolicyGradient, config=job.config, critic=critic, encoder=job.models.topic_encoder)
    job.tune(objective, job.examples(RewardExamples))
    return outcome(job.history["tune"])


def outcome(history: History) -> list[str]:
    """Return a table of validation metrics at the start and at the best step, followed by any warnings."""
    best = best_record(history)
    assert best
    names = [name for name in best["valid"] if not name.startswith("start_")]
    rows = [[heading(name), best["valid"][f"start_{name}"], best["valid"][name]] for name in names]
    lines = [tabulate(rows, ["on validation", "start", f"step {best['step']}, which is kept"], floatfmt=".3f")]
    lines += [f"Stopped at step {record['step']}: {record['stopped']}." for record in history if "stopped" in record]
    if len(history) > 1 and len({record["train"]["reward"] for record in history}) == 1:
        lines.append(
            "The reward was the same in every step, so nothing was learnt from it. Choose one that some answers earn "
            "and others do not, or another reward.interlocutor."
        )
    elif best["valid"]["reward"] <= best["valid"]["start_reward"]:
        lines.append("The reward did not rise on validation. Try a higher tune.max_examples, with a new --out.")
    return lines
