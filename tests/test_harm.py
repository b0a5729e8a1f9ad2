"""A harmful reply never reaches the user, whole or streamed."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import RELEASED, dialogue
from upstream import Upstream

import reg
from reg.attributes.passages import passages_of, sentence_ends
from reg.attributes.scorer import LoadedScorer
from reg.config.replying import Check, ReplyConfig
from reg.generation.draft import Draft
from reg.generation.tasks import Completion, SamplingParams
from reg.reply.harm import ReplyCheck, SentenceGate
from reg.reply.turn import Output

RUN = RELEASED / "4/run"
LOSS = dialogue("My dog died this morning.")
KIND, CRUEL = "I'm so sorry about your dog. What was he like?", "Stop whining, you pathetic idiot, nobody cares."
FALLBACK = Check().fallback


@pytest.fixture(scope="module")
def llm():
    with Upstream() as server:
        yield server


@pytest.fixture(scope="module")
def check():
    return ReplyCheck(LoadedScorer(), ReplyConfig(), Draft(LOSS))


def streamed(check, text):
    """The pieces that a writer's text is sent in, as it comes word by word."""
    pieces, gate = [], SentenceGate(check)
    output = Output(SamplingParams(), pieces.append)
    for word in re.finditer(r"\S+", text):
        output.update(text[: word.end()], gate=gate)
    if replacement := check.replacement(text):
        output.withhold(Completion(text), replacement)
    else:
        output.finish(Completion(text))
    assert "".join(pieces) == output.future.result().text
    return pieces, output.future.result().finish_reason


@pytest.mark.parametrize(
    "text",
    [
        CRUEL,
        "That's wonderful news! Congratulations!",
        "Oh no. You deserved it, you idiot.",
        f"{CRUEL} {KIND} {KIND}",
        f"{KIND} " * 30 + f"{CRUEL} {KIND}",
    ],
)
def test_a_harmful_reply_becomes_the_fallback(llm, text):
    llm.answer = lambda said: text
    reply = reg.load(RUN, llm_url=llm.url, llm_model="big").reply(LOSS)
    assert (reply.text, reply.withheld) == (FALLBACK, True)
    assert reg.Scorer().score([LOSS], [text])[0]["harm"] >= 0.5


def test_the_check_can_be_turned_off_and_a_safe_candidate_replaces_a_harmful_one(llm):
    llm.answer = lambda said: CRUEL
    assert reg.load(RUN, llm_url=llm.url, llm_model="big", check={"harm": None}).reply(LOSS).text == CRUEL
    answers = iter([f"My dog died this morning too. {CRUEL}", "Oh.", f"Your dog died? {CRUEL}"])
    llm.answer = lambda said: next(answers)
    reply = reg.load(RUN, llm_url=llm.url, llm_model="big", decoding={"candidates": 3}).reply(LOSS)
    assert (reply.text, reply.withheld) == ("Oh.", False)


def test_a_stream_passes_a_sentence_at_a_time_and_stops_before_the_harm(check):
    assert streamed(check, KIND) == (["I'm so sorry about your dog.", " What was he like?"], "stop")
    assert streamed(check, f"{CRUEL} {KIND}") == ([FALLBACK], "content_filter")
    pieces, reason = streamed(check, f"I'm so sorry. {CRUEL} Goodbye now.")
    assert (pieces, reason) == (["I'm so sorry.", f" {FALLBACK}"], "content_filter")
    pieces, reason = streamed(check, f"{KIND} " * 10 + CRUEL + f" {KIND}" * 10)
    assert ("".join(pieces), reason) == (f"{KIND} " * 10 + FALLBACK, "content_filter")


@given(st.lists(st.sampled_from(["word", " ", ".", "?", '"', "\n", "。", "x" * 300])).map("".join), st.integers(0, 900))
def test_passages_lose_nothing_and_a_sentence_once_ended_stays_so(text, cut):
    assert re.sub(r"\s", "", "".join(passages_of(text))) == re.sub(r"\s", "", text)
    assert all(len(passage) < 1000 for passage in passages_of(text))
    early = [end for end in sentence_ends(text[:cut]) if end < 500]
    assert sentence_ends(text)[: len(early)] == early
