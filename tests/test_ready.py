"""The ready-made run, with a tiny chat model in the place of the real one."""

import io
import json
import shutil
from dataclasses import replace
from itertools import pairwise

import pyarrow.parquet as pq
import pytest
import torch
from support import RELEASED, dialogue
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import reg
from reg import samples
from reg.attributes.levels import ATTRIBUTES
from reg.cli.main import main
from reg.config import loading
from reg.generation import generator
from reg.generation.draft import Draft
from reg.generation.engines.ctranslate2_engine import of_like_length
from reg.generation.generator import Generator
from reg.generation.tasks import Completion
from reg.ready.cache import open_run
from reg.reply.checking import whole_sentences
from reg.reply.pipeline import ReplyPipeline
from reg.reply.turn import ReplyRequest
from reg.runtime.hub import HubModel

pytestmark = pytest.mark.xdist_group("ready")

JOB = dialogue("I lost my job.")
LOW = dict.fromkeys(ATTRIBUTES, "low")
UNCHECKED = {"check": {"harm": None}}


@pytest.fixture(scope="module")
def ready(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ready")
    pq.write_table(pq.read_table(samples.EXEMPLARS).take(list(range(0, 2000, 40))), folder / "exemplars.parquet")
    presets = shutil.copytree(loading._PRESETS, folder / "configs")
    text = (presets / "ready.yaml").read_text().replace("retriever:\n", f"retriever:\n  model: {tiny}/encoder\n")
    (presets / "ready.yaml").write_text(text.replace("max_tokens: 96", "max_tokens: 12"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "_PRESETS", presets)
        patch.setattr(generator, "READY_BASE", HubModel(str(tiny / "granite")))
        patch.setattr(samples, "EXEMPLARS", folder / "exemplars.parquet")
        yield open_run(None)


def test_it_is_built_once_and_replies(ready, capsys):
    reply = reg.load(decoding={"engine": "torch"}, **UNCHECKED).reply(JOB)
    assert "Making" not in capsys.readouterr().err
    assert (len(reply.exemplars), len(reply.attributes)) == (1, 4)
    assert ready.manifest.terms.keys() >= {"exemplars", "tagger", "screen"}


def test_a_copy_of_format_6_keeps_its_adapter(ready, tiny, tmp_path):
    plain = open_run(None, str(tiny / "granite"))
    copy = shutil.copytree(plain.folder.path, tmp_path / "run")
    adapted = Generator.pretrained("g1.model", str(tiny / "granite"), 0)
    adapted.add_adapters(2, first_layer=1)
    for name, weights in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weights)
    adapted.model.save_pretrained(copy / "generator")
    layers = [Generator.load(run.layout.generator).model.model.layers for run in (open_run(copy), plain)]
    is_changed = [not torch.equal(a.mlp.up_proj.weight, b.mlp.up_proj.weight) for a, b in zip(*layers, strict=True)]
    assert is_changed == [False, True]


def test_prompts_of_unequal_length_share_a_batch_and_get_their_own_replies(ready, tiny):
    assert of_like_length([58, 10, 200, 30, 31, 32, 33], slack=24) == [[1, 3, 4, 5, 6], [0], [2]]
    bot = reg.load(model=str(tiny / "granite"), **UNCHECKED)
    dialogues = [dialogue("I lost my job. " + "so " * n) for n in (0, 3, 9, 60)]
    assert [reply.text for reply in bot.replies(dialogues)] == [bot.reply(one).text for one in dialogues]


def test_an_exemplar_is_read_only_if_it_is_close(ready, tmp_path):
    copy = shutil.copytree(ready.folder.path, tmp_path / "run")
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["config"]["prompt"]["min_similarity"] = 0.999
    manifest["config"]["retriever"] |= {"level_weight": 0, "feeling_weight": 0, "clash_weight": 0}
    (copy / "manifest.json").write_text(json.dumps(manifest))
    pipeline = ReplyPipeline(open_run(copy))
    indexed = pq.read_table(samples.EXEMPLARS)["context"][0].as_py()
    drafts = pipeline.drafter([ReplyRequest(indexed), ReplyRequest(JOB)])
    assert [(len(draft.exemplars), draft.exemplars_read) for draft in drafts] == [(1, True), (1, False)]
    source = pipeline.generator.source
    assert [source(draft) == source(replace(draft, exemplars=[])) for draft in drafts] == [False, True]


@pytest.mark.parametrize(
    ("said", "levels", "listens"),
    [
        (["How long do transfers take?"], {}, False),
        (["I was charged twice, can you refund it?"], {}, False),
        (["How long do transfers take?"], {"exploration": "high"}, True),
        (["My dog died last night."], {}, True),
        (["My dog died last night.", "I'm so sorry.", "What time is it?"], {}, True),
    ],
)
def test_only_someone_who_has_confided_gets_the_listeners_instruction(ready, said, levels, listens):
    pipeline = ReplyPipeline(ready)
    [answer] = pipeline.answer([ReplyRequest(dialogue(*said), levels)])
    start = pipeline.generator.prompts.shared_start
    assert (pipeline.generator.source(answer.draft)[: len(start)] == start) == listens


def test_a_seed_repeats_a_sample_whatever_was_read_before(ready):
    bot = reg.load(decoding={"temperature": 5}, **UNCHECKED)
    first, other, again = (bot.reply(JOB, seed=seed).text for seed in (1, 2, 1))
    assert first == again != other


def test_a_long_chats_prompt_mostly_continues_the_last_one(ready):
    writer = ReplyPipeline(ready).generator
    texts = [f"{'so ' * (20 + n % 9)}sad" for n in range(121)]
    sources = [writer.source(Draft(dialogue(*texts[:count]), LOW)) for count in range(1, 122, 2)]
    moves = sum(later[: len(earlier)] != earlier for earlier, later in pairwise(sources))
    assert (moves, min(map(len, sources[10:])) > 768 / 3) == (6, True)


def test_the_commands_need_no_run(ready, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("I lost my job.\n"))
    assert main(["chat", "check.harm=null"]) == 0
    assert capsys.readouterr().out == f"reg> {reg.load(**UNCHECKED).reply(JOB).text}\n"
    assert main(["tour", "--out", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert (shown.index("south") < shown.index("north"), shown.count("reg> ")) == (True, 3)
    assert main(["index", "add", "reg:ready", "reg:sample"]) == 2
    assert str(ready.folder) in capsys.readouterr().err


def test_a_copy_that_is_given_exemplars_retrieves_by_topic(ready, tiny, tmp_path):
    copy = shutil.copytree(ready.folder.path, tmp_path / "run")
    for _ in range(2):
        assert main(["index", "add", str(copy), f"{tiny}/chats.jsonl", "--all"]) == 0
        weights = open_run(copy).config.retriever
        assert (weights.level_weight, weights.feeling_weight, weights.clash_weight) == (0.0075, 0.03, 0.03)


def test_training_can_start_from_it(ready, tiny, tmp_path):
    words = [f"data.train={tiny}/chats.jsonl", "g1.max_examples=8", "joint.max_examples=8", "data.valid_pairs=2"]
    assert (
        main(["train", "ready", "--out", str(tmp_path), *words, "g1.learning_rate=1e-9", "joint.learning_rate=1e-9"])
        == 0
    )
    start, end = (Generator.load(run.layout.generator).state_dict() for run in (ready, open_run(tmp_path)))
    assert all(torch.allclose(start[name], end[name], atol=0.05, rtol=0.02) for name in start)


def test_a_model_that_cannot_chat_or_be_found_is_refused(ready, tiny):
    for model, problem in ((str(tiny / "t5"), "cannot chat"), ("no/such-model", "cannot be downloaded")):
        with pytest.raises(reg.InputError, match=problem):
            reg.load(model=model)
    with pytest.raises(reg.InputError, match="its own generator"):
        reg.load(RELEASED / "4/run", model="any")


def test_a_reply_at_the_length_limit_ends_with_its_last_whole_sentence():
    texts = [whole_sentences(Completion(text, "length")).text for text in ("Oh no. What did", "Oh. No?", "Oh no, what")]
    assert texts == ["Oh no.", "Oh. No?", "Oh no, what"]


@pytest.mark.parametrize("is_chat", [True, False])
def test_an_exported_model_gives_the_same_reply_in_plain_transformers(ready, tmp_path, is_chat):
    run = ready.folder.path if is_chat else str(RELEASED / "4/run")
    decoding = {"engine": "torch", "candidates": 1, "requested_candidates": 1, "guard_sentiment": False}
    bot = reg.load(run, decoding=decoding | ({"no_repeat_tokens": 0} if is_chat else {}), **UNCHECKED)
    messages, levels = dialogue("Hi", "How are you?", "I lost my job."), {"exploration": "high"}
    reply = bot.reply(messages, levels)
    out = tmp_path / "model"
    assert main(["export", run, "--out", str(out)]) == 0

    tokenizer = AutoTokenizer.from_pretrained(out)
    model = (AutoModelForCausalLM if is_chat else AutoModelForSeq2SeqLM).from_pretrained(out, dtype=torch.float32)
    given = {"levels": levels, "planned": reply.attributes, "exemplars": reply.exemplars * reply.exemplars_read}
    if is_chat:  # REG decodes each text that it has cut, and this tokenizer loses unknown words in that
        for holder in (*messages, *reply.exemplars, *(exemplar["context"][-1] for exemplar in reply.exemplars)):
            name = "reply" if "reply" in holder else "content"
            holder[name] = tokenizer.decode(tokenizer.encode(holder[name]), skip_special_tokens=True)
    inputs = tokenizer.apply_chat_template(messages, **given, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**inputs)[0, inputs["input_ids"].shape[1] * is_chat :]
    assert (
        whole_sentences(Completion(tokenizer.decode(written, skip_special_tokens=True).strip(), "length")).text
        == reply.text
    )
    assert all(text in (out / "README.md").read_text() for text in ("Non-commercial", "| empathy"))
    assert main(["export", run, "--out", str(out)]) == 2
