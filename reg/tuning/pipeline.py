"""`reg tune`: checks what it is given, and has a method make the new run. The old one is only read."""

import hashlib
import tempfile
from dataclasses import replace
from itertools import accumulate

from reg.cluster.session import Cluster, connect
from reg.config import Config
from reg.errors import InputError
from reg.progress import say
from reg.run import Run
from reg.storage import Location
from reg.training.dataset import Dataset
from reg.training.workspace import Workspace
from reg.tuning.adversarial import Adversarial
from reg.tuning.affect import Affect
from reg.tuning.intention import Intention
from reg.tuning.job import Job, Method
from reg.tuning.ratings import Ratings
from reg.tuning.search import Search

METHODS: dict[str | None, type[Method]] = {
    "likelihood": Method,
    "affect": Affect,
    "ratings": Ratings,
    "adversarial": Adversarial,
    "intention": Intention,
    "search": Search,
}


def tune(run: Run, config: Config, out: str, address: str | None = None) -> list[str]:
    """Gives lines for the user."""
    space = Workspace(out)
    if space.run == run.folder or space.run.path.startswith(f"{run.folder.path}/"):
        raise InputError(
            f"{out}: is the run that is tuned, or inside it; tuning makes a new run, so choose another --out"
        )
    if not run.has_generator:
        raise InputError(f"{run.folder}: has no generator to tune; an LLM needs no tuning for --emotion or --search")
    names = ((shard / "exemplars.parquet").read_table(columns=["conversation_id"])[0].unique() for shard in run.shards)
    if not any(count > 1 for count in accumulate(map(len, names))):
        raise InputError(f"{run.folder}: its index is all but empty; fill it with `reg index add`")
    space.check(config)
    method = METHODS[config.tune.method](run, config)

    def read(work: Location, cluster: Cluster | None = None) -> Dataset:
        data = Dataset.read(config.data, config.seed, work, cluster, run)
        basis = f"{data.fingerprint} {run.manifest.run_id} {run.manifest.index_version} {method.inputs}"
        space.check(config, fingerprint := hashlib.sha256(basis.encode()).hexdigest())
        return replace(data, fingerprint=fingerprint)

    if space.finished:
        with tempfile.TemporaryDirectory() as scratch:
            read(Location.of(scratch))
        say(f"{out} is complete already")
        space.tidy()
        return []
    with space.held() as claim, connect(address, config.workers, config.wait_seconds) as cluster:
        cluster.require_shared(claim.file, f"--out {out}")
        say((data := read(space.read, cluster)).summary)
        lines = method.apply(job := Job(run, data, config, space, claim, cluster))
        job.finish(method.terms)
    return lines
