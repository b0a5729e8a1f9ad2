"""Rebuilds what the ready-made run is made from: its exemplars, and the LoRA adapter of its chat model."""

import argparse
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from peft import PeftModel
from peft.helpers import disable_input_dtype_casting
from ready_data import Conversation, read_conversations
from safetensors.torch import load, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM

import reg
from reg.attributes.levels import ATTRIBUTES, to_codes
from reg.config.loading import load_config
from reg.corpus.pairs import Pair
from reg.generation.chat_prompt import ChatPrompts
from reg.generation.generator import IGNORED, Generator
from reg.retrieval.encoder import Encoder
from reg.runtime.hub import READY_BASE
from reg.runtime.memory import keep_freed_memory
from reg.runtime.pretrained import model_and_tokenizer, uses_bf16
from reg.samples import ADAPTER, EXEMPLARS
from reg.training.loop import Loop, Schedule
from reg.training.objectives.base import Batch, Example, Objective

CONFIG = load_config("ready")
MIN_EMPATHY = 3.0
MAX_HARM = 0.2
MIN_MESSAGE_WORDS = 5
"""The reply to a shorter message rests on earlier turns, which a prompt does not show of an exemplar."""
ADAPTER_WEIGHTS = "adapter_model.safetensors"
STEP_TOKENS = 512
STAGES = {"train": (480, 5e-4), "plain": (64, 4e-4)}
"""The folder of each stage, its most steps and its learning rate. The second teaches a style with fewer guesses."""
EXEMPLAR_SHARE = 0.3
SHARES = {"grounded": 0.9, "levels": 0.6, "requests": 0.8}
"""How much of a file is learnt, beside 1 for the rest. Their prompts are long for what they teach."""
REVISED = {"levels": 0.2, "grounded": 0.08, "requests": 0.1}
"""How much of a file the second stage learns again, so that it is not forgotten."""


def good_exemplars(conversations: list[Conversation]) -> list[Pair]:
    pairs = [
        pair
        for conversation in conversations
        for pair in conversation.pairs
        if conversation.subject != "grounded" and len(pair["context"][-1]["content"].split()) >= MIN_MESSAGE_WORDS
    ]
    scores = reg.Scorer().score([pair["context"] for pair in pairs], [pair["reply"] for pair in pairs])
    kept = [
        pair
        for pair, score in zip(pairs, scores, strict=True)
        if score["empathy"] >= MIN_EMPATHY and score["harm"] < MAX_HARM
    ]
    print(f"The scorer kept {len(kept):,} of {len(pairs):,} exemplars")
    return kept


def nearest_exemplars(conversations: list[Conversation], exemplars: list[Pair]) -> list[Pair]:
    """Return, for each conversation, another one's exemplar that is nearest to its first context."""
    encoder = Encoder.pretrained(CONFIG.retriever.model, CONFIG.retriever.context_tokens)
    firsts = [conversation.pairs[0] for conversation in conversations]
    queries, keys = (encoder.embed([pair["context"] for pair in pairs], "auto") for pairs in (firsts, exemplars))
    own, others = (np.array([pair["conversation_id"] for pair in pairs]) for pairs in (firsts, exemplars))
    return [exemplars[n] for n in np.where(own[:, None] == others, -1, queries @ keys.T).argmax(axis=1)]


def sequence(conversation: Conversation, nearest: Pair, prompts: ChatPrompts, rng: random.Random) -> Example:
    """Return a conversation's tokens, with every reply labelled, so that its history is read only once."""
    is_steered = len(conversation.pairs) == 1 and rng.random() < (1 if conversation.subject == "levels" else 0.1)
    requested = rng.sample(ATTRIBUTES, rng.choice((1, 1, 2, 3))) if is_steered else []
    shows_nearest = not conversation.passages and rng.random() < EXEMPLAR_SHARE
    exemplars = conversation.exemplars or [nearest] * shows_nearest
    tokens: list[int] = []
    labels: list[int] = []
    for pair in conversation.pairs[-1:] if conversation.passages or conversation.exemplars else conversation.pairs:
        levels = (to_codes([pair])[0], [name in requested for name in ATTRIBUTES])
        source = prompts.source(pair["context"], *levels, exemplars, passages=conversation.passages)
        target = prompts.target(pair["reply"])
        if len(source) + len(target) > STEP_TOKENS:
            break
        assert source[: len(tokens)] == tokens
        labels += [IGNORED] * (len(source) - len(tokens)) + target
        tokens = source + target
    return {"tokens": tokens[:-1], "labels": labels[1:]}


def packed(sequences: list[Example]) -> list[Batch]:
    """Put each sequence into the first batch that has room for it."""
    batches: list[list[Example]] = []
    for example in sequences:
        room = STEP_TOKENS - len(example["tokens"])
        if batch := next((b for b in batches if sum(len(row["tokens"]) for row in b) <= room), None):
            batch.append(example)
        else:
            batches.append([example])
    return list(batches)


class PackedLikelihood(Objective):
    """The replies' cross-entropy, with a batch in one row of a fixed length, which a CPU's bf16 kernels need."""

    def __init__(self, generator: Generator, learning_rate: float) -> None:
        super().__init__()
        self._learning_rate = learning_rate
        self.generator = generator

    def forward(self, batch: Batch, worker_rows: slice) -> dict[str, Tensor]:
        padding = STEP_TOKENS - sum(len(row["tokens"]) for row in batch)
        rows = [*batch, {"tokens": [0] * padding, "labels": [IGNORED] * padding}]
        tokens, labels = (torch.tensor([n for row in rows for n in row[name]]) for name in ("tokens", "labels"))
        # Transformers keeps attention within each sequence, where the positions start again from 0.
        positions = torch.cat([torch.arange(len(row["tokens"])) for row in rows])
        labelled = (labels != IGNORED).nonzero()[:, 0]
        model = self.generator.model
        with disable_input_dtype_casting(model):
            output = model(tokens[None], position_ids=positions[None], logits_to_keep=labelled, use_cache=False)
        return {"loss": torch.nn.functional.cross_entropy(output.logits[0].float(), labels[labelled])}

    def parameter_groups(self) -> list[dict]:
        return [{"params": [p for p in self.parameters() if p.requires_grad], "lr": self._learning_rate}]

    def save(self, folder: Path) -> None:
        weights = {name: value.bfloat16() for name, value in self.generator.model.state_dict().items()}
        self.generator.model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
        (folder / "README.md").unlink()


def train(
    generator: Generator, stage: str, conversations: list[Conversation], exemplars: list[Pair], out: Path
) -> None:
    prompts = ChatPrompts(generator.tokenizer, CONFIG.prompt)
    rng = random.Random(0)
    shares = SHARES if stage == "train" else REVISED
    sequences = [
        sequence(conversation, nearest, prompts, rng)
        for conversation, nearest in zip(conversations, nearest_exemplars(conversations, exemplars), strict=True)
        if rng.random() < shares.get(conversation.subject, 1)
    ]
    rng.shuffle(sequences)
    batches = packed(sequences)
    rng.shuffle(batches)
    steps, learning_rate = STAGES[stage]
    steps = min(steps, len(batches))
    replies = sum(row["labels"].count(generator.tokenizer.eos_token_id) for batch in batches[:steps] for row in batch)
    print(f"Training on {steps} of {len(batches)} batches, with {replies:,} replies", flush=True)
    objective = PackedLikelihood(generator, learning_rate)
    loop = Loop(objective, torch.device("cpu"), "auto")

    def after_step(step: int, is_checkpoint: bool) -> None:
        print(step, f"{loop.history[-1]['train']['loss']:.3f}", f"{loop.history[-1]['seconds']:.1f} s", flush=True)
        if is_checkpoint:
            objective.save(out)

    loop.run(Schedule(steps, steps, checkpoint_steps=10), batches.__getitem__, [], after_step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exemplars-only", action="store_true")
    parser.add_argument("--after", type=Path, metavar="ADAPTER", help="run only the second stage, from this adapter")
    parser.add_argument("--out", type=Path, default=ADAPTER, help="default: over the bundled adapter")
    args = parser.parse_args()
    keep_freed_memory()
    conversations = read_conversations("train")
    if not args.after:
        indexed = good_exemplars(conversations) + good_exemplars(read_conversations("exemplars"))
        pq.write_table(pa.Table.from_pylist(indexed), EXEMPLARS, compression="zstd")
    if args.exemplars_only:
        return

    names = {conversation.pairs[0]["conversation_id"] for conversation in conversations}
    exemplars = [pair for pair in pq.read_table(EXEMPLARS).to_pylist() if pair["conversation_id"] in names]
    dtype = torch.bfloat16 if uses_bf16(torch.device("cpu"), "auto") else torch.float32
    generator = Generator(*model_and_tokenizer(AutoModelForCausalLM, READY_BASE.download(), dtype))
    if args.after:
        generator.model = PeftModel.from_pretrained(generator.model, args.after, is_trainable=True).eval()
    else:
        generator.add_adapters(CONFIG.g1.lora_rank, first_layer=CONFIG.g1.frozen_layers)
        generator.model.peft_config["default"].base_model_name_or_path = READY_BASE.name
        train(generator, "train", conversations, exemplars, args.out)
    revised = [conversation for conversation in conversations if conversation.subject in REVISED]
    first = load(((args.after or args.out) / ADAPTER_WEIGHTS).read_bytes())
    train(generator, "plain", read_conversations("plain") + revised, exemplars, args.out)
    # The mean of both stages rates better than the second alone.
    second = load((args.out / ADAPTER_WEIGHTS).read_bytes())
    mean = {name: ((first[name].float() + second[name].float()) / 2).bfloat16() for name in first}
    save_file(mean, args.out / ADAPTER_WEIGHTS, {"format": "pt"})


if __name__ == "__main__":
    main()
