"""Tagging parts of a corpus on Ray Data."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reg.attributes.affect import Scorer
from reg.attributes.model import Model
from reg.attributes.tagger import Judge
from reg.cluster.crew import Crew
from reg.cluster.passes import run_pass
from reg.cluster.session import Cluster
from reg.corpus import tagged
from reg.storage import Location

# Tokenizing, VADER and the n-grams stay on the CPU, so one process alone would leave a GPU mostly idle.
ACTORS_PER_GPU = 8


def without_tags(pairs: pa.Table) -> pa.Table:
    return pairs.select([name for name in pairs.column_names if name not in tagged.TAGS.names])


def with_tags(pairs: pa.Table, judge: Judge, keep_others: bool = True) -> pa.Table:
    """Tag the pairs that have no tags yet and, unless `keep_others`, those that another tagger tagged."""
    own, has_tags = judge.model.name, "tagger" in pairs.column_names
    rows = pairs.select(tagged.TAGS.names).to_pylist() if has_tags else [{"tagger": None}] * len(pairs)
    due = [n for n, row in enumerate(rows) if not row["tagger"] or not (keep_others or row["tagger"] == own)]
    if due:
        ends = np.cumsum(pc.list_value_length(pairs["context"]).to_numpy())
        messages = pc.struct_field(pc.list_flatten(pairs["context"]), "content").take(ends[due] - 1).to_pylist()
        for number, tags in zip(due, judge.tag(messages, pairs["reply"].take(due).to_pylist()), strict=True):
            rows[number] = tags | {"tagger": own, "reg_format": tagged.FORMAT}
    bare, tags = without_tags(pairs), pa.Table.from_pylist(rows, tagged.TAGS)
    return pa.Table.from_arrays([*bare.columns, *tags.columns], schema=pa.schema([*bare.schema, *tags.schema]))


def tag_parts(
    model: Model,
    work: Location,
    sources: Sequence[Location],
    targets: Sequence[Location],
    sizes: Sequence[int],
    cluster: Cluster,
    keep_others: bool = True,
    may_use_gpus: bool = True,
    scorer: Callable[[], Scorer] | None = None,
) -> None:
    """The model goes through `work`, where every node can reach it. A `scorer` adds the columns of affect."""
    model.save(work)
    cluster.crew(1)  # waits for a free node, or refuses
    nodes = cluster.nodes(free=True)
    crew = Crew(max(sum(node.cores for node in nodes), 1), threads=1)
    on_gpus = sum(min(node.cores, ACTORS_PER_GPU * node.gpus) for node in nodes)
    if may_use_gpus and on_gpus and model.network and cluster.has_gpus(1):
        crew = Crew(on_gpus, threads=1, gpus=1 / ACTORS_PER_GPU)
    tagger = partial(_Tagger, work, sources, targets, crew.device, keep_others, scorer)
    run_pass("Tagging", tagger, targets, sizes, crew)


class _Tagger:
    def __init__(
        self,
        model: Location,
        sources: Sequence[Location],
        targets: Sequence[Location],
        device: str,
        keep_others: bool,
        scorer: Callable[[], Scorer] | None,
    ) -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        self._sources, self._targets, self._keep_others = sources, targets, keep_others
        self._judge, self._scorer = Judge(Model.load(model), threads=1, device=device), scorer() if scorer else None

    def __call__(self, number: int) -> None:
        pairs = with_tags(self._sources[number].read_table(use_threads=False), self._judge, self._keep_others)
        self._targets[number].write_table(self._scorer.added_to(pairs) if self._scorer else pairs)
