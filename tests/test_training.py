"""`reg train` and `reg tag` as processes, on real Ray."""

import json
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file
from support import hosted_here

import reg
from reg.attributes.levels import ATTRIBUTES
from reg.attributes.model import Model
from reg.attributes.tagger import Judge
from reg.attributes.tagging import with_tags
from reg.retrieval.encoder import Encoder
from reg.retrieval.index import Shard, to_column
from reg.run import Run
from reg.training.candidates import load_shard
from reg.training.examples import TeacherExamples


def test_the_run_is_complete_and_tidy(run, training):
    manifest = json.loads((run / "manifest.json").read_text())
    assert (manifest["format"], len(manifest["shards"])) == (3, 3)
    assert "EPITOME" in manifest["terms"]["tagger"]
    assert manifest["taggers"] == [Model.find("fast").name] == [Model.find(run).name]
    assert not (run / "work").exists()
    assert not [file for file in run.rglob("*") if file.suffix in (".pt", ".pkl", ".pickle")]
    assert json.loads((run / "generator/config.json").read_text())["d_model"] == 48
    assert "Training G1" in training.process.stderr
    assert not re.search(r"INFO|WARNING|pid=|\.cc:", training.process.stderr + training.process.stdout)


def test_both_stages_learn(run):
    history = json.loads((run / "history.json").read_text())
    for stage, name in (("g1", "loss"), ("joint", "cross_entropy")):
        valid = [record["valid"][name] for record in history[stage] if "valid" in record]
        assert valid[-1] < valid[0]
    moved, untrained = (load_file(run / name / "preference.safetensors") for name in ("retriever", "topic-encoder"))
    assert moved["weight"].any()
    assert not untrained["weight"].any()


def test_corpus_text_is_in_the_index_alone(run):
    replies = pq.read_table(run / "index/1/shard-0000/exemplars.parquet")["reply"].to_pylist()
    others = b"".join(file.read_bytes() for file in run.rglob("*") if file.is_file() and "index" not in file.parts)
    assert replies
    assert not [reply for reply in replies if reply.encode() in others]
    assert (run / "report.html").read_text().count("<svg") == 6


def test_ray_stays_on_loopback_and_out_of_the_home(run, training):
    assert not list(training.home.glob("*ray*")) + list(training.home.glob(".ray"))
    if training.socket_calls is None:
        pytest.skip("needs strace and the right to make a network namespace")
    calls = re.findall(
        r'(bind|connect)\(.*?htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', training.socket_calls
    )
    assert {"bind", "connect"} == {call for call, _, _ in calls}
    outside = {call for call in calls if call[2].removeprefix("::ffff:") not in ("127.0.0.1", "::1")}
    assert not outside


def test_tag_keeps_every_pair_in_order(tiny, tagged_corpus):
    folder, printed = tagged_corpus
    pairs, table = reg.read(tiny / "chats.jsonl"), pq.read_table(folder)
    assert table.select(pairs.column_names).to_pylist() == pairs.to_pylist()
    expected = reg.Tagger().tag(pairs["context"].to_pylist(), pairs["reply"].to_pylist())
    assert table.select(list(expected[0])).to_pylist() == expected
    assert f"Wrote {len(pairs)} tagged pairs" in printed
    assert not list(tiny.glob(".*"))


def test_existing_tags_are_kept(tagged_corpus):
    pairs = reg.read(tagged_corpus[0])
    changed = pairs.set_column(pairs.column_names.index(ATTRIBUTES[0]), ATTRIBUTES[0], [["mid"] * len(pairs)])
    ngrams = Judge(Model.find("ngrams"))
    assert with_tags(changed, ngrams).equals(changed)
    assert set(with_tags(changed, ngrams, keep_others=False)["tagger"].to_pylist()) == {ngrams.model.name}


def test_no_training_example_gets_a_candidate_from_its_own_conversation(run):
    """The nearest keys to a training context are its own conversation's, so only the exclusion keeps them out."""
    stored = Run.open(run)
    config = stored.manifest.config
    config = config.model_copy(update={"joint": config.joint.model_copy(update={"planned_share": 0})})
    pairs = pq.read_table(run / "index/1/shard-0000/exemplars.parquet")
    vectors = Encoder.load(stored.folder / "retriever").embed(pairs["context"].to_pylist())
    shards = hosted_here(map(load_shard, stored.shards))
    build = TeacherExamples(config, stored.folder, stored.folder, stored.folder / "generator", "cpu", shards)
    examples = build(pairs.append_column("vector", to_column(vectors)), np.random.default_rng(0))

    shard = Shard.load(stored.shards[0])
    for name, example in zip(shard.conversations, examples, strict=True):
        own = {shard.keys.reconstruct(row).tobytes() for row, other in enumerate(shard.conversations) if other == name}
        assert len(example["keys"]) == config.joint.candidates
        assert not own & {key.tobytes() for key in example["keys"]}
        assert not example["best"].startswith(f"{name}/")
