"""Emotions: asking for one, scoring one, and each part of the method. tests/test_tuning.py trains them together."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from support import RELEASED, dialogue, saved

import reg
from reg.attributes.affect import bundled_network
from reg.attributes.emotions import parse_emotion, parse_typed_emotion
from reg.cli.main import main
from reg.config.emotions import DIMENSIONS, NAMED
from reg.config.replying import Rerank
from reg.config.training import Prompt, Retriever
from reg.generation import affect
from reg.generation.generator import IGNORED, Generator
from reg.generation.prompt import TokenPrompts, emotion_token
from reg.generation.vocabulary import add_emotion_tokens
from reg.reply.choosing import Chooser
from reg.reply.pipeline import ReplyPipeline
from reg.reply.turn import ReplyRequest
from reg.retrieval import scoring
from reg.retrieval.encoder import Encoder
from reg.retrieval.planner import Plan
from reg.run.run import Run
from reg.runtime.storage import Location
from reg.training.objectives.affect import neutrality
from reg.training.tuning.ratings import refitted

NAN = math.nan


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [
        (" Joy ", dict(zip(DIMENSIONS, NAMED["joy"], strict=True))),
        ("Valence=0.8, arousal = .2", {"valence": 0.8, "arousal": 0.2}),
        ('{"dominance": 1}', {"dominance": 1}),
        (None, {}),
    ],
)
def test_an_emotion_as_it_is_typed(typed, wanted):
    assert parse_typed_emotion(typed) == wanted == parse_emotion({"valence": None} | wanted)


@pytest.mark.parametrize(
    ("emotion", "named"),
    [
        ("glee", "joy, sadness, anger, fear, surprise, calm, neutral"),
        *(({"valence": value}, "from 0 to 1") for value in (1.01, -0.1, NAN, True, "0.5", 10**400)),
        ({"valance": 0.5}, "did you mean valence"),
        ([0.5], "must be a name"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_emotion_is_refused(emotion, named):
    with pytest.raises(reg.InputError, match=named):
        parse_emotion(emotion)


def test_a_run_without_affect_says_how_to_add_it(tmp_path, capsys):
    run, out = RELEASED / "2/run", tmp_path / "out.jsonl"
    with pytest.raises(reg.InputError, match="reg tune RUN affect --out NEW_RUN"):
        reg.load(run).reply(dialogue("Hi there"), emotion="joy")
    assert main(["generate", str(run), str(RELEASED / "1/chats.jsonl"), "--out", str(out), "--emotion", "calm"]) == 2
    assert "reg tune RUN affect" in capsys.readouterr().err
    assert not out.exists()


def test_the_scorer_orders_plain_cases():
    replies = ["That is wonderful, I love it!", "The form is on the desk.", "That is horrible, I hate it!", ""]
    glad, plain, angry, _ = rows = reg.Tagger("ngrams", affect=True).tag(["Hi"] * 4, replies)
    assert glad["valence"] > 0.75 > plain["valence"] > 0.25 > angry["valence"]
    assert min(glad["arousal"], angry["arousal"]) > plain["arousal"] + 0.2
    assert all(0 <= row[name] <= 1 for row in rows for name in DIMENSIONS)
    assert "valence" not in reg.Tagger("ngrams").tag(["Hi"], ["Hello"])[0]


def test_tagging_never_replaces_a_users_column(tmp_path, capsys):
    table = saved(tmp_path, "context,reply,Valence\nHi,Hello,7\n", "in.csv")
    assert main(["tag", str(table), "--out", str(tmp_path / "out.csv"), "--affect"]) == 2
    assert "column Valence already" in capsys.readouterr().err


def test_retrieval_loses_the_squared_distance_in_the_requested_dimensions(tiny):
    levels, nothing = np.zeros((1, 4), int), np.zeros((1, 0))
    plan = Plan(
        levels, levels > 0, nothing, nothing, nothing, np.array([[0.9, 0.5, 0.1]]), np.array([[True, False, True]])
    )
    rated = pa.table({"valence": [0.4], "arousal": [1.0], "dominance": [0.3]})
    [key] = scoring.with_emotions(scoring.keys(vectors := np.zeros((1, 32), np.float32), levels, nothing), rated)
    encoder = Encoder.pretrained(str(tiny / "encoder"), 32)
    [query] = scoring.queries(encoder, vectors, plan, Retriever(emotion_weight=2), strict=True)
    assert query @ key == pytest.approx(-2 * (0.5**2 + 0.2**2), abs=1e-6)


def test_emotion_tokens_lie_on_a_line_and_leave_the_model_as_it_was(tiny):
    generator = Generator.pretrained("g1.model", str(tiny / "t5"), 0)
    before = generator.logits([[5, 6]], [[7, 1]])[0]
    add_emotion_tokens(generator.model, generator.tokenizer)
    after = generator.logits([[5, 6]], [[7, 1]])[0]
    torch.testing.assert_close(after[..., : before.shape[2]], before)
    torch.testing.assert_close(after[..., -1], after[..., generator.tokenizer.pad_token_id])
    tokens = [generator.tokenizer.convert_tokens_to_ids(emotion_token("valence", v, True)) for v in (0, 0.5, 1)]
    low, middle, high = generator.model.get_input_embeddings().weight[tokens]
    torch.testing.assert_close((low + high) / 2, middle)
    assert (high - low).norm() > middle.norm()
    typed = TokenPrompts(generator.tokenizer, Prompt()).source(dialogue("<valence=1.00>"), [0] * 4, [0] * 4)
    assert tokens[2] not in typed


def test_the_regulariser_by_hand():
    offsets = torch.tensor([[0, 0, 0], [0.25, 0, 0], [-0.5, 0, 0]])
    relevant = affect.relevance(offsets, torch.tensor([[0.8, NAN, NAN], [NAN] * 3]))
    torch.testing.assert_close(relevant, torch.tensor([[0, 0.5, -1], [0, 0, 0]]))
    logits = torch.tensor([[[0.5, 0.4, 0.1], [0.1, 0.1, 0.8]]] * 2).log().requires_grad_()
    penalty = neutrality(logits, torch.tensor([[1, IGNORED]] * 2), relevant)
    assert penalty.tolist() == pytest.approx([0.5 * 1 + 0.4 * 0.5 + 0.1 * 2, 1])
    penalty.sum().backward()
    assert logits.grad[0, 0].tolist() == pytest.approx([0.5 * (1 - 0.9), 0.4 * (0.5 - 0.9), 0.1 * (2 - 0.9)], abs=1e-6)
    assert not logits.grad[1].any()


def test_affect_sampling_favours_a_likely_word_once():
    logits, bonus = -torch.arange(30.0)[None].repeat(2, 1), torch.zeros(1, 30)
    bonus[0, [2, 25]] = torch.tensor([3.0, 99])
    assert affect.favour(bonus, [0, 0], torch.tensor([[9], [2]]), logits).argmax(dim=1).tolist() == [2, 0]


def test_a_lexicon_rates_the_words_that_it_has(tmp_path):
    class Prompts:
        def words(self):
            return {0: "Happy", 1: "desk", 2: "the", 3: "and", 4: "it", 5: "is", 6: "on", 7: "at"}

    file = saved(tmp_path, "My lexicon\n\nWord\tValence\tArousal\tDominance\nHAPPY\t1\t0.75\t0.5\n", "words.tsv")
    offsets = affect.word_offsets(Prompts(), 9, affect.read_lexicon(str(file)))
    assert (offsets[0].tolist(), bool(offsets[1:].any())) == ([0.5, 0.25, 0], False)
    with pytest.raises(reg.InputError, match=r"line 2.*valence"):
        affect.read_lexicon(str(saved(tmp_path, "word,valence,arousal,dominance\nsad,2.1,3,3\n", "nine.csv")))


def test_reranking_by_emotion_likelihood_and_reverse(tmp_path):
    run = shutil.copytree(RELEASED / "2/run", tmp_path / "run")
    bundled_network().save(Location.of(run / "affect"))
    pipeline, texts = ReplyPipeline(Run.open(run)), ["that is so sad and awful", "that is so great"]
    [draft] = pipeline.drafter([ReplyRequest(dialogue("my dog died"))])
    writer, nothing = pipeline.writer, dict.fromkeys(Rerank.model_fields, 0)
    for valence, best in ((0, 0), (1, 1)):
        asking = replace(draft, emotion={"valence": valence, "arousal": 0}, requested={"valence"})
        assert (
            Chooser(pipeline.run, Rerank(**nothing | {"emotion": 1}), pipeline.drafter.encoder, None, None).best(
                asking, texts
            )
            == best
        )

    merits, prompts = pipeline.chooser.features(draft, texts), writer.prompts
    exact = Generator.load(Location.of(run / "generator"))
    cases = {
        "likelihood": (writer.source(draft), texts[1]),
        "reverse": (prompts.for_reverse_model(texts[1]), "my dog died"),
    }
    for name, (source, said) in cases.items():
        expected = -exact([source], [prompts.target(said)]).item() / len(prompts.target(said))
        assert merits[name]()[1] == pytest.approx(expected, rel=0.03)


def test_fitting_recovers_planted_preferences():
    random, names = np.random.default_rng(0), ["likelihood", "reverse", "length", "emotion", "levels"]
    planted = np.array([1, 0.5, -4, 8, 0])
    differences = random.normal(size=(3000, 5)) * [1, 1, 0.2, 0.2, 0]
    first_won = differences @ planted + random.logistic(size=3000) > 0
    weights = refitted(Rerank(levels=7), names, differences, first_won)
    found = np.array([getattr(weights, name) for name in names[:4]])
    assert found / found[0] == pytest.approx(planted[:4], rel=0.2)
    assert (weights.levels, weights.order) == (7, 0)
