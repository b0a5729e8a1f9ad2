"""Tag the parts of a corpus on an executor."""

from collections.abc import Callable, Sequence
from functools import partial

import pyarrow as pa

from reg.attributes import scores
from reg.attributes.affect import AffectModel
from reg.attributes.network import Network
from reg.attributes.scorer import LoadedScorer
from reg.attributes.tagger import LoadedTagger, with_tags
from reg.attributes.tagger_model import TaggerModel
from reg.runtime.executor import Executor
from reg.runtime.storage import Location
from reg.runtime.workers import WorkerPool, thread_limit
from reg.safety.screen import Screen
from reg.tagging.llm_scorer import LlmScorer

# Tokenising, VADER and the n-grams stay on the CPU, so one process alone would leave a GPU mostly idle.
ACTORS_PER_GPU = 8
RISK = pa.field("risk", pa.string())
_SCORED_AT_ONCE = 1024

AddColumns = Callable[[pa.Table], pa.Table]


def tag_parts(
    model: TaggerModel,
    work: Location,
    sources: Sequence[Location],
    targets: Sequence[Location],
    sizes: Sequence[int],
    executor: Executor,
    keep_others: bool = True,
    may_use_gpus: bool = True,
    more_columns: Sequence[Callable[[], AddColumns]] = (),
    label: str = "Tagging",
) -> None:
    """Tag each file of `sources`, and write it to the matching file of `targets`.

    The model is saved in `work`, where every node can read it. Each function in `more_columns` loads another model
    and returns a function that adds that model's columns.
    """
    model.save(work)
    pool = worker_per_core(executor)
    gpu_workers = sum(min(node.cores, ACTORS_PER_GPU * node.gpus) for node in executor.free_nodes())
    if may_use_gpus and gpu_workers and model.network and executor.has_gpus(1):
        pool = WorkerPool(gpu_workers, threads=1, gpus=1 / ACTORS_PER_GPU)
    tagger = partial(_PartTagger, work, sources, targets, pool.device, keep_others, more_columns)
    executor.map_parts(label, tagger, targets, sizes, pool)


def worker_per_core(executor: Executor) -> WorkerPool:
    executor.allocate(1)  # waits for a free node, or refuses
    return WorkerPool(max(sum(node.cores for node in executor.free_nodes()), 1), threads=1)


class _PartTagger:
    """A worker that loads the models once, then tags one part on each call."""

    def __init__(
        self,
        model: Location,
        sources: Sequence[Location],
        targets: Sequence[Location],
        device: str,
        keep_others: bool,
        more_columns: Sequence[Callable[[], AddColumns]],
    ) -> None:
        self._sources = sources
        self._targets = targets
        self._keep_others = keep_others
        self._tagger = LoadedTagger(TaggerModel.load(model), thread_limit(), device)
        self._more_columns = [load() for load in more_columns]

    def __call__(self, number: int) -> None:
        pairs = with_tags(self._sources[number].read_table(use_threads=False), self._tagger, self._keep_others)
        for add_columns in self._more_columns:
            pairs = add_columns(pairs)
        self._targets[number].write_table(pairs)


def affect_columns(folder: Location | None = None) -> AddColumns:
    """Return a function that adds the affect columns, using the model in `folder` or else the bundled one."""
    return AffectModel(Network.load(folder) if folder else None, thread_limit()).add_columns


def risk_column() -> AddColumns:
    """Return a function that adds the risk that the crisis screen finds in each pair's context."""
    screen = Screen(threads=thread_limit())

    def add_column(pairs: pa.Table) -> pa.Table:
        verdicts = screen(pairs["context"].to_pylist())
        return pairs.append_column(RISK, pa.array([verdict.risk for verdict in verdicts], RISK.type))

    return add_column


def score_columns(llm: LlmScorer | None) -> AddColumns:
    """Return a function that adds the scores of the LLM, if there is one, or else those of the bundled scorer."""
    scorer = llm or LoadedScorer()

    def add_columns(pairs: pa.Table) -> pa.Table:
        rows = []
        for batch in pairs.select(["context", "reply"]).to_batches(_SCORED_AT_ONCE):
            rows += scorer.score(batch["context"].to_pylist(), batch["reply"].to_pylist())
        added = pa.Table.from_pylist([row | {"scorer": scorer.name} for row in rows], scores.COLUMNS)
        return pa.table([*pairs.columns, *added.columns], schema=pa.schema([*pairs.schema, *added.schema]))

    return add_columns
