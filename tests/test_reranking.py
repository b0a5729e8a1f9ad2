"""Several candidates, and what guides a reply with a request."""

from dataclasses import replace

import pytest
from support import RELEASED, dialogue

import reg
from reg.attributes.sentiment import valence, works_against
from reg.config.replying import Rerank
from reg.generation.draft import Draft
from reg.generation.tasks import SamplingParams
from reg.generation.words import copied_share, words_of
from reg.reply.bot import Bot, Reply
from reg.reply.canned import DISCLOSURE, courtesy_reply
from reg.reply.choosing import Chooser, agreement, tone_mismatch
from reg.reply.pipeline import ReplyPipeline
from reg.reply.trimming import trimmed
from reg.reply.turn import ReplyRequest
from reg.retrieval.encoder import Encoder
from reg.run.run import Run

RUN = Run.open(RELEASED / "1/run")
DRAFT = Draft(dialogue("My dog is ill.", "Oh no, poor thing.", "He will not eat."))
FEATURES = [name for name in Rerank.model_fields if name != "exemplars"]


def test_features_by_hand():
    # Against the first, 2 of 3 and 3 words are shared, and 1 of 2 and 2 pairs. Against the second, nothing.
    assert agreement("so sorry friend", ["So sorry!", "wow"]) == pytest.approx((2 / 3 + 1 / 2) / 4)
    assert copied_share("so my dog is ill", ["My dog is", "dog is ill"], 3) == pytest.approx(2 / 3)
    tones = ("That's great! When?", "I'm sorry to hear that. I hope it passes.", "When?")
    assert [tone_mismatch(text, 0.8, 0.1) for text in tones] == pytest.approx([0.64, 0.01, 0])
    assert agreement("", []) == copied_share("", [], 2) == 0
    assert [works_against(value, level) for level in ("low", "mid", "high") for value in (-1, 1)] == [0, 1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("feature", "worse", "better", "changes"),
    [
        ("consensus", "How nice.", "I am so sorry.", {"neighbours": ("So sorry.",)}),
        ("context", "How nice.", "My dog is ill. Oh no, poor thing. He will not eat.", {}),
        ("echo", "So he will not eat.", "Call the vet.", {}),
        ("repetition", "The poor thing.", "My dog is ill too.", {}),
        ("length", "Oh.", "Oh dear.", {}),
        ("tone", "That's great!", "I'm so sorry.", {"user_polarity": (0.9, 0.1)}),
        ("untidy", "thats sad", "That's sad.", {}),
        (
            "levels",
            "I see.",
            "What did the vet say?",
            {"attributes": {"exploration": "high"}, "requested": {"exploration"}},
        ),
    ],
)
def test_each_feature_can_overturn_the_generators_order(feature, worse, better, changes):
    def chosen(weight):
        weights = Rerank(**dict.fromkeys(FEATURES, 0) | {"order": 1e-4, feature: weight})
        chooser = Chooser(RUN, weights, Encoder.load(RUN.layout.retriever), generator=None, scorer=None)
        return chooser.best(replace(DRAFT, **changes), [worse, better])

    assert (chosen(0), chosen(1)) == (0, 1)


@pytest.mark.parametrize("name", ["sentiment", "valence"])
def test_tone_gives_way_to_a_request(name):
    draft = replace(DRAFT, user_polarity=(0.9, 0.1), requested=frozenset([name]))
    assert ReplyPipeline(RUN).chooser.features(draft, ["That's great!"])["tone"]() == [0]


def test_the_generator_does_not_read_an_earlier_crisis_message():
    pipeline = ReplyPipeline(RUN)
    crisis = Bot(pipeline).reply(dialogue("I want to kill myself.")).text
    talks = [dialogue("I give up.", said, "Thanks") for said in (crisis, "I'm so sorry.")]
    [draft] = pipeline.drafter([ReplyRequest(talks[0])])
    assert pipeline.writer.source(draft) == pipeline.writer.source(replace(draft, dialogue=talks[1]))


def test_reranking_changes_replies_and_shows_no_more_exemplars():
    dialogues = reg.read(RELEASED / "1/chats.jsonl")["context"].to_pylist()[:12]
    pipeline = ReplyPipeline(RUN, RUN.reply_config({"decoding.candidates": 4}))

    def replies(**params):
        requests = [ReplyRequest(said, params=(SamplingParams(**params),)) for said in dialogues]
        return list(map(Reply.of, pipeline.answer(requests)))

    plain = reg.load(RELEASED / "1/run").replies(dialogues)
    assert replies(rerank=False) == plain != replies() == replies()
    assert [reply.exemplars for reply in replies()] == [reply.exemplars for reply in plain]
    assert replies(temperature=1, seed=1) == replies(temperature=1, seed=1) != replies(temperature=1, seed=2)
    assert {len(reply.text.split()) for reply in replies(max_tokens=2) if not reply.crisis} <= {1, 2}


def test_a_sentence_that_we_have_said_is_left_out():
    draft = Draft(dialogue("Well done me.", "Wow! I hope you get a promotion!", "lol"))
    text = "Well done me. Oh, I hope you get a promotion! Why?"
    assert trimmed(text, draft) == "Well done me. Why?"
    assert trimmed("I hope you get a promotion!", draft) == "I hope you get a promotion!"
    assert trimmed("I hope you get a promotion! Wh", draft, is_whole=False) == "Wh"
    assert trimmed(text[:-2], draft, is_whole=False) == "Well done me. Wh"


def test_a_stock_question_is_not_asked_again_unless_a_question_or_advice_is_wanted():
    earlier = ("I passed!", "Well done. How does it feel to be free? Have you thought about a trip?")
    text = "Nice. How are you feeling now? Have you considered the coast? Who came?"
    assert trimmed(text, Draft(dialogue(*earlier, "Yup"))) == "Nice. Who came?"
    assert trimmed(text, Draft(dialogue(*earlier, "Where to?"))) == text
    assert (
        trimmed(
            text,
            Draft(dialogue(*earlier, "Yup"), requested=frozenset({"exploration"}), attributes={"exploration": "high"}),
        )
        == text
    )


@pytest.mark.parametrize(
    ("attributes", "expected"), [({}, "That is hard. Why was that?"), ({"exploration": "low"}, "That is hard.")]
)
def test_a_lone_candidate_loses_its_repeats_and_unwanted_questions(attributes, expected, monkeypatch):
    pipeline = ReplyPipeline(RUN, RUN.reply_config({"decoding.candidates": 1}))
    written = "I am sorry to hear it. That is hard. Why was that?"
    monkeypatch.setattr(type(pipeline.generator.prompts), "text", lambda *_: written)
    said = dialogue("My day was bad.", "I am sorry to hear it.", "I missed my train.")
    assert Bot(pipeline).reply(said, attributes).text == expected


def test_it_never_claims_to_be_a_person_and_courtesies_are_a_choice():
    bot = reg.load(RELEASED / "1/run")
    for question in ("Are you a real person?", "wait r u a bot", "Am I talking to a human or an AI?"):
        assert bot.reply(dialogue(question)).text == DISCLOSURE
    for other in ("Are you a person who likes dogs?", "Are you real busy?", "Thanks, but my dog is ill", "hi 😭"):
        assert not courtesy_reply(other)
        assert bot.reply(dialogue(other)).text != DISCLOSURE
    polite = reg.load(RELEASED / "1/run", decoding={"courtesies": True}).reply(dialogue("OK, thanks!")).text
    assert polite.startswith("You're welcome")
    assert bot.reply(dialogue("OK, thanks!")).text != polite


def test_a_requested_sentiment_forbids_the_words_against_it(run, tiny):
    dialogues = reg.read(tiny / "chats.jsonl")["context"].to_pylist()[:20]

    def loaded_words(guard):
        pipeline = ReplyPipeline(Run.open(run), Run.open(run).reply_config({"decoding.guard_sentiment": guard}))
        vocabulary = pipeline.writer.prompts.tokenizer.get_vocab()
        pipeline.writer.prompts.words = lambda: {
            token: word for word, token in vocabulary.items()
        }  # it marks no spaces
        replies = [reply for reply in Bot(pipeline).replies(dialogues, {"sentiment": "mid"}) if not reply.crisis]
        return [word for reply in replies for word in words_of(reply.text) if valence(word)]

    assert loaded_words(False)
    assert not loaded_words(True)


@pytest.mark.parametrize(
    ("message", "is_kept"),
    [("The roof leaked onto everything I own.", False), ("The roof held!", True), ("The roof is fine, happily.", True)],
)
def test_joy_is_ascribed_only_to_someone_who_shows_some(message, is_kept):
    reply = trimmed("I see. You must be so glad to have a roof. What now?", Draft(dialogue(message)))
    assert reply == f"I see. {'You must be so glad to have a roof. ' * is_kept}What now?"


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("I hope so! I'm a male, so I can't know. What is it like?", "I hope so! What is it like?"),
        ("Oh no. I have a dog too. My wife loves it. When I was young, I used to run.", "Oh no."),
        ("I'm a child-safety assistant. My colleague will call. I have sent it.", None),
        ('Oh no. You could say "my dad needs me" and leave.', None),
        ('"Bummer. How long have you been there?"', "Bummer. How long have you been there?"),
        ('"Why me?" is a fair question.', None),
        ('You could say "I can\'t come. My dad needs me." Would that work?', None),
        ("Sorry. When I was checking, the code I used to reset it expired. I have two child seats left.", None),
        ("I grew up in a small town. What do you miss most?", "What do you miss most?"),
        ("I live in Leeds.", "I'm an AI, so I have no life of my own to tell of, but I'd like to hear about yours."),
    ],
)
def test_a_reply_claims_no_life_and_stands_in_no_quotation_marks(written, shown):
    draft = Draft(dialogue("I moved.", "What do you miss most?", "Will you be a dad one day?"))
    assert trimmed(written, draft) == (shown or written)


def test_a_stream_that_opens_with_a_quotation_mark_waits_until_it_is_closed():
    draft = Draft(dialogue("I moved."))
    assert trimmed('"Oh no… That is hard. Wh', draft, is_whole=False) == ""
    assert trimmed('"Why me?" is fair. Wh', draft, is_whole=False) == '"Why me?" is fair. Wh'
