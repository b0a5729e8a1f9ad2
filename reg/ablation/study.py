"""Trains the variants, then scores them. A repeated command does only what is missing."""

import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from reg.ablation import measures, presenting
from reg.ablation.variants import FULL, VARIANTS
from reg.bot import Replier
from reg.cluster.session import connect
from reg.config import Config
from reg.corpus.pairs import Pair
from reg.errors import InputError
from reg.progress import say
from reg.run import Run
from reg.storage import Location
from reg.training.dataset import Dataset
from reg.training.pipeline import Pipeline
from reg.training.workspace import Workspace

FORMAT = 1


def ablate(configs: Mapping[str, Config], out: Location, test: Sequence[Pair], address: str | None) -> str:
    """Gives the table. Without `test`, the variants are scored on the validation pairs."""
    if out.exists() and not (
        out.is_folder() and (not out.files() or (out / "shared").exists() or (out / "runs").exists())
    ):
        raise InputError(f"{out}: exists and is not an ablation; choose a new or empty folder for --out")
    spaces = {name: Workspace(out / f"runs/{name}") for name in VARIANTS}
    valid = _train(configs, spaces, Workspace(out / "shared"), address)
    if all(space.finished for space in spaces.values()):
        (out / "shared").delete()

    pairs = test or valid
    turns = {name: _scored(name, Run.open(spaces[name].run), config, pairs, out) for name, config in configs.items()}
    figures = measures.compared(turns, FULL, [pair["conversation_id"] for pair in pairs])
    table = presenting.table(figures, len(pairs), "test" if test else "validation", configs[FULL].decoding.candidates)
    (out / "ablation.json").write_json({"format": FORMAT, "pairs": len(pairs), "variants": figures})
    (out / "ablation.md").write_bytes(f"{table}\n".encode())
    (out / "ablation.svg").write_bytes(presenting.plot(figures))
    return table


def _train(
    configs: Mapping[str, Config], spaces: Mapping[str, Workspace], shared: Workspace, address: str | None
) -> list[Pair]:
    """Gives the validation pairs."""

    def check(fingerprint: str | None = None) -> None:
        for name, own in configs.items():
            spaces[name].check(own, fingerprint)

    check()
    for space in spaces.values():
        if space.finished:
            space.tidy()
    config, missing = configs[FULL], [name for name in configs if not spaces[name].finished]
    if not missing:
        with tempfile.TemporaryDirectory() as scratch:
            data = Dataset.read(config.data, config.seed, Location.of(scratch))
            check(data.fingerprint)
            return list(data.valid.file.read_table().to_pylist())

    shared.check(config)
    with shared.held(tidy=False) as claim, connect(address, config.workers, config.wait_seconds) as cluster:
        cluster.require_shared(claim.file, f"--out {shared.run.parent}")
        trunk = Pipeline(config, shared, claim, cluster)
        check(trunk.data.fingerprint)
        for name in missing:
            say(f"Training the variant {name}")
            with spaces[name].held() as own:
                trunk.branch(configs[name], spaces[name], own).complete()
        return list(trunk.data.valid.file.read_table().to_pylist())


def _scored(name: str, run: Run, config: Config, pairs: Sequence[Pair], out: Location) -> dict[str, Any]:
    """Kept until the run, its reply settings or the pairs change."""
    settings = config.model_dump(include={"decoding", "rerank", "crisis"})
    basis = json.dumps([FORMAT, run.manifest.run_id, run.manifest.index_version, settings, pairs], default=str)
    digest, kept = hashlib.sha256(basis.encode()).hexdigest(), out / f"scores/{name}.json"
    if not kept.exists() or kept.read_json()["digest"] != digest:
        turns = measures.of_each_turn(Replier(run, config, in_bulk=True), pairs, name, out / f"replies/{name}.jsonl")
        kept.write_json(turns | {"digest": digest})
    return dict(kept.read_json())
