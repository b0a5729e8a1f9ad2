"""Train the variants, then score them. A repeated command does only what is missing."""

import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from reg.config.schema import Config
from reg.corpus.pairs import Pair
from reg.errors import InputError
from reg.evaluation.ablation import measures, presenting
from reg.evaluation.ablation.variants import FULL, VARIANTS
from reg.evaluation.report import write_report
from reg.reply.pipeline import ReplyPipeline
from reg.run.run import Run
from reg.runtime.placement import Placement
from reg.runtime.progress import say
from reg.runtime.storage import Location
from reg.training.data.dataset import Dataset, input_bytes
from reg.training.stages.pipeline import Pipeline
from reg.training.stages.workspace import Workspace

FORMAT = 1


def ablate(configs: Mapping[str, Config], out: Location, test: Sequence[Pair], placement: Placement) -> str:
    """Train and score the variants, and return the table. Without `test`, the validation pairs are used."""
    if out.exists() and not (
        out.is_folder() and (not out.files() or (out / "shared").exists() or (out / "runs").exists())
    ):
        raise InputError(f"{out}: exists and is not an ablation; choose a new or empty folder for --out")
    workspaces = {name: Workspace(out / f"runs/{name}") for name in VARIANTS}
    valid = _train(configs, workspaces, Workspace(out / "shared"), placement)
    if all(workspace.finished for workspace in workspaces.values()):
        (out / "shared").delete()

    pairs = test or valid
    scores = {
        name: _cached_scores(name, Run.open(workspaces[name].run), config, pairs, out)
        for name, config in configs.items()
    }
    figures = measures.compared(scores, FULL, [pair["conversation_id"] for pair in pairs])
    table = presenting.table(figures, len(pairs), "test" if test else "validation", configs[FULL].decoding.candidates)
    (out / "ablation.json").write_json({"format": FORMAT, "pairs": len(pairs), "variants": figures})
    (out / "ablation.md").write_bytes(f"{table}\n".encode())
    (out / "ablation.svg").write_bytes(presenting.plot(figures))
    return table


def _train(
    configs: Mapping[str, Config], workspaces: Mapping[str, Workspace], shared: Workspace, placement: Placement
) -> list[Pair]:
    """Train the unfinished variants, sharing the stages they have in common, and return the validation pairs."""

    def check(fingerprint: str | None = None) -> None:
        for name, variant_config in configs.items():
            workspaces[name].check(variant_config, fingerprint)

    check()
    for workspace in workspaces.values():
        if workspace.finished:
            workspace.tidy()
    config = configs[FULL]
    missing = [name for name in configs if not workspaces[name].finished]
    if not missing:
        with tempfile.TemporaryDirectory() as scratch:
            data = Dataset.read(config.data, config.seed, Location.of(scratch))
            check(data.fingerprint)
            return list(data.valid.file.read_table().to_pylist())

    shared.check(config)
    size = input_bytes(config.data)
    with shared.locked(tidy=False) as lease, placement.open(size, config.workers, config.wait_seconds) as executor:
        executor.require_shared(lease.file, f"--out {shared.run.parent}")
        shared_pipeline = Pipeline(config, shared, lease, executor)
        check(shared_pipeline.data.fingerprint)
        for name in missing:
            say(f"Training the variant {name}")
            with workspaces[name].locked() as variant_lease:
                shared_pipeline.branch(configs[name], workspaces[name], variant_lease).complete(write_report)
        return list(shared_pipeline.unselected_valid.read_table().to_pylist())


def _cached_scores(name: str, run: Run, config: Config, pairs: Sequence[Pair], out: Location) -> dict[str, Any]:
    """Return a variant's scores, which are cached until the run, its reply settings or the pairs change."""
    settings = config.model_dump(include={"decoding", "rerank", "crisis", "check"})
    cache_key = json.dumps([FORMAT, run.manifest.run_id, run.manifest.index_version, settings, pairs], default=str)
    digest = hashlib.sha256(cache_key.encode()).hexdigest()
    cache_file = out / f"scores/{name}.json"
    if not cache_file.exists() or cache_file.read_json()["digest"] != digest:
        scores = measures.score_variant(
            ReplyPipeline(run, config, in_bulk=True), pairs, name, out / f"replies/{name}.jsonl"
        )
        cache_file.write_json(scores | {"digest": digest})
    return dict(cache_file.read_json())
