"""Builds the ready-made run from the bundled exemplars, and two models from the hub."""

import pyarrow.parquet as pq

from reg import samples
from reg.attributes.levels import ATTRIBUTES, to_codes
from reg.attributes.tagger_model import NAMES, TaggerModel
from reg.config.schema import Config
from reg.config.training import READY
from reg.corpus.pairs import PAIR
from reg.generation.engines.ctranslate2_engine import convert
from reg.generation.engines.devices import check_llama_can_run
from reg.generation.engines.gguf_file import convert_to_gguf
from reg.generation.generator import store_by_name
from reg.retrieval import scoring
from reg.retrieval.encoder import Encoder
from reg.retrieval.index import Shard, to_column
from reg.retrieval.planner import Planner
from reg.run.layout import Layout, shard_folder
from reg.run.manifest import FORMAT, REDACTION, Manifest
from reg.run.run import Run
from reg.runtime.hub import HubModel
from reg.runtime.lease import Lease
from reg.runtime.pretrained import licence_of
from reg.runtime.progress import say
from reg.runtime.storage import Location
from reg.safety.classifier import TERMS as SCREEN_TERMS


def build(config: Config, folder: Location, lease: Lease) -> None:
    """Write the run into `folder`. The manifest comes last, so an interrupted build starts again."""
    if config.task == "replies" and config.g1.model == READY:
        check_llama_can_run()
    say(f"Making the ready-made run, once, in {folder}")
    for stale in folder.children():
        stale.delete()
    layout = Layout(folder)
    models = [config.retriever.model]
    if config.task == "replies":
        weights = store_by_name(config.g1.model, layout.generator)
        say("Converting the chat model")
        if config.g1.model == READY:
            convert_to_gguf(weights, layout.gguf)
        else:
            convert(layout.generator, layout.ctranslate2)
        models.append(config.g1.model)
    shard = _index(config, layout)
    tagger = TaggerModel.find(NAMES[0])
    tagger.save(layout.tagger)

    terms = {"exemplars": samples.TERMS, "tagger": tagger.card["terms"], "screen": SCREEN_TERMS}
    manifest = Manifest(
        format=FORMAT,
        run_id=folder.name,
        config=config,
        data_fingerprint=READY,
        taggers=["model-labelled"],
        terms=terms | {name: licence_of(name) for name in models},
        redaction=REDACTION,
        index_version=1,
        shards=[layout.name_of(shard)],
        files=layout.sizes(folder),
        removed=[],
        removed_digests=[],
        tunings=[],
    )
    lease.check()
    Run(folder, manifest).write_manifest()


def _index(config: Config, layout: Layout[Location]) -> Location:
    """Write the encoders, the planner and the index, and return the folder of its one shard."""
    encoder = Encoder.pretrained(HubModel(config.retriever.model).download(), config.retriever.context_tokens)
    for part in (layout.retriever, layout.topic_encoder):
        with part.uploaded() as path:
            encoder.save(path)
    pairs = pq.read_table(samples.EXEMPLARS)
    say(f"Indexing {len(pairs):,} exemplars")
    pairs = pairs.cast(pairs.schema.set(pairs.schema.get_field_index("context"), PAIR.field("context")))
    contexts = pairs["context"].to_pylist()
    vectors = Encoder.load(layout.retriever, int8=True).embed(contexts)
    levels = to_codes(pairs.select(list(ATTRIBUTES)).to_pylist())
    planner = Planner.fit(contexts, vectors, levels, pairs["emotion"].to_pylist(), config.seed)
    planner.save(layout.planner)
    embedded = pairs.append_column("vector", to_column(vectors)).append_column("topic", to_column(vectors))
    folder = shard_folder(layout.index / "1", 0)
    Shard.build(*scoring.indexed(embedded, planner), config.retriever).save(folder)
    return folder
