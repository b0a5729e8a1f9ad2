import math

import numpy as np
import pytest
import torch
from support import dialogue

from reg.attributes.levels import one_hot
from reg.config.training import Joint as JointStage
from reg.generation.generator import IGNORED, Generator, sequence_loss
from reg.retrieval.encoder import Encoder
from reg.runtime.storage import Location
from reg.training.data.batches import batch_by_length
from reg.training.data.examples import likest
from reg.training.data.teacher import standardise, token_match
from reg.training.loop import Loop, Schedule
from reg.training.objectives.joint import Joint, distillation_loss
from reg.training.objectives.levels import level_loss


def test_cross_entropy_by_hand():
    logits = torch.tensor([[[0.25, 0.75], [0.5, 0.5]], [[0.9, 0.1], [0.3, 0.7]]]).log()
    losses = sequence_loss(logits, torch.tensor([[1, 0], [1, IGNORED]]))
    assert losses.tolist() == pytest.approx([-math.log(0.75 * 0.5), -math.log(0.1)])


def test_distillation_by_hand():
    # The temperatures make the teacher (3/4, 1/4) and the retriever (1/5, 4/5).
    teacher, scores = torch.tensor([[0.85 * math.log(3), 0]]), torch.tensor([[0, 0.8 * math.log(4)]])
    expected = 0.75 * math.log(0.75 / 0.2) + 0.25 * math.log(0.25 / 0.8)
    assert distillation_loss(teacher, scores, 0.85, 0.8).item() == pytest.approx(expected)


def test_token_match_by_hand():
    # All of the reply's n-grams match, so BLEU is its brevity penalty; F1 and ROUGE-L are both 2·4 / (4 + 5).
    assert token_match("so sorry to hear", "So sorry to hear that") == pytest.approx(math.exp(1 - 5 / 4) + 16 / 9)
    assert token_match("", "So sorry") == 0
    assert standardise(np.array([[1.0, 3.0], [2.0, 2.0]])).ravel() == pytest.approx([-1, 1, 0, 0], abs=0.01)


def test_the_rate_rises_then_falls():
    schedule = Schedule(total_steps=100, stop_step=50, checkpoint_steps=10)
    assert [schedule.rate(step) for step in (0, 1, 50, 99)] == pytest.approx([0.25, 0.5, 0.5, 0.01])


@pytest.fixture
def start(tiny, tmp_path):
    Generator.pretrained("g1.model", str(tiny / "t5"), 0).save(tmp_path / "generator")
    Encoder.pretrained(str(tiny / "encoder"), 32).save(tmp_path / "retriever")
    return Location.of(tmp_path)


@pytest.mark.parametrize("planted", [1, 2])
def test_the_kl_loss_moves_the_retriever_to_a_planted_exemplar(start, planted):
    """All candidates have the same levels, so only the encoder itself can come to prefer one."""
    joint = Joint(start, JointStage(retriever_learning_rate=0.01, topic_weight=0))
    context = dialogue("i lost my job")
    vectors = joint.encoder.embed([context, dialogue("that is so good"), dialogue("what a day !")])
    keys = np.hstack([vectors, one_hot(np.zeros((3, 4), dtype=int))])
    example = {
        "source": [5, 1],
        "target": [6, 1],
        "query": joint.encoder.tokenize([context])[0],
        "topic": vectors[0].tolist(),
        "keys": keys.tolist(),
        "teacher": np.eye(3)[planted].tolist(),
        "best": "",
    }
    assert (vectors @ joint.encoder.embed([context])[0]).argmax() == 0
    loop = Loop(joint, torch.device("cpu"), "fp32")
    loop.run(Schedule(40, 40, 40), lambda step: [example], [], lambda *_: None)
    assert (vectors @ joint.encoder.embed([context])[0]).argmax() == planted
    assert loop.history[-1]["train"]["kl"] < loop.history[0]["train"]["kl"]


def test_batches_keep_every_example_and_save_padding():
    examples = [{"source": [0] * (n * 37 % 64), "target": [0] * (n % 5), "n": n} for n in range(64)]
    batches = batch_by_length(examples, 4, np.random.default_rng(0))
    assert sorted(example["n"] for batch in batches for example in batch) == list(range(64))
    assert all(np.ptp([len(example["source"]) for example in batch]) < 16 for batch in batches)


def test_level_loss_by_hand():
    """The early exit aims at 0.6 of the label and 0.4 of the last exit: (0.8, 0.1, 0.1). No label, no loss."""
    early, last = torch.tensor([[0.25, 0.25, 0.5]] * 2), torch.tensor([[0.5, 0.25, 0.25]] * 2)
    loss = level_loss(torch.stack([early, last]).log()[:, None], torch.tensor([[0, -1]]), distilled_share=0.4)
    assert loss.item() == pytest.approx(0.9 * math.log(4) + 0.1 * math.log(2) + math.log(2))


def test_hindsight_follows_a_shared_fact_and_not_shared_courtesy():
    replies = ["I am so sorry. Use the Larder form.", "I am so sorry. It takes 19 days."]
    candidates = [["I am so sorry.", "Try the Larder form"], ["It takes 19 days", "I am so sorry."]]
    courtesy = "I am so sorry."
    assert likest(replies + [courtesy] * 30, candidates + [[courtesy] * 2] * 30)[:2] == [1, 0]
