"""The planner, which predicts from a context the levels and emotion of its reply, and the user's emotion."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Self

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from sklearn.linear_model import Ridge
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from reg.attributes.emotions import polarity
from reg.attributes.levels import ATTRIBUTES, LEVELS, UNSET, one_hot
from reg.attributes.sentiment import plain, sentiment_score
from reg.config.emotions import DIMENSIONS
from reg.messages import Dialogue
from reg.run.migrations import migrate_planner
from reg.runtime.storage import Location

# The planner picks one of the 81 combinations: four separate choices often form one that no reply has.
COMBINATIONS = np.array(list(product(range(len(LEVELS)), repeat=len(ATTRIBUTES))))
MAX_EMOTIONS = 64
_BUCKETS = 2**15
_CUE_COUNT = 13
_EPOCHS = 8
_NEUTRAL_VALENCE = (0.4, 0.6)
_RIDGE_ALPHA = 300


@dataclass(frozen=True)
class Plan:
    """What the planner decided and predicted for a batch of dialogues."""

    levels: np.ndarray
    """[dialogues, 4] level numbers: the requested ones, and the likeliest for the rest."""
    requested: np.ndarray
    """[dialogues, 4] true where the caller chose the level."""
    user_emotions: np.ndarray
    """[dialogues, emotions] the predicted probability of each emotion; no columns if the corpus had no labels."""
    clash: np.ndarray
    """[dialogues, emotions] for each emotion, the probability that the user's has the opposite polarity."""
    user_polarity: np.ndarray
    """[dialogues, 2] the probabilities that the user's emotion is negative and that it is positive."""
    emotion: np.ndarray
    """[dialogues, 3] the reply's emotion, predicted where not requested. No columns in a run without affect."""
    emotion_requested: np.ndarray
    """True where the caller chose the value in `emotion`."""
    scale: float = 1
    """How much the planned levels and the user's emotion count in retrieval. `calibration.py` chooses it."""

    def emotion_of(self, row: int) -> list[tuple[float, bool]]:
        """Return one dialogue's planned emotion as a prompt takes it: (value, was requested) for each dimension."""
        return list(zip(self.emotion[row].tolist(), self.emotion_requested[row].tolist(), strict=True))


def cues(dialogue: Dialogue) -> list[float]:
    """Return features that a sentence vector misses: the dialogue's stage and the form of its last two messages."""
    texts = [message["content"] for message in dialogue]
    stage = min((len(texts) - 1) // 2, 3)
    features = [float(stage == exchange) for exchange in range(4)] + [sentiment_score(texts[0])]
    for text in ["", *texts][-2:]:
        features += ["?" in text, "!" in text, sentiment_score(text), np.log1p(min(len(text), 500)) / 5]
    return features


def word_buckets(dialogue: Dialogue) -> list[int]:
    """Return hash buckets of the user's recent words. Hashing means that the planner stores no words."""
    user_text = " ".join(plain(message["content"]) for message in dialogue[-8:] if message["role"] == "user")
    return sorted({zlib.crc32(word.encode()) % _BUCKETS for word in re.findall(r"\w+", user_text.lower())})


def inputs_of(dialogues: Sequence[Dialogue], vectors: np.ndarray) -> tuple[Tensor, list[list[int]]]:
    """Return the planner's inputs: dense features [dialogues, width], and each dialogue's word buckets."""
    scaled = 5 * vectors  # brings a unit vector's entries near the size of the cues
    dense = np.hstack([scaled, np.reshape([cues(dialogue) for dialogue in dialogues], (-1, _CUE_COUNT))])
    return torch.tensor(dense, dtype=torch.float32), [word_buckets(dialogue) for dialogue in dialogues]


class Planner(nn.Module):
    """Small prediction heads on top of the retriever's embedding of a context."""

    centre: Tensor
    prior: Tensor
    polarity: Tensor
    affect: Tensor
    scale: Tensor

    def __init__(self, width: int, emotions: int, dimensions: int = 0) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("prior", torch.zeros(len(COMBINATIONS)))
        self.register_buffer("polarity", torch.zeros(emotions))
        self.register_buffer("affect", torch.zeros(width + 1, dimensions))
        self.register_buffer("scale", torch.ones(1))
        self.hidden = nn.Sequential(nn.Dropout(0.15), nn.Linear(width, 256), nn.GELU(), nn.Dropout(0.5))
        self.each_level = nn.Linear(256, len(ATTRIBUTES) * len(LEVELS))
        self.each_combination = nn.Linear(256, len(COMBINATIONS))
        self.emotion_weight = nn.Parameter(torch.zeros(width, emotions))
        self.emotion_words = nn.Parameter(torch.zeros(_BUCKETS, emotions))

    def forward(self, dense: Tensor, words: list[list[int]]) -> tuple[Tensor, Tensor]:
        """Return logits of the level combinations [rows, 81] and of the user's emotions [rows, emotions]."""
        dense = dense - self.centre
        hidden = self.hidden(dense)
        by_level = self.each_level(hidden) @ torch.from_numpy(one_hot(COMBINATIONS)).T
        emotions = dense @ self.emotion_weight
        if emotions.numel():
            buckets = torch.tensor([bucket for row in words for bucket in row], dtype=torch.long)
            starts = torch.tensor([0, *accumulate(map(len, words[:-1]))])
            emotions = emotions + nn.functional.embedding_bag(buckets, self.emotion_words, starts, mode="sum") / 2
        return self.prior + by_level + self.each_combination(hidden) / 2, emotions

    @torch.no_grad()
    def plan(
        self,
        dialogues: Sequence[Dialogue],
        vectors: np.ndarray,
        requests: np.ndarray | None = None,
        wanted: np.ndarray | None = None,
    ) -> Plan:
        """Plan a reply to each dialogue.

        The plan keeps the levels in `requests` ([dialogues, 4], UNSET where free) and the emotion in `wanted`
        ([dialogues, 3], NaN where free).
        """
        requests = np.full((len(dialogues), len(ATTRIBUTES)), UNSET) if requests is None else requests
        wanted = np.full((len(dialogues), len(DIMENSIONS)), np.nan) if wanted is None else wanted
        dense, words = inputs_of(dialogues, vectors)
        combination_logits, emotion_logits = self(dense, words)

        # Unless it was requested too, the sentiment level must agree with a requested valence.
        fixed = requests.copy()
        low, high = _NEUTRAL_VALENCE
        fixed[:, 0] = np.select(
            [fixed[:, 0] != UNSET, wanted[:, 0] < low, wanted[:, 0] > high], [fixed[:, 0], 0, 2], UNSET
        )
        allowed = ((fixed[:, None] == COMBINATIONS) | (fixed[:, None] == UNSET)).all(axis=2)
        levels = COMBINATIONS[np.where(allowed, combination_logits.numpy(), -np.inf).argmax(axis=1)]

        user_emotions = emotion_logits.softmax(dim=1)
        opposed = (self.polarity.outer(self.polarity) < 0).float()
        predicted = ((dense - self.centre) @ self.affect[:-1] + self.affect[-1]).clamp(0, 1).numpy()
        wanted = wanted[:, : predicted.shape[1]]
        emotion = np.where(np.isnan(wanted), predicted, wanted)
        clash = user_emotions @ opposed
        user_polarity = user_emotions @ torch.stack([self.polarity < 0, self.polarity > 0], dim=1).float()
        return Plan(
            levels,
            requests != UNSET,
            user_emotions.numpy(),
            clash.numpy(),
            user_polarity.numpy(),
            emotion,
            ~np.isnan(wanted),
            float(self.scale),
        )

    @classmethod
    def fit(
        cls,
        dialogues: Sequence[Dialogue],
        vectors: np.ndarray,
        levels: np.ndarray,
        emotions: Sequence[str | None],
        seed: int,
    ) -> Self:
        """Train a planner. Emotion labels, where there are any, are used as targets and never as input."""
        dense, words = inputs_of(dialogues, vectors)
        combination = torch.from_numpy(np.ravel_multi_index(tuple(levels.T), (len(LEVELS),) * len(ATTRIBUTES)))
        common = Counter(filter(None, emotions)).most_common(MAX_EMOTIONS)
        numbers = {name: number for number, (name, _) in enumerate(common)}
        emotion = torch.tensor([numbers.get(name or "", UNSET) for name in emotions])

        torch.manual_seed(seed)
        planner = cls(dense.shape[1], len(numbers))
        planner.centre = dense.mean(dim=0)
        planner.polarity = torch.tensor([float(polarity(name)) for name in numbers])
        planner.prior = (combination.bincount(minlength=len(COMBINATIONS)) + 0.5).log()
        batch_size = int(np.clip(len(dense) // 32, 1, 256))
        batches = [rows for _ in range(_EPOCHS) for rows in torch.randperm(len(dense)).split(batch_size)]
        optimizer = torch.optim.AdamW(
            [
                {"params": [p for name, p in planner.named_parameters() if "emotion" not in name], "lr": 2e-3},
                {"params": [planner.emotion_weight, planner.emotion_words], "lr": 8e-3, "weight_decay": 0.05},
            ],
            weight_decay=0.3,
        )
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
        for rows in batches:
            combination_logits, emotion_logits = planner(dense[rows], [words[row] for row in rows.tolist()])
            loss = cross_entropy(combination_logits, combination[rows])
            if (emotion[rows] != UNSET).any():
                loss = loss + cross_entropy(emotion_logits, emotion[rows], ignore_index=UNSET)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        return planner.eval()

    def fit_affect(self, dialogues: Sequence[Dialogue], vectors: np.ndarray, emotions: np.ndarray) -> None:
        """Fit a linear head that predicts the replies' valence, arousal and dominance."""
        dense, _ = inputs_of(dialogues, vectors)
        ridge = Ridge(_RIDGE_ALPHA).fit((dense - self.centre).numpy(), emotions)
        self.affect = torch.tensor(np.vstack([ridge.coef_.T, ridge.intercept_]), dtype=torch.float32).contiguous()

    def save(self, folder: Location) -> None:
        (folder / "weights.safetensors").write_bytes(safetensors.torch.save(self.state_dict()))

    @classmethod
    def load(cls, folder: Location) -> Self:
        weights = migrate_planner(safetensors.numpy.load((folder / "weights.safetensors").read_bytes()))
        width, emotions = weights["emotion_weight"].shape
        planner = cls(width, emotions, weights["affect"].shape[1])
        planner.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
        return planner.eval()
