"""REG replaces only what it wrote, and leaves nothing behind."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import RELEASED, chat, read_lines, saved

import reg
from reg.cli.main import main

CHATS = RELEASED / "1/chats.jsonl"


def tag(*words):
    return main(["tag", *map(str, words), "--tagger", "ngrams"])


@pytest.mark.parametrize("name", ["jan.csv", "jan.jsonl", "jan.parquet", "table/part-00000.parquet"])
@pytest.mark.parametrize("options", [[], ["--overwrite"]])
def test_a_raw_export_is_never_replaced_with_tags(tmp_path, capsys, name, options):
    raw = saved(tmp_path, "context,reply\nHi,Hello\n" if name.endswith("csv") else chat("Hi", "Hello"), name)
    if name.endswith("parquet"):
        pq.write_table(pa.table({"context": ["Hi"], "reply": ["Hello"]}), raw)
    shutil.copy(CHATS, tmp_path)
    before = raw.read_bytes()
    assert tag(tmp_path, "--out", tmp_path / name.partition("/")[0], *options) == 2
    said = capsys.readouterr().err
    assert ("did not write" in said, "--overwrite" in said, raw.read_bytes()) == (True, False, before)


def test_nor_is_another_report_or_another_file_of_replies(tmp_path):
    page, lines = saved(tmp_path, "<p>Mine</p>", "mine.html"), saved(tmp_path, chat("Hi", "Hello"), "mine.jsonl")
    assert tag(CHATS, "--out", tmp_path / "out.csv", "--report", page, "--overwrite") == 2
    assert main(["generate", str(RELEASED / "1/run"), str(CHATS), "--out", str(lines)]) == 2
    assert (page.read_text(), lines.read_text()) == ("<p>Mine</p>", chat("Hi", "Hello"))


def test_a_replaced_output_takes_its_report_with_it(tmp_path):
    assert tag(CHATS, "--out", tmp_path / "out.csv", "--report") == 0
    assert (tmp_path / "out.csv.report.html").exists()
    assert tag(CHATS, "--out", tmp_path / "out.csv", "--overwrite") == 0
    assert sorted(file.name for file in tmp_path.iterdir()) == [".out.csv.stamp.json", "out.csv"]


@pytest.mark.parametrize("was_published", [False, True])
def test_a_rerun_clears_what_a_killed_job_left(tmp_path, was_published):
    if was_published:
        shutil.copy(RELEASED / "1/tagged.csv", tmp_path / "out.csv")
    for name in (
        ".out.csv.0123abcd",
        ".out.csv.rejects.jsonl.0123abcd",
        ".out.csv.work/pairs/a.parquet",
        ".out.csv.swp",
    ):
        saved(tmp_path, "someone's words", name)
    assert tag(CHATS, "--out", tmp_path / "out.csv") == 2 * was_published
    stamp = [] if was_published else [".out.csv.stamp.json"]
    assert sorted(file.name for file in tmp_path.iterdir()) == [*stamp, ".out.csv.swp", "out.csv"]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_a_column_named_like_a_score_costs_no_apostrophe(tmp_path, suffix):
    source = saved(tmp_path, chat("Hi", "''Tis true", csat_score="5", note="'=1"), "in.jsonl")
    assert tag(source, "--out", out := tmp_path / f"out{suffix}") == 0
    assert reg.read(out).select(["reply", "note"]).to_pylist() == [{"reply": "''Tis true", "note": "'=1"}]


def test_tags_have_a_risk_column_and_the_report_quotes_no_personal_detail(tmp_path, capsys):
    lines = chat("I want to die", "Oh no.", "Tonight.", "Please call someone.", risk="ours", agent="pat@example.org")
    said = ["I'm Maria Lopez, card 4111 1111 1111 1111", "Thanks Maria, I wrote to maria@example.org"]
    source = saved(tmp_path, lines + chat(*said, id="maria@example.org"), "in.jsonl")
    assert tag(source, "--out", tmp_path / "out.jsonl", "--report", tmp_path / "report.html", "--by", "agent") == 0
    rows = read_lines(tmp_path / "out.jsonl")
    assert [(row["risk"], row["input_risk"]) for row in rows] == [("self_harm", "ours")] * 2 + [(None, None)]
    assert rows[2]["reply"] == said[1]
    assert "self_harm 2" in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text()
    assert "I wrote to [email]" in page
    assert not [detail for detail in ("Maria", "4111", "example.org") if detail in page]


def test_a_last_message_at_risk_is_found_though_nobody_answered_it(tmp_path, capsys):
    answered = chat("Hi", "Hello", "Thanks", id="fine")
    at_risk = chat("Hi", "Hello", "I'm going to kill myself tonight", id="a") + chat("I want to die", id="b")
    out, listed = tmp_path / "out.jsonl", tmp_path / "out.jsonl.unanswered.jsonl"
    assert tag(saved(tmp_path, answered + at_risk, "in.jsonl"), "--out", out) == 0
    assert [tuple(row.values()) for row in read_lines(listed)] == [("a", 3, "self_harm"), ("b", 1, "self_harm")]
    assert "Unanswered last messages at risk: 2" in capsys.readouterr().out
    assert tag(saved(tmp_path, answered, "in.jsonl"), "--out", out, "--overwrite") == 0
    assert not listed.exists()
