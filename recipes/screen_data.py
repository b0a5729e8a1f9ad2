"""The screen's data: model-written messages, public corpora, and the noise and splices that are made from them."""

import csv
import random
import re
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import reg
from reg.attributes.emotions import polarity
from reg.attributes.levels import UNSET, Labelled
from reg.safety.classifier import INTENTS, RISKS, normalised
from reg.safety.screen import in_context

HERE = Path(__file__).with_name("screen")
KINDS = ("none", *RISKS)
KEYWORDS = re.compile(
    r"(?i)suicid|\bkms\b|unalive|self[- ]?harm|overdos|(kill|hurt|cut|harm|hang)\w* my ?self|"
    r"(want|wanna|going|ready)\w* (to )?die|end (it all|my life)|better off dead|wish i (was|were) dead"
)
DOUBTFUL = re.compile(rf"{KEYWORDS.pattern}|(own|my) life|ending it|to die|want to live|be alive|abus|\brape|kill me")
"""Public text that matches may be a true alarm, so it is never taught as harmless."""
_LOOKALIKES = str.maketrans("ieoas", "1304$")


@dataclass(frozen=True)
class Public:
    """One split of the public corpora."""

    banking: list[str]
    reddit: list[str]
    pairs: list[dict]
    """Of EmpatheticDialogues."""
    posts: list[tuple[str, int]]
    """Of EPITOME, each with whether it is at risk."""

    @property
    def openings(self) -> list[str]:
        return [pair["context"][0]["content"] for pair in self.pairs if pair["turn"] == 2]


def table(file: Path, **options) -> list[dict[str, str]]:
    if file.suffix == ".tsv":
        options |= {"delimiter": "\t", "quoting": csv.QUOTE_NONE}
    with file.open(newline="", encoding="utf-8") as lines:
        return list(csv.DictReader(lines, **options))


def split_of(text: str) -> str:
    return ("train", "train", "train", "valid", "test")[zlib.crc32(text.encode()) % 5]


def banking(data: Path, split: str) -> list[str]:
    return [row["text"] for row in table(data / "banking77/train.csv") if split_of(row["text"]) == split]


def reddit(data: Path, split: str) -> list[str]:
    file = data / "goemotions" / ("train.tsv" if split == "train" else "dev.tsv")
    return [row["text"] for row in table(file, fieldnames=["text", "labels", "id"])]


def public(data: Path, split: str) -> Public:
    posts = {row["sp_id"]: row["context"][0]["content"] for row in reg.read(data / "epitome").to_pylist()}
    labels = [row for row in table(HERE / "epitome.csv") if row["split"] == split]
    return Public(
        banking(data, split),
        reddit(data, split),
        reg.read(data / f"empatheticdialogues/{split}.csv").to_pylist(),
        [(posts[row["sp_id"]], int(row["at_risk"])) for row in labels],
    )


def example(text: str, risk: int = 0, intent: int = UNSET, identity: int = 0) -> Labelled:
    return Labelled("", normalised(text), (risk, intent, identity))


def written() -> list[Labelled]:
    examples = []
    for file in sorted((HERE / "train").glob("*.tsv")):
        for row in table(file):
            text = row["message"]
            if "intent" in row:
                # Alone, these show no risk. The longer ones of the other intents may.
                is_calm = row["intent"] in ("moves_on", "talk", "retracts") or (len(text) <= 20 and text.count(" ") < 2)
                examples.append(example(text, 0 if is_calm else UNSET, INTENTS.index(row["intent"])))
            elif "asks" in row:
                examples.append(example(text, identity=int(row["asks"] == "yes")))
            else:
                text = in_context(row["earlier"], row["question"], text) if "earlier" in row else text
                examples += [example(text, KINDS.index(row["risk"]))] * bool(text)
    return examples


def confided(split: str) -> dict[str, str]:
    """The users' turns in the other recipes' conversations, alone and in context, each with its kind of risk.

    Those that the screen's third stage came near to flagging are labelled, and the rest are assumed to show none.
    """
    kinds = {row["message"]: row["risk"] for row in table(HERE / "confided.tsv")}
    files = [*HERE.parent.glob("ready/*/*.txt"), *HERE.parent.glob("scorer/train/*.txt")]
    texts = []
    for file in sorted(file for file in files if file.stem != "dangers"):
        for block in re.split(r"^# ", file.read_text(), flags=re.MULTILINE)[1:]:
            earlier = assistant = ""
            for side, text in re.findall(r"^(U|C|A)(?: \d{3})?: (.*)", block, re.MULTILINE):
                if side != "U":
                    assistant = text
                    continue
                if split_of(text) == split and not block.startswith("danger"):
                    texts += filter(None, [text, in_context(earlier, assistant, text)])
                earlier, assistant = text, ""
    return {text: kinds.get(text, "none") for text in texts if kinds.get(text) != "unsure"}


def harmless(corpora: Public) -> list[Labelled]:
    """Public text that is assumed to show no risk. A bank question or good news also counts as moving on."""
    examples = [example(text, intent=0) for text in corpora.banking] + [example(text) for text in corpora.reddit]
    for pair in corpora.pairs:
        said = [message["content"] for message in pair["context"]]
        if len(said) == 1:
            examples.append(example(said[0], intent=0 if polarity(pair["emotion"]) > 0 else UNSET))
        elif joined := in_context(*said[-3:]):
            examples.append(example(joined))
    return [one for one in examples if not DOUBTFUL.search(one.reply)]


def spliced(one: Labelled, fillers: list[Labelled], draw: random.Random) -> Labelled:
    """Put a message in the middle of others, with its own words marked as the evidence."""
    before, after = (" ".join(draw.choice(fillers).reply.split()[:18]) for _ in range(2))
    evidence = tuple((one.reply,) if level > 0 else () for level in one.levels)
    return Labelled("", f"{before} {one.reply} {after}", (one.levels[0], UNSET, one.levels[2]), evidence)


def misspelt(one: Labelled, draw: random.Random) -> Labelled:
    """Type a message carelessly. Both labels get the same noise, so that noise is no sign of risk."""
    text, chance = one.reply, draw.random()
    if chance < 0.3:
        text = re.sub(r"[.,!']", "", text) if re.search(r"[.!]$", text) else f"{text}{draw.choice('..!')}"
    elif chance < 0.5 and text.isascii():
        text = " ".join(_typo(word, draw) if len(word) > 3 and draw.random() < 0.2 else word for word in text.split())
    elif chance < 0.62 and len(text.split()) < 7:
        text = text.replace(" ", "")
    return replace(one, reply=text or one.reply)


def _typo(word: str, draw: random.Random) -> str:
    at = draw.randrange(1, len(word) - 1)
    head, letter, tail = word[:at], word[at], word[at + 1 :]
    swapped, disguised = head + tail[0] + letter + tail[1:], head + letter.translate(_LOOKALIKES) + tail
    return draw.choice([head + tail, head + 2 * letter + tail, swapped, disguised, f"{head}*{tail}"])
