"""Rebuilds the bundled tagger of personal details. `benchmarks/redaction.py` measures it."""

import argparse
import calendar
import random
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from faker import Faker
from make_tagger import ENCODER, bundle
from screen_data import banking, reddit, written
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import reg
from reg.attributes.classifier import Classifier
from reg.runtime.memory import keep_freed_memory
from reg.runtime.storage import Location
from reg.safety.classifier import BUNDLED
from reg.safety.entities import KINDS, Span, framed, tokenize
from reg.training.data.batches import batch_by_length
from reg.training.loop import Loop, Schedule
from reg.training.objectives.base import Batch, Example, Objective
from reg.training.objectives.levels import HEAD_LEARNING_RATE

HERE = Path(__file__).with_name("redactor")
LAYERS, EPOCHS, BATCH, LEARNING_RATE = 4, 6, 32, 2e-4
THRESHOLD = 0.1
"""Chosen on the validation half of held-out.txt. It is below a half since a leak costs more than a lost word."""
MARK = re.compile(r"⟦(\w+):(.*?)⟧")
LOCALES = "en_US en_US en_US en_GB en_GB en_IN en_IE en_AU en_CA en_NG es_MX pt_BR de_DE fr_FR it_IT nl_NL pl_PL tr_TR"
ID_WORDS = "ticket chat case conv conversation session thread sample hit export test new old data logs dialog id issue"


class TokenLabels(Objective):
    """Cross-entropy of each token's kind. The network's saliences serve as the logits."""

    def __init__(self) -> None:
        super().__init__()
        self.classifier = Classifier.pretrained(ENCODER, 0, attributes=1 + len(KINDS), levels=0, exits=[LAYERS])
        self.classifier.bert.embeddings.requires_grad_(False)
        self.classifier.tokenizer.no_padding()
        self.classifier.tokenizer.no_truncation()

    def forward(self, batch: Batch, worker_rows: slice) -> dict[str, Tensor]:
        logits = self.classifier([row["source"] for row in batch[worker_rows]])[1][-1]
        labels = pad_sequence([torch.tensor(row["target"]) for row in batch[worker_rows]], True, -100)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return {"loss": loss / sum(len(row["target"]) for row in batch)}

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": list(self.classifier.bert.encoder.parameters()), "lr": LEARNING_RATE},
            {"params": list(self.classifier.heads.parameters()), "lr": HEAD_LEARNING_RATE},
        ]

    def save(self, folder: Path) -> None:
        bundle(self.classifier.network(), Location.of(folder))


def unmarked(line: str) -> tuple[str, list[Span]]:
    """The text without its marks, and where they were."""
    text, spans, position = "", [], 0
    for mark in MARK.finditer(line):
        text += line[position : mark.start()]
        spans.append(Span(len(text), len(text) + len(mark[2]), mark[1]))
        text, position = text + mark[2], mark.end()
    return text + line[position:], spans


def invented(kind: str, old: str, fake: Faker, draw: random.Random) -> str:
    """Another detail of the same kind and shape, so that the network learns the place and not the value."""
    match kind:
        case "name":
            new = f"{fake.first_name()} {fake.last_name()}" if " " in old else fake.first_name()
            new = fake.last_name() if draw.random() < 0.15 else new
        case "address" if len(old.split()) > 2:
            new = fake.address().replace("\n", draw.choice([", ", " "])) if len(old) > 25 else fake.street_address()
        case "secret" if not (old.isdigit() or " " in old):
            new = draw.choice([fake.password(draw.randint(7, 14)), f"{fake.word()}{draw.randint(1, 2030)}"])
        case "handle":
            new = "@" * old.startswith("@") + fake.user_name()
        case _:
            return re.sub(r"\d", lambda _: str(draw.randrange(10)), old) if kind != "birthdate" else old
    return new.lower() if old.islower() else new


def epoch(
    lines: list[str], comments: list[str], plain: list[str], fakes: list[Faker], draw: random.Random
) -> list[str]:
    def refilled(mark: re.Match[str]) -> str:
        return f"⟦{mark[1]}:{invented(mark[1], mark[2], draw.choice(fakes), draw)}⟧" if draw.random() < 0.7 else mark[0]

    named = [text.replace("[NAME]", draw.choice(["⟦name:Jo⟧", "⟦name:Jo⟧", "⟦name:Jo Li⟧"])) for text in comments]
    named = [
        MARK.sub(lambda mark: f"⟦name:{invented('name', mark[2], draw.choice(fakes), draw)}⟧", text)
        for text in draw.sample(named, 600)
    ]
    words = [*ID_WORDS.split(), *calendar.month_abbr[1:], *calendar.month_name[1:]]
    ids = [f"{draw.choice(words)} {draw.choice([*words, ''])} {draw.randrange(5000)}" for _ in range(60)]
    texts = [MARK.sub(refilled, line) for line in lines] + named + ids + draw.sample(plain, 2000)
    texts += [" ".join(draw.sample(texts, 3)) for _ in range(200)]
    return [text.lower() if draw.random() < 0.2 else text for text in texts]


def examples_of(lines: list[str], classifier: Classifier) -> list[Example]:
    texts, spans = zip(*map(unmarked, lines), strict=True)
    examples = []
    for tokens, marked in zip(tokenize(classifier.tokenizer, texts), spans, strict=True):
        kinds = [next((1 + KINDS.index(s.kind) for s in marked if s.start <= t.start < s.end), 0) for t in tokens[:126]]
        examples.append({"source": framed(classifier.tokenizer, tokens[:126]), "target": [0, *kinds, 0]})
    return examples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public corpora that recipes/README.md describes")
    data = parser.parse_args().data
    keep_freed_memory()
    Faker.seed(0)
    draw, fakes, objective = random.Random(0), [Faker(locale) for locale in LOCALES.split()], TokenLabels()
    lines = [line for file in sorted((HERE / "train").glob("*.txt")) for line in file.read_text().splitlines() if line]
    # GoEmotions' authors put [NAME] in place of each name. Those places get invented ones, and the rest has none.
    comments = [text for text in reddit(data, "train") if not re.search(r"\[RELIGION\]|\bu/|@", text)]
    plain = [text for text in comments if "[NAME]" not in text][:14_000] + banking(data, "train")
    plain += reg.read("reg:sample")["reply"].to_pylist() + [one.reply for one in written() if one.levels[1] > 0]
    comments = [text for text in comments if "[NAME]" in text]
    shuffle, batches = np.random.default_rng(0), []
    for _ in range(EPOCHS):
        examples = examples_of(epoch(lines, comments, plain, fakes, draw), objective.classifier)
        batches += batch_by_length(draw.sample(examples, len(examples)), BATCH, shuffle)
    schedule = Schedule(len(batches), len(batches), len(batches))
    Loop(objective, torch.device("cpu"), "auto").run(schedule, batches.__getitem__, [], lambda step, due: None)
    objective.classifier.config["threshold"] = THRESHOLD
    objective.save(BUNDLED / "entities")


if __name__ == "__main__":
    main()
