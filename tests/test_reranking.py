"""Several candidates, and what guides a reply with a request."""

from dataclasses import replace

import pytest
from support import RELEASED, dialogue

import reg
from reg import config
from reg.attributes.sentiment import valence, works_against
from reg.bot import Bot, Replier
from reg.generation.jobs import Draft, Wishes
from reg.generation.reranking import agreement, copied, tactlessness, without_repeats
from reg.generation.stock import AN_AI, stock_answer
from reg.generation.words import words_of
from reg.run import Run

RUN = Run.open(RELEASED / "1/run")
DRAFT = Draft(dialogue("My dog is ill.", "Oh no, poor thing.", "He will not eat."), {}, frozenset(), [], False)
MERITS = [name for name in config.Rerank.model_fields if name != "exemplars"]


def test_merits_by_hand():
    # Against the first, 2 of 3 and 3 words are shared, and 1 of 2 and 2 pairs. Against the second, nothing.
    assert agreement("so sorry friend", ["So sorry!", "wow"]) == pytest.approx((2 / 3 + 1 / 2) / 4)
    assert copied("so my dog is ill", ["My dog is", "dog is ill"], 3) == pytest.approx(2 / 3)
    tones = ("That's great! When?", "I'm sorry to hear that. I hope it passes.", "When?")
    assert [tactlessness(text, 0.8, 0.1) for text in tones] == pytest.approx([0.64, 0.01, 0])
    assert agreement("", []) == copied("", [], 2) == 0
    assert [works_against(value, level) for level in ("low", "mid", "high") for value in (-1, 1)] == [0, 1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("merit", "worse", "better", "changes"),
    [
        ("consensus", "How nice.", "I am so sorry.", {"neighbours": ("So sorry.",)}),
        ("context", "How nice.", "My dog is ill. Oh no, poor thing. He will not eat.", {}),
        ("echo", "So he will not eat.", "Call the vet.", {}),
        ("repetition", "The poor thing.", "My dog is ill too.", {}),
        ("length", "Oh.", "Oh dear.", {}),
        ("tone", "That's great!", "I'm so sorry.", {"mood": (0.9, 0.1)}),
        ("untidy", "thats sad", "That's sad.", {}),
        (
            "levels",
            "I see.",
            "What did the vet say?",
            {"attributes": {"exploration": "high"}, "requested": {"exploration"}},
        ),
    ],
)
def test_each_merit_can_overturn_the_generators_order(merit, worse, better, changes):
    def chosen(weight):
        weights = config.Rerank(**dict.fromkeys(MERITS, 0) | {"order": 1e-4, merit: weight})
        reranker = Replier(RUN).writer.reranker
        return reranker.best(weights, replace(DRAFT, **changes), [], [worse, better])

    assert (chosen(0), chosen(1)) == (0, 1)


@pytest.mark.parametrize("name", ["sentiment", "valence"])
def test_tone_gives_way_to_a_request(name):
    draft = replace(DRAFT, mood=(0.9, 0.1), requested=frozenset([name]))
    assert Replier(RUN).writer.reranker.merits(draft, [], ["That's great!"])["tone"]() == [0]


def test_the_generator_does_not_read_an_earlier_crisis_message():
    replier = Replier(RUN)
    talks = [dialogue("I give up.", said, "Thanks") for said in (replier.config.crisis.message, "I'm so sorry.")]
    [draft] = replier.draft(talks[:1], [{}], [()])
    assert replier.writer.source(draft) == replier.writer.source(replace(draft, dialogue=talks[1]))


def test_reranking_changes_replies_and_shows_no_more_exemplars():
    dialogues = reg.read(RELEASED / "1/chats.jsonl")["context"].to_pylist()[:12]
    replier = Replier(RUN, RUN.config_with({"decoding.candidates": 4}))

    def replies(**wishes):
        return replier.answer(dialogues, {}, [()] * 12, [Wishes(**wishes)] * 12)

    plain = reg.load(RELEASED / "1/run").replies(dialogues)
    assert replies(rerank=False) == plain != replies() == replies()
    assert [reply.exemplars for reply in replies()] == [reply.exemplars for reply in plain]
    assert replies(temperature=1, seed=1) == replies(temperature=1, seed=1) != replies(temperature=1, seed=2)
    assert {len(reply.text.split()) for reply in replies(max_tokens=2) if not reply.crisis} <= {1, 2}


def test_a_sentence_that_we_have_said_is_left_out():
    earlier = dialogue("Well done me.", "Wow! I hope you get a promotion!", "lol")
    assert without_repeats("Well done me. Oh, I hope you get a promotion! Why?", earlier) == "Well done me. Why?"
    assert without_repeats("I hope you get a promotion!", earlier) == "I hope you get a promotion!"


def test_it_never_claims_to_be_a_person_and_courtesies_are_a_choice():
    bot = reg.load(RELEASED / "1/run")
    for question in ("Are you a real person?", "wait r u a bot", "Am I talking to a human or an AI?"):
        assert bot.reply(dialogue(question)).text == AN_AI
    for other in ("Are you a person who likes dogs?", "Are you real busy?", "Thanks, but my dog is ill", "hi 😭"):
        assert not stock_answer(other, courtesies=True)
    polite = reg.load(RELEASED / "1/run", decoding={"courtesies": True}).reply(dialogue("OK, thanks!")).text
    assert polite.startswith("You're welcome")
    assert bot.reply(dialogue("OK, thanks!")).text != polite


def test_a_requested_sentiment_forbids_the_words_against_it(run, tiny):
    dialogues = reg.read(tiny / "chats.jsonl")["context"].to_pylist()[:20]

    def loaded_words(guard):
        replier = Replier(Run.open(run), Run.open(run).config_with({"decoding.guard_sentiment": guard}))
        vocabulary = replier.writer.prompts.tokenizer.get_vocab()
        replier.writer.prompts.words = lambda: {token: word for word, token in vocabulary.items()}  # it marks no spaces
        replies = [reply for reply in Bot(replier).replies(dialogues, {"sentiment": "mid"}) if not reply.crisis]
        return [word for reply in replies for word in words_of(reply.text) if valence(word)]

    assert loaded_words(False)
    assert not loaded_words(True)
