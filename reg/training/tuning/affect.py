"""`reg tune RUN affect`: adds emotions to the run's vocabulary, planner, index and generator."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import torch

from reg.attributes import affect
from reg.attributes.affect import AffectModel
from reg.attributes.emotions import to_points
from reg.config.emotions import DIMENSIONS
from reg.config.schema import Config
from reg.config.training import Retriever
from reg.generation.affect import read_lexicon, save_offsets, word_offsets
from reg.generation.generator import Generator, load_prompts
from reg.generation.vocabulary import add_emotion_tokens
from reg.reply.choosing import MESSAGE_TOKENS
from reg.retrieval import scoring, vectors
from reg.retrieval.index import Shard, to_matrix
from reg.retrieval.planner import Planner
from reg.run.layout import EXEMPLARS, KEYS, Layout
from reg.run.run import Run
from reg.runtime.progress import say
from reg.runtime.storage import Location
from reg.runtime.workers import WorkerPool
from reg.training.data.examples import RetrievalExamples
from reg.training.objectives.affect import AffectRegularised
from reg.training.objectives.base import Example
from reg.training.tuning.job import TuningJob, TuningMethod

_PLANNER_PARTS = 16


class Affect(TuningMethod):
    """Teaches a run to reply with a requested emotion."""

    def __init__(self, run: Run, config: Config) -> None:
        super().__init__(run, config)
        self._lexicon = read_lexicon(config.affect.lexicon) if config.affect.lexicon else None
        self.terms = {"affect scorer": affect.TERMS}
        if self._lexicon:
            self.terms["affect lexicon"] = "Those of its source, which the file does not state"
            self.inputs = str([(word, point.tolist()) for word, point in self._lexicon.items()])

    def apply(self, job: TuningJob) -> list[str]:
        is_new = not job.has_affect
        folder = job.models.affect
        job.has_affect = True
        say("Rating the generator's words")
        extend_vocabulary = partial(
            _extend_vocabulary, Layout(job.start).generator, job.workspace / "grown", folder, self.config, self._lexicon
        )
        job.run_once("scorer", lambda: affect.bundled_network().save(folder) if is_new else None)
        job.run_once("vocabulary", lambda: job.executor.call(extend_vocabulary, job.allocate()))
        job.run_once("adopt-vocabulary", partial(_replace_folder, Layout(job.start).generator, job.workspace / "grown"))
        job.prepare()
        if is_new:
            job.run_once("planner", lambda: job.executor.call(partial(_fit_planner, job.snapshot), job.allocate()))
            job.run_once("index", partial(_rate_exemplars, job))
            job.run_once("adopt-index", partial(_replace_folder, job.models.index, job.workspace / "index"))
        objective = partial(
            AffectRegularised, config=self.config.tune, affect=folder, weight=self.config.affect.regulariser
        )
        job.tune(objective, job.examples(AffectExamples))
        return ["Ask for an emotion with --emotion, or emotion= in Python and over HTTP."]


class AffectExamples(RetrievalExamples):
    """Builds examples that carry their requested emotion under "wanted".

    Some are reversed, to predict the message from the reply, so that the generator is also its own reverse model.
    """

    def __call__(self, pairs: pa.Table, random: np.random.Generator) -> list[Example]:
        retrieved = self.retrieve(pairs, random)
        examples = []
        emotions = np.where(retrieved.plan.emotion_requested, retrieved.plan.emotion, np.nan).tolist()
        for pair, example, emotion in zip(retrieved.pairs, self.examples(retrieved), emotions, strict=True):
            if random.random() < self.config.affect.reverse_share:
                target = self.prompts.target(pair["context"][-1]["content"], MESSAGE_TOKENS)
                example = {"source": self.prompts.for_reverse_model(pair["reply"]), "target": target}
                emotion = [np.nan] * len(emotion)
            examples.append(example | {"wanted": emotion})
        return examples


def _replace_folder(old: Location, new: Location) -> None:
    old.delete()
    new.copy_to(old)


def _extend_vocabulary(
    source: Location, out: Location, folder: Location, config: Config, lexicon: Mapping[str, np.ndarray] | None
) -> None:
    """Save the generator to `out`, with emotion tokens unless it is a chat model, and its word offsets to `folder`."""
    generator = Generator.load(source, dtype="auto")
    if not generator.is_chat:
        torch.manual_seed(config.seed)
        add_emotion_tokens(generator.model, generator.tokenizer)
    with out.uploaded() as path:
        generator.save(path)
    rater = lexicon or AffectModel.load(folder, torch.get_num_threads())
    save_offsets(word_offsets(load_prompts(out, config.prompt), generator.model.config.vocab_size, rater), folder)


def _fit_planner(snapshot: Location) -> None:
    """Fit the snapshot's planner to predict emotions, on the first parts of the training pairs."""
    parts = (snapshot / "pairs").children()[:-1][:_PLANNER_PARTS]
    pairs = pa.concat_tables(file.read_table(columns=["context", "vector", *DIMENSIONS]) for file in parts)
    planner = Planner.load(Layout(snapshot).planner)
    emotions = to_points(pairs.select(list(DIMENSIONS)).to_pylist())
    planner.fit_affect(pairs["context"].to_pylist(), to_matrix(pairs["vector"]), emotions)
    planner.save(Layout(snapshot).planner)


def _rate_exemplars(job: TuningJob) -> None:
    """Write a copy of the index whose keys include each exemplar's emotion."""
    old = job.models.index.children()
    new = [job.workspace / "index" / shard.name for shard in old]
    sizes = [len((shard / EXEMPLARS).read_table(columns=["turn"])) for shard in old]
    rater = partial(_ShardRater, old, new, job.models.affect, job.config.retriever)
    pool = job.allocate()
    job.executor.map_parts(
        "Rating exemplars",
        rater,
        [shard / KEYS for shard in new],
        sizes,
        WorkerPool(pool.size * pool.threads, 1),
    )


class _ShardRater:
    """Rebuilds a shard of the index with its exemplars' emotions in the keys."""

    def __init__(self, old: list[Location], new: list[Location], affect_folder: Location, config: Retriever) -> None:
        self._old = old
        self._new = new
        self._affect_model = AffectModel.load(affect_folder)
        self._config = config

    def __call__(self, number: int) -> None:
        shard = Shard.load(self._old[number], whole=True)
        rated = self._affect_model.add_columns(shard.exemplars.select(["reply"]))
        keys = scoring.with_emotions(vectors.all_of(shard.keys), rated)
        Shard.build(shard.exemplars, keys, self._config).save(self._new[number])
