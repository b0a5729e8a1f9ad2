"""`reg tune`: checks its input, and applies a tuning method to make a new run. The old run is only read."""

import hashlib
import tempfile
from dataclasses import replace
from itertools import accumulate

from reg.config.schema import Config
from reg.errors import InputError
from reg.run.layout import EXEMPLARS
from reg.run.run import Run
from reg.runtime.executor import Executor
from reg.runtime.placement import Placement
from reg.runtime.progress import say
from reg.runtime.storage import Location
from reg.training.data.dataset import Dataset, input_bytes
from reg.training.stages.base import tidy_complete_run
from reg.training.stages.publish import Reporter
from reg.training.stages.workspace import Workspace
from reg.training.tuning.adversarial import Adversarial
from reg.training.tuning.affect import Affect
from reg.training.tuning.intention import Intention
from reg.training.tuning.job import TuningJob, TuningMethod
from reg.training.tuning.ratings import Ratings
from reg.training.tuning.score import Score
from reg.training.tuning.search import Search

METHODS: dict[str | None, type[TuningMethod]] = {
    "likelihood": TuningMethod,
    "score": Score,
    "affect": Affect,
    "ratings": Ratings,
    "adversarial": Adversarial,
    "intention": Intention,
    "search": Search,
}


def tune(run: Run, config: Config, out: str, placement: Placement, reporter: Reporter | None = None) -> list[str]:
    """Tune `run` into a new run at `out`, and return lines to show the user."""
    workspace = Workspace(out)
    if workspace.run == run.folder or workspace.run.path.startswith(f"{run.folder.path}/"):
        raise InputError(
            f"{out}: is the run that is tuned, or inside it; tuning makes a new run, so choose another --out"
        )
    if not run.has_generator:
        raise InputError(f"{run.folder}: has no generator to tune; an LLM needs no tuning for --emotion or --search")
    ids_by_shard = ((shard / EXEMPLARS).read_table(columns=["conversation_id"])[0].unique() for shard in run.shards)
    if not any(count > 1 for count in accumulate(map(len, ids_by_shard))):
        raise InputError(f"{run.folder}: its index is all but empty; fill it with `reg index add`")
    workspace.check(config)
    method = METHODS[config.tune.method](run, config)

    def read(work: Location, executor: Executor | None = None) -> Dataset:
        data = Dataset.read(config.data, config.seed, work, executor, run)
        basis = f"{data.fingerprint} {run.manifest.run_id} {run.manifest.index_version} {method.inputs}"
        fingerprint = hashlib.sha256(basis.encode()).hexdigest()
        workspace.check(config, fingerprint)
        return replace(data, fingerprint=fingerprint)

    if workspace.finished:
        with tempfile.TemporaryDirectory() as scratch:
            tidy_complete_run(workspace, read(Location.of(scratch)), reporter)
        return []
    size = input_bytes(config.data, run)
    with workspace.locked() as lease, placement.open(size, config.workers, config.wait_seconds) as executor:
        executor.require_shared(lease.file, f"--out {out}")
        data = read(workspace.read, executor)
        say(data.summary)
        job = TuningJob(run, data, config, workspace, lease, executor)
        lines = method.apply(job)
        job.finish(method.terms, reporter)
    return lines
