"""`reg compare`: sheets out, ratings in."""

import csv
import json
import re

import numpy as np
import openpyxl
import pytest
from support import dialogue, saved
from upstream import Upstream

from reg.attributes.scores import RUBRIC
from reg.cli.main import main
from reg.corpus.reply_files import read_replies
from reg.evaluation.rating.llm_rater import verdicts
from reg.evaluation.rating.preference import fleiss_kappa, wilson_interval


@pytest.fixture
def systems(tmp_path):
    def replies(text):
        rows = (
            {"conversation_id": n, "turn": 2, "context": dialogue(f"day {n}"), "reply": f"{text} {n}"}
            for n in range(40)
        )
        return "".join(json.dumps(row) + "\n" for row in rows)

    return saved(tmp_path, replies("kind"), "ours.jsonl"), saved(tmp_path, replies('=cold, "é"\n'), "theirs.jsonl")


@pytest.fixture
def compare(capsys):
    def compare(*arguments, status=0):
        assert main(["compare", *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        return " ".join((err if status else out).split())

    return compare


@pytest.fixture
def sheet(systems, compare, tmp_path):
    compare(*systems, "--out", tmp_path / "sheet.csv")
    return rows_of(tmp_path / "sheet.csv")


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def filled(sheet):
    """Empathy goes to the kind reply, relevance is a tie, and fluency is left empty."""
    return [row | {"empathy": 1 if "kind" in row["reply_1"] else 2, "relevance": "tie"} for row in sheet]


def written(rows, path, above=(), **options):
    with path.open("w", newline="") as file:
        csv.writer(file, **options).writerows([*above, rows[0].keys(), *(row.values() for row in rows)])
    return path


def test_a_sheet_is_blind_shuffled_and_inert(systems, sheet, compare, tmp_path):
    days = [int(row["dialogue"].removeprefix("User: day ")) for row in sheet]
    assert days != sorted(days) == list(range(40))
    assert 10 < sum("kind" in row["reply_1"] for row in sheet) < 30
    assert not [cell for row in sheet for cell in row.values() if "ours" in cell or cell.startswith("=")]
    compare(*systems[::-1], "--out", tmp_path / "reversed.csv", "--limit", 9)
    assert rows_of(tmp_path / "reversed.csv") == sheet[:9]
    assert "no ratings are lost" in compare(*systems, "--out", tmp_path / "sheet.csv", status=2)


def test_planted_preferences_come_back_however_the_sheet_was_saved(systems, sheet, compare, tmp_path):
    rows = filled(sheet)
    plain = written(rows, tmp_path / "plain.csv")
    result = compare(*systems, "--sheets", plain)
    assert "empathy 40 100.0% (91.2% to 100.0%) 0.0% (0.0% to 8.8%) 0.0% (0.0% to 8.8%) - 0" in result
    assert "relevance 40 0.0% (0.0% to 8.8%) 100.0%" in result
    assert "fluency 0 - - - - 40" in result
    assert "empathy 40 0.0% (0.0% to 8.8%) 0.0% (0.0% to 8.8%) 100.0%" in compare(*systems[::-1], "--sheets", plain)

    loud = [{f" {name.upper()}": f"{cell} ".upper() for name, cell in row.items()} for row in rows[::-1]]
    book = openpyxl.Workbook()
    for cells in (["Ratings"], [], rows[0].keys(), *(row.values() for row in rows)):
        book.active.append(list(cells))
    book.save(tmp_path / "book.xlsx")
    for other in (written(loud, tmp_path / "loud.csv", [["Ratings"], []], delimiter=";"), tmp_path / "book.xlsx"):
        assert compare(*systems, "--sheets", other) == result


def test_two_raters_get_a_kappa(systems, sheet, compare, tmp_path):
    sheets = [written([row | {"empathy": 1} for row in sheet], tmp_path / name) for name in ("one.csv", "two.csv")]
    assert "raters: 2" in (result := compare(*systems, "--sheets", *sheets))
    assert "1.00 0 relevance" in result
    assert "has this item twice" in compare(*systems, "--sheets", sheets[0], sheets[0], status=2)


@pytest.mark.parametrize(
    ("change", "message"), [({"empathy": "A"}, "line 2: empathy: write 1 or 2"), ({"item": "r1-0"}, "not an item")]
)
def test_a_doubtful_row_is_refused(systems, sheet, compare, tmp_path, change, message):
    assert message in compare(*systems, "--sheets", written([sheet[0] | change], tmp_path / "bad.csv"), status=2)


def test_replies_to_other_dialogues_are_not_paired(systems, compare, tmp_path):
    systems[1].write_text(systems[1].read_text().replace("day", "night"))
    assert "answer different messages" in compare(*systems, "--out", tmp_path / "sheet.csv", status=2)


def test_equal_replies_tie_and_add_no_agreement(systems, compare, tmp_path):
    systems[1].write_text(systems[0].read_text().replace("kind 1", "cold 1"))
    compare(*systems, "--out", tmp_path / "sheet.csv")
    rows = rows_of(tmp_path / "sheet.csv")
    sheets = [written([row | {"empathy": n} for row in rows], tmp_path / f"{n}.csv") for n in (1, 2)]
    assert re.search(r"empathy 40 .*? 72.5% .*? -1.00 0 relevance", compare(*systems, "--sheets", *sheets))


def test_a_model_must_prefer_a_reply_in_both_places(systems, compare, tmp_path):
    def judge(case):
        return f"**Empathy**: {1 if 'kind' in json.loads(case)['reply_1'] else 2}\nrelevance: 1\nfluency: unsure"

    with Upstream(judge) as server:
        result = compare(*systems, "--out", tmp_path / "model.csv", "--llm-url", server.url, "--llm-model", "judge")
        assert len(server.seen) == 80
    assert {row["rater"] for row in rows_of(tmp_path / "model.csv")} == {"model-labelled: judge"}
    assert "Model-labelled; raters: 1" in result
    assert "empathy 40 100.0%" in result
    assert "relevance 40 0.0% (0.0% to 8.8%) 100.0%" in result
    assert "fluency 0" in result

    with Upstream() as server:
        options = ["--out", tmp_path / "none.csv", "--llm-url", server.url, "--llm-model", "judge"]
        assert "no verdict" in compare(*systems, *options, status=1)
    assert not (tmp_path / "none.csv").exists()


def test_only_a_clear_verdict_counts():
    assert verdicts('<think>empathy: 2</think>{"empathy": "Reply 1", "fluency": "tie"}') == {
        "empathy": "1",
        "fluency": "tie",
    }
    assert not verdicts("empathy: 1, 2 or tie\nrelevance: 1/5\nfluency: 1\nfluency: 2")
    assert not verdicts("Empathy: Reply 1 is cold, so the other.\n1. Relevance\n2.\n<think>fluency: 1")


def test_statistics_by_hand():
    # The raters agree on three items of four, and by chance on (3/8)² + (5/8)² of them.
    counts = np.array([[2, 0, 0], [0, 0, 2], [0, 0, 2], [1, 0, 1], [0, 1, 0]])
    assert fleiss_kappa(counts) == pytest.approx((3 / 4 - 34 / 64) / (1 - 34 / 64))
    assert fleiss_kappa(np.array([[2, 0, 0]])) is None
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)


@pytest.mark.parametrize("context", [dialogue("a", "b", "it's c"), ["a", "b", "it's c"]], ids=["messages", "texts"])
@pytest.mark.parametrize("spelled", [json.dumps, repr])
def test_replies_are_read_as_tables_hold_them(tmp_path, context, spelled):
    row = {"conversation_id": 7.0, "turn": 4, "reply": None, "context": spelled(context), "Notes": "", "notes": ""}
    answer = read_replies(str(saved(tmp_path, json.dumps(row), "replies.jsonl")))["7", 4]
    assert (answer.reply, answer.dialogue) == ("", dialogue("a", "b", "it's c"))


def marked_systems(folder):
    """Two systems' replies to three turns. The second lacks one turn, and on another says what the first does."""
    replies = {"ours": ["Kind 0", "Kind 1", "Same"], "theirs": ["Cold 0", None, "Same"]}
    for name, texts in replies.items():
        rows = [
            {"conversation_id": n, "turn": 2, "context": f"Message {n}", "reply": text, "reference": f"Person {n}"}
            for n, text in enumerate(texts)
            if text
        ]
        (folder / name).write_text("\n".join(map(json.dumps, rows)))
    return [str(folder / name) for name in replies]


MARKS = {"Kind": 5, "Same": 2, "Cold": 1, "Pers": 3}


def check_marks(printed):
    rows = [re.split(r"\s{2,}", line) for line in printed.splitlines()[3:]]
    assert [(row[1], row[2][:4], row[-2]) for row in rows] == [
        ("3", "4.00", "0.0%"),
        ("2", "1.50", "50.0%"),
        ("3", "3.00", "0.0%"),
    ]
    assert [row[3][:4] for row in rows[1:]] == ["2.00", "1.00"]


def test_marks_are_given_blind_and_compared_turn_by_turn(tmp_path, capsys):
    files, sheet = marked_systems(tmp_path), tmp_path / "sheet.csv"
    assert main(["rate", *files, "--out", str(sheet)]) == 0
    rows = list(csv.DictReader(sheet.read_text("utf-8-sig").splitlines()))
    assert (len(rows), "ours" in sheet.read_text()) == (7, False)
    sheet.write_text("Item;Overall\n" + "".join(f"{row['item']};{MARKS[row['reply'][:4]]},0\n" for row in rows[::-1]))
    capsys.readouterr()
    assert main(["rate", *files, "--sheets", str(sheet)]) == 0
    check_marks(capsys.readouterr().out)


def test_an_llm_can_give_the_marks(tmp_path, capsys):
    def answer(said):
        return json.dumps(dict.fromkeys(RUBRIC, 1) | {"empathy": MARKS[json.loads(said)["reply"][:4]]})

    with Upstream(answer) as llm:
        words = ["--out", str(tmp_path / "sheet.csv"), "--llm-url", llm.url, "--llm-model", "judge"]
        assert main(["rate", *marked_systems(tmp_path), *words]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("Model-labelled")
    check_marks(printed)
