"""Tuning by reward, on the loop itself. tests/test_tuning.py has it on Ray."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import DEVICES, dialogue, saved

from reg.config.replying import Decoding
from reg.config.schema import Config
from reg.config.training import Memory, Prompt, Tune
from reg.config.tuning import Guards, Reward
from reg.errors import InputError, JobError
from reg.generation.generator import IGNORED, Generator, load_prompts
from reg.retrieval.encoder import Encoder
from reg.runtime.storage import Location
from reg.training.checkpoints import Checkpoints
from reg.training.loop import Loop, Schedule, best_record
from reg.training.objectives import guards
from reg.training.objectives.kl_regularised import KLRegularised, kl_divergence
from reg.training.objectives.reward import (
    Critic,
    PolicyGradient,
    advantages,
    length_error,
    policy_loss,
    reference_similarity,
)
from reg.training.objectives.sampling import sample_replies
from reg.training.tuning.discriminator import Discrimination, Discriminator, discrimination_loss
from reg.training.tuning.intention import InterlocutorCritic, reward_function
from reg.training.tuning.rewarding import outcome
from reg.training.tuning.score import ScorerCritic

LOOSE = Guards(commonest=999, diversity=0, fit=0, echo=999, length=999)


@pytest.fixture(params=["t5", "llama"])
def start(request, tiny, tmp_path):
    Generator.pretrained("g1.model", str(tiny / request.param), 0).save(tmp_path / "start/generator")
    Encoder.pretrained(str(tiny / "encoder"), 32).save(tmp_path / "start/encoder")
    return Location.of(tmp_path / "start")


@pytest.fixture
def encoder(tiny, tmp_path):
    Encoder.pretrained(str(tiny / "encoder"), 32).save(tmp_path / "encoder")
    return Location.of(tmp_path / "encoder")


class Planted(Critic):
    """Rewards words with an o."""

    def forward(self, rows, replies):
        shares = [sum("o" in word for word in reply.split()) / max(len(reply.split()), 1) for reply in replies]
        return torch.tensor(shares).view(len(rows), -1), {}


def batch_at(step):
    texts = {"dialogue": dialogue("my dog died"), "reply": "i am so sorry", "candidates": ["oh no", "that is sad"]}
    texts["misplaced"] = "what a good day"
    return [{"source": [5 + n, 9, 1], "target": [20, 21, 1], "seed": 8 * step + n} | texts for n in range(4)]


def rewarded(start, critic=Planted, limits=LOOSE, device="cpu", **reward):
    whole = Config(
        tune=Tune(learning_rate=0.01),
        reward=Reward(**{"max_tokens": 4, "kl_weight": 0.01} | reward),
        decoding=Decoding(min_tokens=2, max_tokens=4),
        guards=limits,
    )
    return Loop(PolicyGradient(start, whole, critic, start / "encoder"), torch.device(device), "fp32")


def run(loop, steps, checkpoints=None, total=30):
    if checkpoints:
        checkpoints.restore(loop)
    schedule = Schedule(total, steps, 5)
    loop.run(schedule, batch_at, [batch_at(99)], lambda _, due: due and checkpoints and checkpoints.save(loop))
    return loop.history


def test_the_policy_gradient_by_hand():
    """Rewards 1 and 3 give advantages −1 and 1. The gradient is the advantage times (chance − chosen)."""
    logits = torch.tensor([[[0.5, 0.25, 0.25], [0.2, 0.2, 0.6]]] * 2).log().requires_grad_()
    loss = policy_loss(logits, torch.tensor([[0, IGNORED], [1, 2]]), advantages(torch.tensor([[1.0, 3.0]])))
    assert loss.tolist() == pytest.approx([math.log(0.5), -math.log(0.25 * 0.6)], rel=1e-3)
    loss.sum().backward()
    expected = torch.tensor([[[0.5, -0.25, -0.25], [0, 0, 0]], [[0.5, -0.75, 0.25], [0.2, 0.2, -0.4]]])
    torch.testing.assert_close(logits.grad, expected, atol=1e-3, rtol=0)
    assert not advantages(torch.tensor([[5.0, 5.0]])).any()


def test_the_other_losses_by_hand():
    ours, theirs = (torch.tensor([[probabilities, [0.9, 0.1]]]).log() for probabilities in ([0.5, 0.5], [0.25, 0.75]))
    kl = kl_divergence(ours, theirs, torch.tensor([[0, IGNORED]]))
    assert kl.item() == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3))
    loss = discrimination_loss(torch.tensor([math.log(3)]), torch.tensor([[0, math.log(3)]]))
    assert loss.item() == pytest.approx((math.log(4 / 3) + (math.log(2) + math.log(4)) / 2) / 2)


def test_samples_follow_the_model_and_their_seed_alone(start):
    generator, prompts = Generator.load(start / "generator"), load_prompts(start / "generator", Prompt())
    rows, settings = batch_at(0), Reward(max_tokens=3)
    together = sample_replies(generator, prompts, rows, 4, settings)
    assert together[8:12] == sample_replies(generator, prompts, rows[2:3], 4, settings)
    assert len({tuple(reply) for reply in together[:4]}) > 1
    assert len({tuple(one) for one in sample_replies(generator, prompts, rows[:1], 4, Reward(temperature=1e-6))}) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_planted_reward_is_learnt_and_the_reference_stays(start, device):
    loop = rewarded(start, device=device, likelihood_weight=0.001)
    before = {name: weight.clone() for name, weight in loop.objective.reference.state_dict().items()}
    rewards = [record["train"]["reward"] for record in run(loop, 30)]
    assert sum(rewards[-5:]) / 5 > sum(rewards[:3]) / 3 + 0.25
    assert (loop.history[0]["train"]["kl"], loop.history[-1]["train"]["kl"] > 0.1) == (pytest.approx(0, abs=1e-5), True)
    torch.testing.assert_close(loop.objective.reference.state_dict(), before, atol=0, rtol=0)


def test_the_hold_keeps_the_generator_nearer(start):
    free, held = (run(rewarded(start, kl_weight=weight), 15, total=15)[-1]["train"]["kl"] for weight in (0, 5))
    assert held < free / 2


def test_a_platitude_has_no_fit_although_it_is_nearer_to_the_true_reply():
    true, platitude, pointed = np.array([[0.8, 0.6, 0], [0.8, -0.6, 0]]), [1, 0, 0], [0, 1, 0]
    samples = np.array([platitude, pointed] * 2)
    assert true[0] @ platitude > true[0] @ pointed
    np.testing.assert_allclose(reference_similarity(samples, true, slice(None)), [[0, 0.6], [0, -0.6]])
    np.testing.assert_allclose(reference_similarity(samples[2:], true, slice(1, None, 2)), [[0, -0.6]])


@pytest.mark.parametrize("weight", [0, 1])
def test_where_the_reward_prefers_nothing_fit_draws_replies_to_their_true_ones(start, weight):
    class Indifferent(Critic):
        def forward(self, rows, replies):
            reached.append(float(reference_similarity(embed(replies), true, slice(None)).mean()))
            return torch.zeros(len(rows), len(replies) // len(rows)), {}

    def unlike(step):
        return [row | {"source": [5 + n % 2] * 3, "reply": said[n]} for n, row in enumerate(batch_at(step))]

    reached, embed, said = [], Encoder.load(start / "encoder").embed_texts, ["sorry sorry", "great great"] * 2
    best = float(reference_similarity(true := embed(said), true, slice(None)).mean())
    rewarded(start, Indifferent, fit_weight=weight, kl_weight=0).run(Schedule(30, 30, 30), unlike, [], lambda *_: None)
    assert (np.mean(reached[-10:]) > 0.2 * best) == bool(weight)


def test_pieces_and_a_restart_change_nothing(start, tmp_path):
    whole, checkpoints = run(rewarded(start), 8), Checkpoints(Location.of(tmp_path / "checkpoints"))
    run(rewarded(start), 5, checkpoints)
    pieces = Loop(rewarded(start).objective, torch.device("cpu"), "fp32", Memory(gradient_accumulation=2))
    for name in ("reward", "kl"):
        expected = [record["train"][name] for record in whole]
        assert [record["train"][name] for record in run(pieces, 8, checkpoints)] == pytest.approx(expected, abs=2e-3)


def test_a_guard_stops_the_loop_and_the_best_checkpoint_is_the_result(start, tmp_path, monkeypatch):
    class Peaking(Planted):
        merits = iter([0, 9, 0, 1, 0, 2, 0, 3])

        def forward(self, rows, replies):
            is_review = len(rows) == len(replies)
            return (
                (torch.full((len(rows), 1), float(next(self.merits))), {})
                if is_review
                else super().forward(rows, replies)
            )

    reasons = iter([None, None, None, "it cheats"])
    monkeypatch.setattr(guards, "stop_reason", lambda *_: next(reasons))
    loop, checkpoints = rewarded(start, Peaking), Checkpoints(Location.of(tmp_path / "checkpoints"))
    run(loop, 5, checkpoints)
    best = {name: weight.detach().clone() for name, weight in loop.objective.generator.named_parameters()}
    history = run(loop, 30, checkpoints)
    assert (len(history), history[-1]["stopped"], best_record(history)["step"]) == (20, "it cheats", 5)
    assert len(run(rewarded(start), 30, checkpoints)) == 20
    checkpoints.export(rewarded(start).objective, Location.of(tmp_path / "out"))
    torch.testing.assert_close(dict(Generator.load(Location.of(tmp_path / "out/generator")).named_parameters()), best)
    assert best_record([{"step": 1, "stopped": "at once"}]) is None


@pytest.mark.parametrize(
    ("reply", "named"),
    [
        ("sorry about number {n} , friend", None),
        ("sorry about that", "commonest"),
        ("my dog died {n} , friend", "echo"),
        ("sorry about number {n} , friend {n} a {n} b {n} c", "length"),
        ("Thank you, number {n} friend", "own_words"),
    ],
)
def test_each_way_to_cheat_trips_its_guard(reply, named):
    start, now = (
        guards.guarded_metrics([form.format(n=n) for n in range(50)], [dialogue("my dog died")] * 50, ["thank you"])
        | {"fit": 20}
        for form in ("sorry about number {n} , friend", reply)
    )
    reason = guards.stop_reason(now, start, 50, Guards())
    assert f"guards.{named}" in reason if named else reason is None
    assert "diversity" in guards.stop_reason(start | {"dist_2": start["dist_2"] / 2}, start, 50, Guards())
    assert "guards.fit" in guards.stop_reason(start | {"fit": 12}, start, 50, Guards())


def test_the_discriminator_learns_a_verdict_that_only_its_candidates_can_give(encoder):
    """Each reply is as often true as written. The true one is the one that was retrieved."""
    discriminator = Discriminator(encoder, Reward())
    texts, optimizer = ["i am so sorry", "what a great day"], torch.optim.Adam(discriminator.parameter_groups())
    rows = [{"dialogue": dialogue("my dog"), "reply": text, "candidates": [text, "oh"]} for text in texts]
    rows = [row | {"misplaced": other} for row, other in zip(rows, texts[::-1], strict=True)]
    for _ in range(150):
        optimizer.zero_grad()
        discriminator(rows, texts[::-1])[1]["loss"].backward()
        optimizer.step()
    assert (discriminator.verdicts(rows, texts * 2) > 0).tolist() == [[True, False], [False, True]]
    assert discriminator([row | {"candidates": []} for row in rows], texts[::-1])[1]["accuracy"] / 2 == 0.5


def test_careless_typing_earns_nothing_from_the_discriminator(encoder):
    rows = [{"dialogue": dialogue("my dog"), "candidates": ["oh"]}]
    replies = ["I'm so sorry. What a day!", "im so sorry what a day", "what a great day"]
    tidy, careless, other = Discriminator(encoder, Reward()).verdicts(rows, replies)[0].tolist()
    assert tidy == pytest.approx(careless, abs=1e-5)
    assert tidy != pytest.approx(other, abs=1e-5)


def test_pre_training_leaves_the_generator_and_the_game_trains_both(start, encoder):
    def changed(loop):
        before = {name: weight.detach().clone() for name, weight in loop.objective.named_parameters()}
        run(loop, 2)
        return {
            name.partition(".")[0] for name, one in loop.objective.named_parameters() if not one.equal(before[name])
        }

    whole = Config(reward=Reward(max_tokens=4))
    assert changed(Loop(Discrimination(start / "generator", encoder, whole), torch.device("cpu"), "fp32")) == {
        "discriminator"
    }
    assert changed(rewarded(start, lambda: Discriminator(encoder, whole.reward))) == {"generator", "critic"}


def test_a_chat_model_as_interlocutor_answers_and_stays_frozen(start, tiny, tmp_path):
    Generator.pretrained("reward.interlocutor", str(tiny / "llama"), 0).save(tmp_path / "speaker")
    heard = []

    def wanted(replies, answers):
        heard.append(dict(zip(replies, answers, strict=True)))
        return list(map(len, answers))

    critic = InterlocutorCritic([Location.of(tmp_path / "speaker")], lambda: wanted, Reward(max_tokens=4))
    run(loop := rewarded(start, lambda: critic), 3)
    critic(batch_at(0)[:1], list(heard[0]))
    assert heard[-1] == heard[0]
    assert len(set(heard[0].values())) > 1
    assert all(name.startswith("generator.") for name in loop.weights())


def test_several_interlocutors_give_their_mean_reward(tiny, tmp_path):
    for name in ("llama", "granite"):
        Generator.pretrained("reward.interlocutor", str(tiny / name), 0).save(tmp_path / name)

    def reward(*names):
        folders = [Location.of(tmp_path / name) for name in names]
        critic = InterlocutorCritic(folders, lambda: lambda _, answers: list(map(len, answers)), Reward(max_tokens=6))
        return critic(batch_at(0)[:1], ["oh no", "that is sad", "what"])[0]

    first, second = reward("llama"), reward("granite")
    assert not first.equal(second)
    torch.testing.assert_close(reward("llama", "granite"), (first + second) / 2)


@pytest.mark.parametrize(
    ("rewards", "reached", "said"),
    [([0, 0], 0, "nothing was learnt"), ([0, 1], 0, "did not rise"), ([0, 1], 1, "kept")],
)
def test_a_reward_that_did_not_rise_is_pointed_out(rewards, reached, said):
    history = [{"step": step, "train": {"reward": reward}} for step, reward in enumerate(rewards, 1)]
    history[-1] |= {"merit": 0, "valid": {"reward": reached, "start_reward": 0}}
    assert said in outcome(history)[-1]


def test_the_built_in_rewards():
    replies, answers = (
        ["Say thanks", "Oh?"],
        ["Thanks, it was a wonderful day!", "THANK you. It was awful, thanksgiving"],
    )
    assert reward_function("length", [], Path())(replies, answers) == [6, 6]
    assert reward_function("words", ["thanks", "thank you"], Path())(replies, answers) == [0, 1]
    joyful, sad = (reward_function(name, [], Path())(replies, answers) for name in ("Joy", "sadness"))
    assert (joyful[0] > joyful[1], sad[0] < sad[1]) == (True, True)
    with pytest.raises(InputError, match="length, words, an emotion"):
        reward_function("happyness", [], Path())


def test_a_users_reward_that_raises_or_is_no_number_stops_without_quoting(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    saved(tmp_path, "def number(answer):\n    return float(answer)\n", "my_rewards.py")
    reward = reward_function("my_rewards:number", [], tmp_path)
    assert reward(["a"], ["2"]) == [2]
    for answer, named in (("private", "failed with ValueError"), ("nan", "returned nan"), ("inf", "returned inf")):
        with pytest.raises(JobError, match=f"my_rewards:number {named}") as caught:
            reward(["a"], [answer])
        assert "private" not in str(caught.value)
    with pytest.raises(InputError, match="cannot import"):
        reward_function("my_rewards:absent", [], tmp_path)


def test_held_examples_keep_what_the_others_would_change(start):
    def drift(is_held):
        watched = {"source": [6, 9, 1], "target": [30, 31, 1], "held": True}
        batch = [{"source": [5, 9, 1], "target": [20, 21, 1], "held": False}, *[watched] * is_held]
        loop = Loop(KLRegularised(start, Tune(learning_rate=0.01)), torch.device("cpu"), "fp32")
        loop.run(Schedule(20, 20, 20), lambda step: batch, [[watched]], lambda *_: None)
        assert loop.history[-1]["train"]["cross_entropy"] < loop.history[0]["train"]["cross_entropy"]
        return loop.history[-1]["valid"]["kl"]

    assert drift(True) < drift(False) / 3


def test_length_error_by_hand():
    errors = length_error([[0] * n for n in (2, 8, 3, 1)], [[0] * 4, [0] * 3])
    torch.testing.assert_close(errors, torch.tensor([[2, 2], [1, 3]]).log())


def test_the_scorer_rewards_each_reply_against_its_own_dialogue():
    rows = [{"dialogue": dialogue(text)} for text in ("My dog died today.", "I got the job!")]
    rewards, _ = ScorerCritic()(
        rows, ["I'm so sorry. What was your dog like?", "Congratulations! When do you start?"] * 2
    )
    assert rewards.argmax(dim=1).tolist() == [0, 1]
