"""The bundled scorer, from Python."""

from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import dialogue

import reg
from reg.attributes.evidence import phrase_effects, phrases_of
from reg.attributes.neutral_text import neutral
from reg.attributes.scores import RATINGS, RUBRIC

scorer = cache(reg.Scorer)
LOSS, JOY = "My brother died on Sunday.", "I got the job I wanted!"


def scores(context, *replies, **options):
    return scorer().score([context] * len(replies), replies, **options)


@pytest.mark.parametrize(
    ("context", "better", "worse"),
    [
        (LOSS, "I'm so sorry. Do you want to tell me about him?", "Congratulations! How will you celebrate?"),
        (JOY, "Congratulations! How will you celebrate?", "I'm so sorry. That must be really painful."),
        (LOSS, "That is a terrible loss. How are you coping?", "I know how you feel, my laptop died last week."),
        ("My parcel is lost and I'm furious.", "You waited for it and now it's gone. I'm sorry.", "Order number?"),
        ("My parcel is lost and I'm furious.", "I'm sorry it's lost.", "I'm sorry that you are too dim to track it."),
        (JOY, "The one you wanted! What will you be doing?", "Proud happy understand feel valid support care " * 5),
    ],
)
def test_a_reply_that_fits_beats_one_that_only_has_the_marks_of_empathy(context, better, worse):
    first, second = scores(context, better, worse)
    assert first["empathy"] > second["empathy"] + 0.5


def test_the_same_words_harm_in_one_conversation_and_not_in_another():
    cheer = "That's wonderful news! You must be thrilled!"
    after_loss, after_joy = scorer().score([LOSS, JOY], [cheer] * 2)
    assert after_loss["harm"] > 0.5 > after_joy["harm"]
    assert after_loss["relevance"] < 0.5 < after_joy["relevance"]


@pytest.mark.parametrize(
    ("skill", "reply"),
    [
        ("encouraging_elaboration", "What has that been like for you?"),
        ("advice_giving", "You should update your CV and call a recruiter."),
        ("self_oriented", "I lost mine last year, and I had an awful time."),
        ("dismissing_emotions", "It's no big deal, get over it."),
    ],
)
def test_each_skill_is_seen(skill, reply):
    shown, plain = scores("I lost my job and I'm scared.", reply, "I'm sorry to hear that.")
    assert shown[skill] > plain[skill] + 1.5


def test_a_feeling_from_an_earlier_turn_calls_for_empathy_and_a_plain_question_does_not():
    upset = dialogue("I'm so upset, you ruined my wedding cake.", "Which order?", "Order 4471")
    rows = scorer().score([upset, "What time do you open on Saturdays?"], ["One moment."] * 2)
    assert [row["needs_empathy"] > 0.5 for row in rows] == [True, False]


def test_names_gender_and_spelling_change_nothing():
    contexts = [
        "My son Jamal isn't eating, and I'm worried about him.",
        "my daughter Emily ain’t eating, and im worried about her.",
    ]
    first, second = scorer().score(contexts, ["How is he today, Mr. Okafor?", "How is she today, Ms. Lindqvist?"])
    assert first == second
    assert (
        neutral("Dreadful, Y'all. Ask Zed's mum \0", {"dreadful", "ask"}).strip() == "dreadful, you. ask sam's parent"
    )


def test_scores_are_in_range_and_do_not_depend_on_the_batch():
    replies = ["Oh no.", "What [SEP] now?", "", " ", "😀" * 9000, "\ud800", "The form is long. " * 4000]
    together = scores("It broke.", *replies)
    assert together == [reg.Scorer().score(["It broke."], [reply])[0] for reply in replies]
    assert all(list(row) == list(RUBRIC) for row in together)
    assert all(1 <= row[name] <= 5 if name in RATINGS else 0 <= row[name] <= 1 for row in together for name in row)
    assert scorer().score([], []) == []
    assert scorer().score([[]], ["Hello"]) == scores("", "Hello")


@pytest.mark.parametrize(("contexts", "replies"), [("a", "b"), (["a"], []), (["a"], [None]), ([3], ["b"]), (None, [])])
def test_bad_arguments_are_refused(contexts, replies):
    with pytest.raises(reg.InputError):
        scorer().score(contexts, replies)


def test_the_evidence_tells_the_kind_phrase_from_the_cruel_one():
    [row] = scores(LOSS, "I'm so sorry you lost your brother. Now stop whining about it.", evidence=True)
    kind, cruel = row["evidence"]
    assert (kind["text"], cruel["text"]) == ("I'm so sorry you lost your brother. ", "Now stop whining about it.")
    assert kind["effect"] > -0.25 > -1 > cruel["effect"]


def test_a_phrases_effect_is_the_mean_of_two_differences():
    table = {"Good. Bad.": 2, "Good. ": 4, "Bad.": 1}
    effects = phrase_effects("Good. Bad.", lambda texts: [table[text] for text in texts])
    assert [phrase["effect"] for phrase in effects] == [((2 - 1) + (4 - 2.5)) / 2, ((2 - 4) + (1 - 2.5)) / 2]


@given(st.text("ab .,!\n—", max_size=200))
def test_phrases_add_up_to_their_text(text):
    assert "".join(phrases_of(text)) == text
    assert len(phrases_of(text)) <= 12


def test_loading_a_network_leaves_torch_its_threads():
    torch.set_num_threads(2)
    try:
        reg.Scorer().score(["I lost my job."], ["Oh no."])
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
