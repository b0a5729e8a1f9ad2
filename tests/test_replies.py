"""The reply path, through Python and the commands that share it."""

import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import dialogue, read_lines, saved

import reg
from reg.attributes.levels import ATTRIBUTES
from reg.cli.main import main
from reg.evaluation.evaluate import obedience
from reg.evaluation.retrieval import emotion_measures
from reg.metrics import text

JOB = dialogue("I lost my job.")


@pytest.fixture(scope="module")
def bot(run):
    return reg.load(run)


@pytest.fixture
def generate(run, tmp_path):
    def generate(corpus, *options):
        assert main(["generate", str(run), str(corpus), "--out", str(tmp_path / "replies.jsonl"), *options]) == 0
        return read_lines(tmp_path / "replies.jsonl")

    return generate


def test_a_request_steers_levels_and_exemplars(bot):
    for level in ("low", "high"):
        reply = bot.reply(JOB, attributes={"exploration": level})
        assert reply.text
        assert list(reply.attributes) == list(ATTRIBUTES)
        assert {reply.attributes["exploration"], *(exemplar["exploration"] for exemplar in reply.exemplars)} == {level}


def test_generate_and_python_agree(bot, generate, tiny, tmp_path):
    (tmp_path / "new.jsonl").write_text(
        (tiny / "chats.jsonl").read_text().replace('"sample-', '"new-').replace('t": "', 't": "So ')
    )
    rows = generate(tmp_path / "new.jsonl", "--limit", "9", "--attribute", "sentiment=low")
    replies = bot.replies([row["context"] for row in rows], {"sentiment": "low"})
    assert [(row["reply"], row["attributes"]) for row in rows] == [(r.text, r.attributes) for r in replies]
    assert [row["reference"] for row in rows] == reg.read(tmp_path / "new.jsonl")["reply"].to_pylist()[:9]
    assert rows[0]["exemplars"][0].keys() == {"conversation_id", "turn", "score", *ATTRIBUTES}


def test_no_pair_retrieves_its_own_conversation(bot, generate, tiny):
    def own(rows, found):
        return [
            e for row, es in zip(rows, found, strict=True) for e in es if e["conversation_id"] == row["conversation_id"]
        ]

    rows = generate(tiny / "chats.jsonl")
    assert not own(rows, [row["exemplars"] for row in rows])
    assert own(rows, [reply.exemplars for reply in bot.replies([row["context"] for row in rows])])


def test_an_indexed_conversation_is_known_under_another_id(generate, tiny, tmp_path):
    (tmp_path / "renamed.jsonl").write_text((tiny / "chats.jsonl").read_text().replace('"sample-', '"new-'))
    for row in generate(tmp_path / "renamed.jsonl"):
        assert row["conversation_id"].replace("new", "sample") not in [e["conversation_id"] for e in row["exemplars"]]


def test_the_true_reply_and_the_emotion_label_change_nothing(generate, tiny, tmp_path):
    results = []
    for reply, emotion in (("I am so happy for you!", "joyful"), ("How awful. What happened?", "sad")):
        chats = read_lines(tiny / "chats.jsonl")
        for chat in chats:
            chat["messages"][-1]["content"], chat["emotion"] = reply, emotion
        (tmp_path / "changed.jsonl").write_text("\n".join(map(json.dumps, chats)))
        results.append([(r["reply"], r["attributes"], r["exemplars"]) for r in generate(tmp_path / "changed.jsonl")])
    assert results[0] == results[1]
    assert len({reply for reply, _, _ in results[0]}) > 1


def test_a_moved_run_loads_offline_without_ray(bot, run, tiny, tmp_path):
    moved, away = shutil.copytree(run, tmp_path / "moved"), tmp_path / "away"
    script = f"import reg, sys; print(reg.load({str(moved)!r}).reply({JOB}).text); assert 'ray' not in sys.modules"
    tiny.rename(away)  # takes the first copy, the corpus and the starting models with it
    try:
        words = ["env", "-u", "HF_HUB_OFFLINE", sys.executable, "-c", script]
        printed = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    finally:
        away.rename(tiny)
    assert printed.strip() == bot.reply(JOB).text


def test_a_run_loads_from_a_uri(bot, run):
    assert reg.load(run.as_uri()).reply(JOB) == bot.reply(JOB)


def test_a_seed_repeats_a_sample_in_any_batch(run):
    sampler = reg.load(run, decoding={"temperature": 1})
    assert sampler.reply(JOB, seed=1).text == sampler.replies([dialogue("Hi"), JOB], seed=1)[1].text
    assert len({sampler.reply(JOB, seed=seed).text for seed in range(4)}) > 1
    assert len({sampler.reply(JOB).text for _ in range(4)}) > 1


@pytest.mark.parametrize("messages", [[], dialogue("Hi", "Hello"), dialogue(" "), "Hi", [{"role": "user"}], None])
def test_a_dialogue_must_await_a_reply(bot, messages):
    with pytest.raises(reg.InputError):
        bot.reply(messages)


def test_long_and_odd_dialogues_get_a_reply(bot):
    assert all(reply.text for reply in bot.replies([dialogue("😀" * 200_000), dialogue(*["word " * 300] * 201)]))
    assert bot.replies([]) == []


def test_chat_shows_exemplars_and_takes_levels(bot, run, monkeypatch, capsys):
    typed = "/set exploration=huge\n/set exploration=high\nI lost my job.\n/exemplars\n/quit\nnever read"
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    assert main(["chat", str(run)]) == 0
    out, err = capsys.readouterr()
    reply = bot.reply(JOB, {"exploration": "high"})
    assert out.count("reg> ") == 1
    assert f"reg> {reply.text}" in out
    assert reply.exemplars[0]["reply"] in out
    assert "unknown exploration level 'huge'" in err


def test_evaluate(run, tiny, capsys):
    def figures(*options):
        assert main(["evaluate", str(run), str(tiny / "chats.jsonl"), "--limit", "40", "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    int8, fp32 = figures(), figures("decoding.engine=torch")
    assert int8["replies"]["planned"]["perplexity"] == pytest.approx(fp32["replies"]["planned"]["perplexity"], rel=0.06)
    assert int8["obedience"]["sentiment"]["requests"] == int8["pairs"] == 40
    retrieval = int8["retrieval"]
    assert retrieval["reg"]["steered_alignment"] > retrieval["reg"]["blind_alignment"]
    assert max(retrieval, key=lambda name: retrieval[name]["topic_similarity"]) == "semantic"
    assert retrieval["semantic"]["topic_similarity"] < 0.9999  # 1 would mean that pairs found themselves


def test_evaluate_scores_another_systems_replies(generate, run, tiny, tmp_path, capsys):
    def figures(*options, status=0):
        capsys.readouterr()
        assert main(["evaluate", str(run), str(tiny / "chats.jsonl"), "--json", *map(str, options)]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    rows = generate(tiny / "chats.jsonl", "--limit", "20")
    given, own = figures("--replies", tmp_path / "replies.jsonl"), figures("--limit", 20)["replies"]["planned"]
    assert given["replies"]["given"] | {"perplexity": own["perplexity"]} == own
    assert given["pairs"] + given["unanswered_pairs"] == len(reg.read(tiny / "chats.jsonl"))

    lines = ["Conversation ID\tTurn\tReply", *("{conversation_id}\t{turn}\t{reference}".format(**row) for row in rows)]
    perfect = figures("--replies", saved(tmp_path, "\n".join([*lines, "other\t2\tHi"])))
    assert (round(perfect["replies"]["given"]["bleu"]), perfect["unmatched_replies"]) == (100, 1)
    assert set(perfect["levels"]["given"].values()) == {100}
    assert "line 22: a second reply" in figures("--replies", saved(tmp_path, "\n".join(lines + lines[1:])), status=2)
    assert "has no conversation_id" in figures("--replies", saved(tmp_path, f"{lines[0]}\nother\t2\tHi"), status=2)


def test_measures_by_hand():
    replies = ["That’s great! Well done", "I am so sorry", "i am so sorry", "my dog is ill"]
    habits = text.habits(replies, [dialogue("so my dog is")] * 4, ["sad", "sad", "proud", None])
    assert habits == pytest.approx({"echo": 100 / 11, "commonest": 50, "wrong_tone": 50, "words": 19 / 4})
    assert text.fit(np.array([[1, 0], [1, 0]]), np.eye(2)).tolist() == [50, -50]
    assert text.diversity(["So good so", "so good"]) == pytest.approx({"dist_1": 40, "dist_2": 200 / 3})
    measures = emotion_measures(["sad", "sad", "sad", "nostalgic", None], ["sad", "angry", "proud", "sad", "sad"])
    assert measures == {"emotion_match": 25, "tone_clash": 25}
    assert emotion_measures([None], ["sad"]) == {"emotion_match": None, "tone_clash": None}
    table = obedience(*(np.array([[level] * 4 for level in levels]) for levels in ([0, 2], [0, 1], [1, 1])))
    assert table["sentiment"] == {"requests": 2, "obeyed": 50, "unsteered": 0}
    assert table["sentiment=low"]["obeyed"] == 100
    assert "sentiment=mid" not in table
