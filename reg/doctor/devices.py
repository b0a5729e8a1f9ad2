"""Does a little of each kind of work on a device, with a tiny model, and compares the results with known ones."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, T5Config, T5ForConditionalGeneration

from reg.config.replying import Decoding
from reg.config.training import Prompt, Retriever
from reg.errors import JobError
from reg.generation.engines.ctranslate2_engine import CTranslate2Engine, convert
from reg.generation.engines.devices import working_device
from reg.generation.engines.torch_engine import TorchEngine
from reg.generation.generator import Generator
from reg.generation.prompt import TokenPrompts
from reg.generation.vocabulary import add_control_tokens
from reg.retrieval import vectors
from reg.runtime.pretrained import autocast, quiet_transformers, uses_bf16
from reg.runtime.storage import Location

_SOURCES, _TARGETS = [[3, 4, 5, 1], [6, 7, 1]], [[8, 9, 1], [4, 1]]


def training(device: torch.device) -> str:
    generator = _tiny_generator().to(device)
    optimizer = torch.optim.AdamW(generator.parameters(), 0.01)
    losses = []
    for _ in range(4):
        with autocast(device, "auto"):
            losses.append(generator(_SOURCES, _TARGETS).sum())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    if not losses[-1] < losses[0]:
        raise JobError("the loss did not fall")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    return f"{name}, in {'bf16' if uses_bf16(device, 'auto') else 'fp32'}"


def engines(device: torch.device) -> str:
    generator = _tiny_generator()
    prompts = TokenPrompts(generator.tokenizer, Prompt())
    with tempfile.TemporaryDirectory() as scratch, quiet_transformers():
        generator.save(Path(scratch, "generator"))
        convert(Location.of(scratch) / "generator", converted := Location.of(scratch) / "converted", "float32")
        both = CTranslate2Engine(converted, prompts, device.type), TorchEngine(generator.to(device), prompts)
    fast, exact = (engine.score(_SOURCES, _TARGETS) for engine in both)
    if not np.allclose(fast, exact, rtol=0.01):
        raise JobError("CTranslate2 and torch disagree")
    if not all(all(engine.generate(_SOURCES, Decoding(min_tokens=2, max_tokens=4))) for engine in both):
        raise JobError("no reply was written")
    return f"torch on {device.type}, CTranslate2 on {working_device(device.type)}"


def search(device: torch.device) -> str:
    keys = np.random.default_rng(0).normal(size=(2000, 32)).astype(np.float32)
    keys /= np.linalg.norm(keys, axis=1, keepdims=True)
    index = vectors.build(keys, Retriever(exact_up_to=100))
    if np.mean(vectors.searcher(index)(keys[:100], 1)[1][:, 0] == np.arange(100)) < 0.95:
        raise JobError("keys do not find themselves")
    if isinstance(index, vectors.ExactKeys):
        return "exact, without FAISS"
    import faiss

    return f"FAISS on {'cuda' if faiss.get_num_gpus() else 'cpu'}"


def _tiny_generator() -> Generator:
    words = {word: number for number, word in enumerate(["<pad>", "</s>", "<unk>", *"abcdefg"])}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(words, "<unk>")),
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
    )
    torch.manual_seed(0)
    shape = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(vocab_size=len(words), decoder_start_token_id=0, **shape))
    with quiet_transformers():
        add_control_tokens(model, tokenizer)
    return Generator(model, tokenizer)
