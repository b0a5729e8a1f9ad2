"""What earlier releases stored. The files under released/ were written by those releases, and never change."""

import hashlib
import json
import shutil

import pytest
from support import RELEASED, dialogue, saved

import reg
from reg.attributes.affect import bundled_network
from reg.attributes.scores import RUBRIC
from reg.attributes.tagger import LoadedTagger, with_tags
from reg.attributes.tagger_model import TaggerModel
from reg.config.loading import flatten, load_config
from reg.reply.pipeline import ReplyPipeline
from reg.run.manifest import Manifest
from reg.run.migrations import migrate_manifest
from reg.run.run import Run
from reg.runtime.storage import Location
from reg.tagging.gate import Baseline
from reg.training.data.dataset import Dataset

FIRST = RELEASED / "1"


@pytest.mark.parametrize("release", ["1", "2", "4", "5", "6"])
def test_a_run_replies_as_it_did(release):
    bot = reg.load(RELEASED / release / "run", decoding={"engine": "torch"}, check={"harm": None})
    reply = bot.reply(dialogue("I lost my job."))
    stored = json.loads((RELEASED / release / "reply.json").read_text())
    assert (reply.text, reply.attributes) == (stored["text"], stored["attributes"])
    assert [exemplar["reply"] for exemplar in reply.exemplars] == [e["reply"] for e in stored["exemplars"]]


@pytest.mark.parametrize(
    ("release", "redaction"), [("1", 0), ("2", 1), ("3", 1), ("4", 2), ("5", 2), ("6", 2), ("7", 2)]
)
def test_each_format_migrates_whole(release, redaction):
    stored = json.loads((RELEASED / release / "run/manifest.json").read_text())
    manifest = Manifest.model_validate(migrate_manifest(json.loads(json.dumps(stored)))).model_dump()
    assert (manifest["format"], manifest["redaction"], manifest["config"]["crisis"]["message"]) == (7, redaction, None)
    before, after = flatten(stored), flatten(manifest)
    assert {key for key in before if before[key] != after.get(key)} <= {
        "format",
        "prompt_version",
        "config.crisis.message",
        "config.llm.max_tokens",
        "config.llm.timeout_seconds",
        "config.serve.timeout_seconds",
    }


def test_a_run_of_gguf_files_scores_as_it_did():
    """Its tiny model's likeliest tokens are too close for a reply to be the same on every CPU."""
    stored = json.loads((RELEASED / "7/score.json").read_text())
    engine = ReplyPipeline(Run.open(RELEASED / "7/run")).generator.engine
    assert engine.score([stored["source"]], [stored["target"]]) == pytest.approx([stored["loss"]], abs=0.1)
    assert reg.load(RELEASED / "7/run", check={"harm": None}).reply(dialogue("I lost my job.")).text


def test_an_earlier_run_does_not_claim_todays_defaults():
    config = Run.open(FIRST / "run").config
    assert (config.data.min_empathy, config.g1.exemplar_dropout, config.prompt.exemplar_message_tokens) == (None, 1, 0)


def test_a_migration_keeps_the_operators_message_and_knows_an_edited_first_format():
    stored = json.loads((RELEASED / "3/run/manifest.json").read_text())
    stored["config"]["crisis"]["message"] = "Call our nurse."
    assert migrate_manifest(stored)["config"]["crisis"] == {"message": "Call our nurse."}
    edited = json.loads((RELEASED / "1/run/manifest.json").read_text()) | {"format": 3}
    assert Manifest.model_validate(migrate_manifest(edited)).redaction == 0


def test_a_run_with_three_tunings_replies_and_searches_as_it_did(tmp_path):
    """The run's scorer, of 23 MB, is the bundled one. Should that ever change, keep the old file with the run."""
    run = shutil.copytree(RELEASED / "3/run", tmp_path / "run")
    scorer = bundled_network().files()["network.safetensors"]
    assert hashlib.sha256(scorer).hexdigest().startswith("a6015406a90bd588")
    (run / "affect/network.safetensors").write_bytes(scorer)
    bot, stored = reg.load(run, decoding={"engine": "torch"}), json.loads((RELEASED / "3/reply.json").read_text())
    reply = bot.reply(dialogue("I lost my job."), emotion={"valence": 0.2})
    assert (reply.text, reply.emotion) == (stored["text"], pytest.approx(stored["emotion"], abs=2e-3))
    documents = {
        "a.txt": "The dogs are home.",
        "ferry.txt": "When does it go? At nine, from memory.",
        "z.txt": "A memory of the dogs.",
    }
    for name, text in documents.items():
        saved(tmp_path, text, f"documents/{name}")
    found = bot.reply(dialogue("When does it go?"), search=tmp_path / "documents")
    assert (found.query, found.sources[0]["url"]) == ("that had go memory", "ferry.txt")
    assert Run.open(run).manifest.intention == "joy"


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".csv"])
def test_tagged_pairs_open_and_their_tagger_gives_the_same_tags(suffix):
    stored = reg.read(FIRST / f"tagged{suffix}").to_pylist()
    for model in ("ngrams", FIRST / "run"):
        again = with_tags(
            reg.read(FIRST / "chats.jsonl").slice(0, len(stored)), LoadedTagger(TaggerModel.find(model))
        ).to_pylist()
        assert [row.pop("context") for row in again] == [row["context"] for row in stored]
        for old, new in zip(stored, again, strict=True):
            assert new == pytest.approx({name: old[name] for name in new}, abs=2e-4)


def test_scored_pairs_open_whole_and_serve_as_a_baseline():
    file = RELEASED / "4/scored.csv"
    stored = reg.read(file).to_pylist()
    assert stored[0].keys() >= {*RUBRIC, "sentiment", "risk"}
    turns = Baseline.read(str(file), stored[0]["scorer"]).turns
    assert [empathy for empathy, _ in turns.values()] == [float(pair["empathy"]) for pair in stored]


def test_a_config_opens_and_its_data_keeps_its_fingerprint(tmp_path):
    config = load_config(str(FIRST / "config.yaml"), [f"data.train={FIRST / 'chats.jsonl'}"])
    data = Dataset.read(config.data, config.seed, Location.of(tmp_path))
    assert data.fingerprint == Run.open(FIRST / "run").manifest.data_fingerprint


def test_a_missing_id_derives_as_it_did(tmp_path):
    (tmp_path / "chat.jsonl").write_text(
        json.dumps({"messages": [{"role": "system", "content": None}, *dialogue(" é", "b")]})
    )
    assert reg.read(tmp_path / "chat.jsonl")["conversation_id"].to_pylist() == ["8e2603d448094e97"]


def test_kept_columns_still_filter():
    found = reg.load(RELEASED / "5/run").retrieve(dialogue("I lost my job."), k=3, where={"tenant": "b"})
    assert [exemplar["tenant"] for exemplar in found] == ["b"] * 3
