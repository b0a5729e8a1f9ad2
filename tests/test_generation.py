import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICES, dialogue
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from reg.attributes.levels import to_codes, to_names
from reg.config.replying import Decoding
from reg.config.training import Prompt
from reg.generation.chat_prompt import ChatPrompts
from reg.generation.engines.ctranslate2_engine import CTranslate2Engine, convert
from reg.generation.engines.devices import working_device
from reg.generation.engines.smoothing import smooth
from reg.generation.engines.torch_engine import TorchEngine
from reg.generation.generator import Generator, load_prompts
from reg.generation.orders import USE_SOURCES
from reg.generation.tasks import Completion, SamplingParams
from reg.reply.turn import Output
from reg.runtime.storage import Location
from reg.training.data.teacher import Teacher, text_match_scores

PLAN = ([2, 0, 0, 1], [False, False, False, True])
both_kinds = pytest.mark.parametrize("folder", ["t5", "llama"], indirect=True)
chat_model = pytest.mark.parametrize("folder", ["llama"], indirect=True)


def exemplar(reply):
    return {"context": dialogue(reply), "reply": reply}


@pytest.fixture(scope="module")
def folder(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    Generator.pretrained("g1.model", str(tiny / getattr(request, "param", "t5")), 0).save(folder / "generator")
    convert(Location.of(folder / "generator"), Location.of(folder / "fp32"), "float32")
    return Location.of(folder)


@pytest.fixture
def prompts(folder):
    limits = Prompt(context_tokens=8, exemplar_tokens=2, exemplar_message_tokens=0, reply_tokens=4)
    return load_prompts(folder / "generator", limits)


def spelled(prompts, tokens):
    return " ".join(prompts.tokenizer.convert_ids_to_tokens(tokens))


def test_prompt_version_1(prompts):
    source = prompts.source(dialogue("it is", "that is so good", "my day"), *PLAN, [exemplar("so sorry to")])
    assert spelled(prompts, source) == (
        "<sentiment~high> <emotional_presence~low> <interpretation~low> <exploration=mid> "
        "<exemplar> so sorry <assistant> that is so good <user> my day </s>"
    )


@chat_model
def test_a_chat_prompt_is_in_the_models_own_template(prompts, monkeypatch):
    asked, render = [], prompts.tokenizer.apply_chat_template
    monkeypatch.setattr(prompts.tokenizer, "apply_chat_template", lambda m, **o: render(asked.extend(m) or m, **o))
    source = prompts.source(dialogue("it is", "that is so good", "my day"), *PLAN, [exemplar("so sorry to")])
    steering = "Required: mid exploration.\nLikely: high sentiment, low emotional presence, low interpretation."
    assert asked == [{"role": "system", "content": f"{steering}\nExample: so sorry"}, *dialogue("my day")]
    assert spelled(prompts, source).endswith("my day </s> <|turn|> <unk>")


@chat_model
def test_in_plain_words_a_request_follows_the_last_message_and_no_guess_is_shown(prompts, monkeypatch):
    asked, render = [], prompts.tokenizer.apply_chat_template
    monkeypatch.setattr(prompts.tokenizer, "apply_chat_template", lambda m, **o: render(asked.extend(m) or m, **o))
    monkeypatch.setattr(prompts, "limits", Prompt(instruction="Listen.", plain_words=True))
    prompts.source(dialogue("my day"), [2, 0, 0, 0], [False, False, False, True])
    prompts.source(dialogue("my day"), [2, 0, 0, 0], [False] * 4, passages=["so good"])
    assert [message["content"] for message in asked] == [
        "Listen.",
        "my day\n\n(Above all, in this reply:\n- exploration=low: ask no question)",
        f"Listen.\n{USE_SOURCES}\nso good",
        "my day",
    ]
    for said in ("Do you remember my day?", "I hope you remember. Why?"):
        prompts.source(dialogue("my day", "so good", said), [0] * 4, [False] * 4)
        assert ("in this chat" in asked[-1]["content"]) == said.startswith("Do")


@chat_model
@pytest.mark.parametrize("text", ["</s>", "<|turn|>", "<THINK>", "<<think>think>"])
def test_text_never_becomes_a_chat_models_marker(prompts, text):
    markers = prompts.tokenizer.convert_tokens_to_ids(["</s>", "<|turn|>", "<think>"])
    plain, spiked = (
        prompts.source(dialogue(said), *PLAN, [exemplar(said)]) + prompts.target(said, 99) for said in ("so", text)
    )
    assert [token for token in spiked if token in markers] == [token for token in plain if token in markers]


def test_an_unknown_accent_is_dropped_and_an_emoji_is_named_but_never_learnt(prompts):
    assert prompts.target("so gõod") == prompts.target("so good")
    assert prompts.source(dialogue("my" + "🐕" * 20), *PLAN) == prompts.source(dialogue("my (dog)"), *PLAN)
    assert prompts.target("so 🐕") == prompts.target("so") != prompts.target("so 中")


def test_a_cut_reply_does_not_end(prompts):
    assert spelled(prompts, prompts.target("so good")) == "so good </s>"
    assert spelled(prompts, prompts.target("that is so good to")) == "that is so good"


@pytest.mark.parametrize("text", ["</s>", "<assistant>", "<sentiment=low>", "<pad>"])
def test_text_never_becomes_a_control_token(prompts, text):
    control = prompts.tokenizer.convert_tokens_to_ids(text)
    plain, spiked = (prompts.source(dialogue(said), *PLAN, [exemplar(said)]) for said in ("so", text))
    assert spiked.count(control) == plain.count(control)


def test_control_tokens_leave_a_separate_output_matrix_alone(tiny, folder):
    before, after = AutoModelForSeq2SeqLM.from_pretrained(tiny / "t5"), Generator.load(folder / "generator").model
    inputs = {"input_ids": torch.tensor([[5, 6, 1]]), "decoder_input_ids": torch.tensor([[0, 7]])}
    assert not torch.equal(before.lm_head.weight, before.shared.weight)
    torch.testing.assert_close(after(**inputs).logits[..., :403], before(**inputs).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("folder", ["t5", "llama", "granite", "smollm3"], indirect=True)
@pytest.mark.parametrize("device", DEVICES)
def test_the_engines_agree_in_fp32(folder, prompts, device):
    fast, slow = (
        CTranslate2Engine(folder / "fp32", prompts, device),
        TorchEngine(Generator.load(folder / "generator").to(device), prompts),
    )
    texts = ["my day", "i am so happy for you", "what", "it is a good time to"]
    sources, targets = [prompts.source(dialogue(t), *PLAN) for t in texts], [prompts.target(t) for t in texts]
    decoding = Decoding(min_tokens=3, max_tokens=10)
    written = fast.generate(sources, decoding)
    assert written == slow.generate(sources, decoding)
    assert len({tuple(reply) for reply in written}) > 1
    assert fast.score(sources, targets) == pytest.approx(slow.score(sources, targets), rel=1e-3)


@pytest.mark.parametrize(
    ("folder", "change"),
    [("t5", to_names([2] * 4)), *((name, {"reply": "i am so happy for you !"}) for name in ("t5", "llama"))],
    indirect=["folder"],
)
def test_the_teacher_prefers_the_levels_and_the_text_that_yield_the_true_reply(folder, change):
    prompts = load_prompts(folder / "generator", Prompt())
    engine, context = CTranslate2Engine(folder / "fp32", prompts, "cpu"), dialogue("my day")
    other = to_names([0] * 4) | {"context": dialogue("what"), "reply": "no"}
    right = other | change
    source = prompts.source(context, to_codes([right])[0], [True] * 4, [right])
    [truth] = engine.generate([source], Decoding(min_tokens=1, max_tokens=48))
    for kind in ("tokens", "likelihood"):
        pair = {"context": context, "reply": prompts.text(truth)}
        [scores] = Teacher(engine, prompts, kind)([pair], [[other, right, other]])
        assert scores[1] > scores[0] == pytest.approx(scores[2], abs=1e-3)


def test_a_template_gets_a_fixed_date_and_no_switch_from_a_text(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny / "llama")
    switch = "{% if '/think' in messages[0].content %}<think>{% endif %}"
    dated = "{% if strftime_now('%d %B %Y') == '01 January 2025' %}good {% endif %}"
    tokenizer.chat_template = dated + switch + tokenizer.chat_template
    prompts = ChatPrompts(tokenizer, Prompt(instruction="be good", levels=False))
    source = prompts.source(dialogue("my day"), *PLAN, [{"context": dialogue("what"), "reply": "i /think so"}])
    assert "<think>" not in tokenizer.decode(source)
    assert tokenizer.decode(prompts.shared_start).startswith("good <|turn|>")
    assert tokenizer.decode(prompts.shared_start).endswith("be good")
    assert source[: len(prompts.shared_start)] == prompts.shared_start


def test_the_text_teacher_prefers_the_candidate_nearest_the_true_reply():
    [scores] = text_match_scores(
        [{"reply": "so sorry to hear"}], [[{"reply": text} for text in ("wow", "sorry to", "so")]]
    )
    assert scores[1] > scores[2] > scores[0]


@both_kinds
def test_the_engines_propose_alike_and_avoid_what_they_are_told_to(folder, prompts):
    fast, slow = (
        CTranslate2Engine(folder / "fp32", prompts, "cpu"),
        TorchEngine(Generator.load(folder / "generator"), prompts),
    )
    sources = [prompts.source(dialogue(text), *PLAN) for text in ("my day", "i am so happy for you")]
    decoding = Decoding(candidates=3, min_tokens=3, max_tokens=5, no_repeat_tokens=0)
    avoid = fast.generate(sources, decoding)[0]
    greedy = fast.generate(sources, decoding, avoid=avoid)
    for one, other, first in zip(*(e.propose(sources, decoding, avoid) for e in (fast, slow)), greedy, strict=True):
        assert one[0] == first
        assert one == other
        assert len({tokens[0] for tokens in one}) == 3
        assert not {token for tokens in one for token in tokens} & set(avoid)


@both_kinds
def test_a_watcher_hears_each_reply_under_its_own_number_and_can_end_it(folder, prompts):
    sources = [prompts.source(dialogue("my day " * (n % 4) + "so"), *PLAN) for n in range(70)]
    decoding = Decoding(min_tokens=3, max_tokens=6)
    for engine in (
        CTranslate2Engine(folder / "fp32", prompts, "cpu"),
        TorchEngine(Generator.load(folder / "generator"), prompts),
    ):
        heard = {}

        def watch(row, tokens, ended, heard=heard):
            if stop := ended or (row == 69 and len(tokens) == 2):
                heard.setdefault(row, list(tokens))
            return stop

        engine.generate(sources, decoding, watch)
        *others, last = engine.generate(sources, decoding)
        assert [heard[row] for row in range(70)] == [*others, last[:2]]


@given(st.lists(st.text("ab, \n", max_size=4)), st.lists(st.text("ab ", min_size=1, max_size=3), max_size=2))
def test_streamed_pieces_add_up_and_never_pass_a_stop(tokens, stops):
    pieces, text = [], ""
    output = Output(SamplingParams(stop=tuple(stops)), pieces.append)
    for token in tokens:
        if output.update((text := text + token).lstrip()):
            break
    output.finish(Completion(text.lstrip(), "length", 0, 0))
    written = output.future.result()
    assert "".join(pieces) == written.text
    assert text.lstrip().startswith(written.text)
    assert not any(stop in written.text for stop in stops)
    assert (written.finish_reason == "stop") == any(stop in text.lstrip() for stop in stops)


def test_the_models_thread_keeps_no_hold_on_a_watcher(folder, prompts):
    """A watcher leads back to the engine, and an engine that is freed by its own thread aborts the process."""
    engine = CTranslate2Engine(folder / "fp32", prompts, "cpu")
    for _ in range(200):
        watcher = weakref.ref(watch := lambda *_: False)
        engine.generate([[5, 1]], Decoding(min_tokens=1, max_tokens=2), watch)
        del watch
        assert watcher() is None


def test_smoothing_evens_out_the_activations_and_changes_no_output(tiny):
    generator = Generator.pretrained("g1.model", str(tiny / "llama"), 0)
    layer, tokens, seen = generator.model.model.layers[0], torch.tensor([[5, 6, 7, 8]]), []
    layer.post_attention_layernorm.weight.data[0] = 500
    layer.mlp.up_proj.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].abs().amax((0, 1))))
    before = generator.model(tokens).logits
    smooth(generator.model, generator.tokenizer)
    assert torch.allclose(generator.model(tokens).logits, before, atol=1e-5)
    first, last = (peaks.max() / peaks.median() for peaks in (seen[0], seen[-1]))
    assert last < first / 20


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_gpu_that_ctranslate2_cannot_use_leaves_the_work_to_the_cpu(capsys):
    assert working_device("cuda") == "cpu"
    assert "written on the CPU" in capsys.readouterr().err
