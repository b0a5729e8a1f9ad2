"""`reg train` and `reg tag`: in process. The drill repeats the training on Ray."""

import json
import re
import sys
import zlib
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from support import Watched, argv

import reg
from reg.attributes.levels import ATTRIBUTES, one_hot, to_codes
from reg.attributes.tagger import LoadedTagger, with_tags
from reg.attributes.tagger_model import TaggerModel
from reg.cli.main import main
from reg.config.training import Joint as JointStage
from reg.retrieval.encoder import Encoder
from reg.retrieval.index import Shard, to_column
from reg.run.run import Run
from reg.runtime.local import LocalExecutor
from reg.training.data.examples import TeacherExamples
from reg.training.loop import Loop, Schedule
from reg.training.objectives.joint import Joint


def test_the_run_is_complete_and_tidy(run):
    manifest = json.loads((run / "manifest.json").read_text())
    assert (manifest["format"], len(manifest["shards"])) == (7, 3)
    assert "EPITOME" in manifest["terms"]["tagger"]
    assert manifest["taggers"] == [TaggerModel.find("fast").name] == [TaggerModel.find(run).name]
    assert not (run / "work").exists()
    assert not [file for file in run.rglob("*") if file.suffix in (".pt", ".pkl", ".pickle")]
    assert json.loads((run / "generator/config.json").read_text())["d_model"] == 48


def test_both_stages_learn(run):
    history = json.loads((run / "history.json").read_text())
    for stage, name in (("g1", "loss"), ("joint", "cross_entropy")):
        valid = [record["valid"][name] for record in history[stage] if "valid" in record]
        assert valid[-1] < valid[0]


def teacher_examples(run, config, pairs):
    with LocalExecutor().actors([partial(Shard.load, shard) for shard in run.shards]) as shards:
        build = TeacherExamples(config, run.folder, run.folder, run.layout.generator, "cpu", shards)
        return build(pairs, np.random.default_rng(0))


def test_the_retriever_comes_to_agree_with_a_right_teacher(run):
    """This teacher knows each true reply's levels. The planner is left out, so the encoder must learn."""
    stored = Run.open(run)
    pairs = pa.concat_tables(file.read_table() for file in stored.exemplar_files)
    examples = teacher_examples(stored, stored.manifest.config, pairs.append_column("vector", pairs["topic"]))
    truth, width = one_hot(to_codes(pairs.select(list(ATTRIBUTES)).to_pylist())), len(examples[0]["topic"])
    keys = np.array([example["keys"] for example in examples])
    matches = (keys[:, :, width : width + 12] * truth[:, None]).sum(axis=2)
    unseen = np.array([zlib.crc32(name.encode()) % 3 == 0 for name in pairs["conversation_id"].to_pylist()])

    def agreement_after(steps, teacher):
        """How often the first candidate is one of the right teacher's best, on seen and on unseen conversations."""
        joint = Joint(stored.folder, JointStage(retriever_learning_rate=0.01))
        joint.encoder = Encoder.load(stored.layout.topic_encoder)
        rows = [
            example | {"keys": key.tolist(), "topic": example["topic"].tolist(), "teacher": scores.tolist()}
            for example, key, scores in zip(examples, keys, teacher, strict=True)
        ]
        seen = [row for row, is_unseen in zip(rows, unseen, strict=True) if not is_unseen]
        Loop(joint, torch.device("cpu"), "fp32").run(Schedule(steps, steps, 99), lambda _: seen, [], lambda *_: None)
        with torch.no_grad():
            vectors = joint.encoder([row["query"] for row in rows])
            queries = joint.encoder.query(vectors, torch.zeros(len(rows), keys.shape[2] - width)).numpy()
        chosen = (keys * queries[:, None]).sum(axis=2).argmax(axis=1)
        agrees = matches[np.arange(len(rows)), chosen] == matches.max(axis=1)
        return np.array([agrees[~unseen].mean(), agrees[unseen].mean()])

    before, right, wrong = agreement_after(0, matches), agreement_after(15, matches), agreement_after(15, -matches)
    assert right[0] > before[0] + 0.05
    assert (right > wrong + 0.15).all()
    assert (before > wrong).all()


def test_corpus_text_is_in_the_index_alone(run):
    replies = pq.read_table(run / "index/1/shard-0000/exemplars.parquet")["reply"].to_pylist()
    others = b"".join(file.read_bytes() for file in run.rglob("*") if file.is_file() and "index" not in file.parts)
    assert replies
    assert not [reply for reply in replies if reply.encode() in others]
    assert (run / "report.html").read_text().count("<svg") == 6


@pytest.fixture(scope="module")
def training(drill, tiny, tmp_path_factory):
    """`reg train` on two Ray workers, watched inside a private network where this machine can make one."""
    folder = tmp_path_factory.mktemp("training")
    return Watched.run(folder, argv("train", tiny / "config.yaml", "--out", tiny / "ray-run", "workers=2"))


def test_two_workers_on_ray_make_the_run_that_one_process_makes(run, training, tiny):
    assert training.process.returncode == 0, training.process.stderr
    assert "Starting Ray" in training.process.stderr
    assert not re.search(r"INFO|WARNING|pid=|\.cc:", training.process.stderr + training.process.stdout)
    for name in ("generator/model.safetensors", "retriever/model.safetensors"):
        torch.testing.assert_close(load_file(tiny / "ray-run" / name), load_file(run / name), atol=1e-3, rtol=0)


def test_a_run_is_published_even_if_its_report_fails(tiny, tmp_path, monkeypatch, capsys):
    words = ["train", "retriever", "--out", str(tmp_path / "run"), f"data.train={tiny}/chats.jsonl"]
    words += [f"retriever.model={tiny}/encoder", "--tagger", "ngrams"]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "ray", None)  # importing it now raises
        patch.setattr("reg.evaluation.report.evaluate", lambda *_: 1 / 0)
        assert main(words) == 1
    assert "its report failed (ZeroDivisionError)" in capsys.readouterr().err
    assert Run.open(tmp_path / "run").shards
    assert not {"report.html", "work"} & {file.name for file in (tmp_path / "run").iterdir()}
    assert main(words) == 0
    assert "validation pairs" in (tmp_path / "run/report.html").read_text()


def test_ray_stays_on_loopback_and_out_of_the_home(run, training):
    training.assert_stayed_on_loopback()


def test_tag_keeps_every_pair_in_order(tiny, tagged_corpus):
    folder, printed = tagged_corpus
    pairs, table = reg.read(tiny / "chats.jsonl"), pq.read_table(folder)
    assert table.select(pairs.column_names).to_pylist() == pairs.to_pylist()
    expected = reg.Tagger().tag(pairs["context"].to_pylist(), pairs["reply"].to_pylist())
    assert table.select(list(expected[0])).to_pylist() == expected
    assert f"Wrote {len(pairs)} tagged pairs" in printed
    assert [file.name for file in tiny.glob(".*")] == [".tagged.stamp.json"]


def test_existing_tags_are_kept(tagged_corpus):
    pairs = reg.read(tagged_corpus[0])
    changed = pairs.set_column(pairs.column_names.index(ATTRIBUTES[0]), ATTRIBUTES[0], [["mid"] * len(pairs)])
    ngrams = LoadedTagger(TaggerModel.find("ngrams"))
    assert with_tags(changed, ngrams).equals(changed)
    assert set(with_tags(changed, ngrams, keep_others=False)["tagger"].to_pylist()) == {ngrams.model.name}


def test_no_training_example_gets_a_candidate_from_its_own_conversation(run):
    """The nearest keys to a training context are its own conversation's, so only the exclusion keeps them out."""
    stored = Run.open(run)
    config = stored.manifest.config
    config = config.model_copy(update={"joint": config.joint.model_copy(update={"planned_share": 0})})
    pairs = pq.read_table(run / "index/1/shard-0000/exemplars.parquet")
    vectors = Encoder.load(stored.folder / "retriever").embed(pairs["context"].to_pylist())
    examples = teacher_examples(stored, config, pairs.append_column("vector", to_column(vectors)))

    shard = Shard.load(stored.shards[0])
    for name, example in zip(shard.conversations, examples, strict=True):
        own = {shard.keys.matrix[row].tobytes() for row, other in enumerate(shard.conversations) if other == name}
        assert len(example["keys"]) == config.joint.candidates
        assert not own & {key.tobytes() for key in example["keys"]}
        assert not example["best"].startswith(f"{name}/")
