"""Training toward good replies: which pairs are kept, and what the report says of the result."""

import json

import pytest
from support import saved

from reg.attributes.good_pairs import good_rows
from reg.cli.main import main
from reg.evaluation.progress import MEASURES, Change, verdict
from reg.metrics.clustered import Estimate
from reg.run.run import Run

WARM = "I'm so sorry. Losing your {} must hurt so much. How are you holding up?"
CRUEL = "Nobody cares about your {}. Stop whining, it is your own fault."
LOSSES = ["dog", "cat", "job", "house", "horse", "shop", "friend", "aunt"]


def kept(*rows):
    return good_rows([dict(zip(("empathy", "harm", "needs_empathy"), row, strict=True)) for row in rows], 2.5).tolist()


def test_harm_always_counts_and_coldness_only_where_empathy_was_due():
    rows = (4, 0, 1), (2.5, 0, 1), (2.4, 0, 1), (1, 0, 0), (4, 0.5, 0), (3, 0, 1)
    assert kept(*rows) == [True, True, False, True, False, True]


def test_a_cold_desk_keeps_its_better_half():
    assert kept((1.2, 0, 1), (2, 0, 1), (1.4, 0, 1), (1.9, 0, 1)) == [False, True, False, True]


def test_harm_is_left_out_however_common():
    assert kept((3, 0.9, 1)) == [False]
    assert kept((3, 0.9, 1), (3, 0.9, 1), (1, 0, 1)) == [False, False, True]


def corpus(folder, name):
    pairs = [
        {
            "conversation_id": f"{name}-{n}-{loss}",
            "context": f"I lost my {loss} and I am so sad.",
            "reply": reply.format(loss),
        }
        for loss in LOSSES
        for n, reply in enumerate((WARM, WARM, CRUEL))
    ]
    return str(saved(folder, "\n".join(map(json.dumps, pairs)), f"{name}.jsonl"))


def test_poor_replies_reach_no_index_unless_they_are_asked_for(tiny, tmp_path, capsys):
    def cruel_and_all():
        replies = [r for file in Run.open(run).exemplar_files for r in file.read_table()["reply"].to_pylist()]
        return sum("whining" in reply for reply in replies), len(replies)

    run, first = str(tmp_path / "run"), corpus(tmp_path, "first")
    settings = [f"data.train={first}", f"data.valid={first}", f"retriever.model={tiny}/encoder"]
    assert main(["train", "retriever", "--out", run, *settings]) == 0
    assert "Leaving out 8 of 24 training pairs and 8 validation pairs" in capsys.readouterr().err
    assert cruel_and_all() == (0, 16)
    assert main(["index", "add", run, second := corpus(tmp_path, "second")]) == 0
    assert "Leaving out 8 of 24 pairs" in capsys.readouterr().err
    assert cruel_and_all() == (0, 32)
    assert main(["index", "add", run, second, "--all"]) == 0
    assert cruel_and_all() == (8, 40)
    assert main(["index", "add", run, second]) == 0
    assert cruel_and_all() == (8, 40)


@pytest.mark.parametrize(
    ("moves", "imitates", "expected"),
    [
        (
            {"loss": -1, "fit": 1},
            True,
            "Training worked: the replies are better than the starting model's in loss and fit",
        ),
        (
            {"loss": -1, "empathy": -1},
            True,
            "Warning: training made the replies worse in empathy, though better in loss",
        ),
        ({"harm": 1}, False, "Warning: training made the replies worse in harm."),
        ({"empathy": 1, "words": 1, "fit": 0.4}, True, "Training made no clear difference"),
        ({"empathy": 1, "loss": 1}, False, "Tuning did no clear harm"),
    ],
)
def test_the_verdict_takes_the_scorers_word_only_against_a_run(moves, imitates, expected):
    steps = [moves.get(measure.name, 0) for measure in MEASURES]
    changes = [
        Change(m, 0, step, Estimate(step, step - 0.5, step + 0.5)) for m, step in zip(MEASURES, steps, strict=True)
    ]
    assert verdict(changes, imitates).startswith(expected)


def test_the_report_compares_with_the_starting_model(run):
    page = (run / "report.html").read_text()
    assert "better than the starting model&#39;s in loss" in page or "though better in loss" in page
    assert page.count("Before training:") == 6
    for records in json.loads((run / "history.json").read_text()).values():
        assert records[0]["valid_before"]["loss"] > records[-1]["valid"]["loss"]
