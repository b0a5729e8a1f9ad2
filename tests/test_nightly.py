"""`reg tag` and `reg score` on a folder that grows."""

import json

import pytest
from support import saved

import reg
from reg import samples
from reg.cli.main import main
from reg.tagging import earlier

HEADER, *ROWS = samples.TICKETS.read_text().splitlines()


def night(folder, number, rows):
    saved(folder, "\n".join([HEADER, *rows]), f"in/{number}.csv")


@pytest.mark.parametrize("out", ["scored", "scored.csv", "scored.jsonl"])
def test_only_what_is_new_or_changed_is_done_and_the_result_is_that_of_a_full_run(tmp_path, capsys, out):
    def score(name):
        assert main(["score", str(tmp_path / "in"), "--out", str(tmp_path / name), "--overwrite", "--json"]) == 0
        printed = capsys.readouterr()
        return reg.read(tmp_path / name).to_pylist(), json.loads(printed.out), printed.err

    night(tmp_path, 1, ROWS[:12])
    score(out)
    night(tmp_path, 1, [*ROWS[:11], ROWS[11].rpartition(",")[0].partition(',"')[0] + ",Oh dear."])
    night(tmp_path, 2, ROWS[12:20])
    *again, progress = score(out)
    assert "5 pairs keep their earlier results, and 5 are new" in progress
    assert again == list(score(f"full-{out}")[:2])


def test_results_of_another_tagger_or_an_earlier_installation_are_not_reused(tmp_path, capsys, monkeypatch):
    night(tmp_path, 1, ROWS[:4])
    words = ["tag", str(tmp_path / "in"), "--out", str(tmp_path / "out.parquet"), "--overwrite", "--no-risk"]
    assert main([*words, "--tagger", "ngrams"]) == main(words) == 0
    monkeypatch.setattr(earlier, "_code_digest", lambda: 0)
    assert main(words) == 0
    assert "earlier results" not in capsys.readouterr().err


@pytest.mark.parametrize("out", ["scored", "scored.jsonl"])
@pytest.mark.parametrize("rows", [[], ROWS[:1]])
def test_a_night_with_no_replies_is_no_error(tmp_path, capsys, out, rows):
    night(tmp_path, 1, rows)
    words = ["score", str(tmp_path / "in/1.csv"), "--out", str(tmp_path / out), "--overwrite", "--report", "--min", "3"]
    assert main([*words, "--by", "team"]) == main([*words, "--json"]) == 0
    assert "Wrote 0 scored pairs" in capsys.readouterr().out
    assert (tmp_path / out).exists()


def test_a_users_own_risk_column_is_not_taken_for_an_earlier_result(tmp_path):
    file = saved(tmp_path, "context,reply,risk\nMy parcel is late,Sorry,high", "in.csv")
    words = ["tag", str(file), "--out", str(out := tmp_path / "out.csv"), "--overwrite"]
    assert main([*words, "--no-risk"]) == main(words) == 0
    assert [(row["risk"] or None, row["input_risk"]) for row in reg.read(out).to_pylist()] == [(None, "high")]
