"""Tiny models built here, and one run trained on them by the real command."""

import io
import json
import os
import pickle
import re
import shutil
import tempfile
from collections import Counter
from contextlib import redirect_stdout

os.environ.update(HF_HUB_OFFLINE="1", AWS_EC2_METADATA_DISABLED="true", OMP_NUM_THREADS="1")
os.environ.update(XDG_CACHE_HOME=(_CACHE := tempfile.TemporaryDirectory()).name)

import cloudpickle
import pytest
import torch
from hypothesis import settings
from support import TINY, is_isolated, s3_server
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import (
    BertConfig,
    BertModel,
    GraniteConfig,
    GraniteForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    SmolLM3Config,
    SmolLM3ForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
)

from reg import samples
from reg.cli.main import main
from reg.runtime.local import LocalExecutor

is_isolated()
settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")

CHAT_TEMPLATE = (
    "{% for message in messages %}<|turn|> {{ message.role }} {{ message.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<|turn|> assistant {% endif %}"
)


def pytest_addoption(parser):
    parser.addoption("--drill", action="store_true", help="run the long tests too")


def tiny_tokenizer(words):
    vocabulary = {word: number for number, word in enumerate(["<pad>", "</s>", "<unk>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")


@pytest.fixture(scope="session", autouse=True)
def work_is_pickled():
    """Ray sends work to other processes. Here it is pickled too, so that tests without Ray notice what cannot be."""

    def sending(method, position):
        def send(*arguments):
            arguments = list(arguments)
            arguments[position] = pickle.loads(cloudpickle.dumps(arguments[position]))
            return method(*arguments)

        return send

    with pytest.MonkeyPatch.context() as patch:
        for name, position in {"map": 1, "call": 1, "actors": 1, "train": 1, "map_parts": 2}.items():
            patch.setattr(LocalExecutor, name, sending(getattr(LocalExecutor, name), position))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with chats.jsonl, an encoder, and five generators. `t5` has flan-t5's separate output matrix."""
    folder = tmp_path_factory.mktemp("tiny")
    lines = samples.CONVERSATIONS.read_text().splitlines()[:60]
    (folder / "chats.jsonl").write_text("\n".join(lines))
    text = " ".join(message["content"] for line in lines for message in json.loads(line)["messages"])
    words = [word for word, _ in Counter(re.findall(r"\w+|[^\w\s]", text.lower())).most_common(400)]

    torch.manual_seed(0)
    bert = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    BertModel(BertConfig(vocab_size=403, **bert)).save_pretrained(folder / "encoder")
    tiny_tokenizer(words).save_pretrained(folder / "encoder")
    for name, width, vocabulary in (("t5", 32, words), ("t5-wide", 48, words[::-1])):
        shape = {"d_model": width, "d_kv": width // 2, "d_ff": 64, "num_layers": 1, "num_heads": 2}
        flan = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "decoder_start_token_id": 0}
        model = T5ForConditionalGeneration(T5Config(vocab_size=403, **shape, **flan))
        model.lm_head.weight = torch.nn.Parameter(torch.randn(403, width) / 4)
        model.save_pretrained(folder / name)
        tiny_tokenizer(vocabulary).save_pretrained(folder / name)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    chat_model = LlamaForCausalLM(LlamaConfig(vocab_size=405, eos_token_id=1, initializer_range=0.2, **shape))
    chat_model.bfloat16().save_pretrained(folder / "llama")
    tokenizer = tiny_tokenizer(words)
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>"])
    tokenizer.bos_token, tokenizer.pad_token, tokenizer.chat_template = "<|turn|>", None, CHAT_TEMPLATE
    tokenizer.save_pretrained(folder / "llama")
    scales = {"embedding_multiplier": 12, "logits_scaling": 8, "attention_multiplier": 0.1, "residual_multiplier": 0.2}
    wide = shape | {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}  # for llama.cpp's blocks
    granite = GraniteConfig(vocab_size=405, eos_token_id=1, initializer_range=0.2, **wide, **scales)
    GraniteForCausalLM(granite).save_pretrained(folder / "granite")
    tokenizer.save_pretrained(folder / "granite")
    tokens = {"vocab_size": 405, "bos_token_id": 403, "eos_token_id": 1, "pad_token_id": 0}
    smol = SmolLM3Config(no_rope_layer_interval=2, num_key_value_heads=2, initializer_range=0.3, **tokens, **shape)
    SmolLM3ForCausalLM(smol).save_pretrained(folder / "smollm3")
    tokenizer.save_pretrained(folder / "smollm3")
    (folder / "config.yaml").write_text(TINY.format(folder=folder))
    return folder


@pytest.fixture(scope="session")
def run(tiny):
    """From `reg train`, in this process."""
    assert main(["train", str(tiny / "config.yaml"), "--out", str(tiny / "run")]) == 0
    return tiny / "run"


@pytest.fixture(scope="session")
def drill(request):
    if not request.config.getoption("--drill"):
        pytest.skip("part of `make drill`")


@pytest.fixture
def run_copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "copy")


@pytest.fixture(scope="session")
def tagged_corpus(tiny):
    """The output of `reg tag`, and what the command printed."""
    with redirect_stdout(io.StringIO()) as printed:
        assert main(["tag", str(tiny / "chats.jsonl"), "--out", str(tiny / "tagged")]) == 0
    return tiny / "tagged", printed.getvalue()


@pytest.fixture
def bucket(tmp_path):
    with s3_server(tmp_path / "seaweed", "127.0.0.1", "corpora") as store:
        yield "s3://corpora", store


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that need the same run share a process, so that it is made once. The others go to whichever is free."""
    for item in items:
        if {"run", "tagged_corpus"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group("trained"))
        elif "with_affect" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("tuned"))
