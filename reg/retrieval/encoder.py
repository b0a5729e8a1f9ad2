"""The retriever's trained part: a sentence encoder, and its learned preference among levels."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from reg.attributes.levels import ATTRIBUTES, LEVELS
from reg.config.training import Precision
from reg.messages import Dialogue
from reg.retrieval.pooling import Pooling
from reg.runtime.pretrained import autocast, loading, model_and_tokenizer, quiet_transformers
from reg.runtime.storage import Location

_PREFERENCE_FILE = "preference.safetensors"
_CHARACTERS_PER_TOKEN = 16
_BATCH_SIZE = 64


class Encoder(nn.Module):
    """Embeds dialogues, and predicts from each embedding a preference for the exemplars' levels."""

    def __init__(self, model: Any, tokenizer: Any, pooling: Pooling) -> None:
        super().__init__()
        self.pooling = pooling
        self.model = model
        self.tokenizer = tokenizer
        self.tokenizer.truncation_side = "left"
        self.preference = nn.Linear(model.config.hidden_size, len(ATTRIBUTES) * len(LEVELS), bias=False)
        nn.init.zeros_(self.preference.weight)
        self._int8: Any = None
        self.eval()

    @classmethod
    def pretrained(cls, name: str, context_tokens: int, key: str = "retriever.model") -> Self:
        with loading(key, name, "a BERT-like sentence encoder"):
            model, tokenizer = model_and_tokenizer(AutoModel, name)
            if model.config.is_encoder_decoder:
                raise ValueError(f"it is a {model.config.model_type} model")
            pooling = Pooling.of_model(name)
        positions = getattr(model.config, "max_position_embeddings", context_tokens + 2) - 2
        tokenizer.model_max_length = min(context_tokens, positions)
        return cls(model, tokenizer, pooling)

    @classmethod
    def load(cls, folder: Location, int8: bool = False) -> Self:
        """Load a saved encoder.

        With `int8`, a mean-pooled BERT embeds on the CPU with CTranslate2. That is four times as fast, and its vectors
        have a cosine similarity of 0.997 with the exact ones.
        """
        with folder.downloaded() as path, quiet_transformers():
            encoder = cls(
                AutoModel.from_pretrained(path, use_safetensors=True),
                AutoTokenizer.from_pretrained(path),
                Pooling.load(path),
            )
            encoder.preference.load_state_dict(safetensors.torch.load_file(path / _PREFERENCE_FILE))
            return encoder.in_int8(path) if int8 else encoder

    def in_int8(self, path: Path) -> Self:
        """Embed with CTranslate2 from now on, if it can run this model, which is saved at `path`."""
        if (
            self.model.config.model_type == "bert"
            and self.model.config.hidden_act == "gelu"
            and self.pooling.mode == "mean"
        ):
            self._int8 = _int8_encoder(path)
        return self

    def save(self, path: Path) -> None:
        self.model.save_pretrained(path)
        self.tokenizer.save_pretrained(path)
        self.pooling.save(path)
        safetensors.torch.save_file(self.preference.state_dict(), path / _PREFERENCE_FILE)

    def tokenize(self, dialogues: Sequence[Dialogue], as_documents: bool = False) -> list[list[int]]:
        """Return the token ids of each dialogue's joined messages. A long dialogue loses its start."""
        max_characters = _CHARACTERS_PER_TOKEN * self.tokenizer.model_max_length
        texts = [" ".join(message["content"] for message in dialogue)[-max_characters:] for dialogue in dialogues]
        prompt = self.tokenizer.encode(
            (self.pooling.document_prompt if as_documents else self.pooling.prompt).rstrip(), add_special_tokens=False
        )
        room = self.tokenizer.model_max_length - len(prompt)
        rows = self.tokenizer(texts, truncation=True, max_length=room, split_special_tokens=True)["input_ids"]
        start = int(bool(rows) and rows[0][0] in (self.tokenizer.cls_token_id, self.tokenizer.bos_token_id))
        return [[*row[:start], *prompt, *row[start:]] for row in rows]

    def forward(self, tokens: Sequence[list[int]]) -> Tensor:
        """Return unit vectors [dialogues, width]."""
        batch = self.tokenizer.pad({"input_ids": list(tokens)}, return_tensors="pt").to(self.model.device)
        states = self.model(**batch).last_hidden_state.float()
        return nn.functional.normalize(self.pooling(states, batch["attention_mask"]))

    @torch.no_grad()
    def embed(
        self, dialogues: Sequence[Dialogue], precision: Precision = "fp32", as_documents: bool = False
    ) -> np.ndarray:
        """Return unit vectors [dialogues, width] as an array, without gradients."""
        tokens = self.tokenize(dialogues, as_documents)
        if self._int8:  # Embedding dialogues singly is no slower than batching, since nothing is padded.
            states = (np.asarray(self._int8.forward_batch([row]).last_hidden_state) for row in tokens)
            sums = np.concatenate([token_states.sum(axis=1) for token_states in states])
            return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        order = np.argsort([len(row) for row in tokens], kind="stable")
        vectors = np.empty((len(tokens), self.preference.in_features), dtype=np.float32)
        with autocast(self.model.device, precision):
            for rows in np.split(order, range(_BATCH_SIZE, len(order), _BATCH_SIZE)):
                vectors[rows] = self([tokens[row] for row in rows]).float().cpu().numpy()
        return vectors

    def embed_texts(self, texts: Sequence[str], as_documents: bool = False) -> np.ndarray:
        return self.embed([[{"role": "assistant", "content": text}] for text in texts], as_documents=as_documents)

    def query(self, vectors: Tensor, steering: Tensor) -> Tensor:
        """Return the queries for the index [rows, width + 12 + emotions], in the same layout as `scoring.keys`."""
        with torch.autocast(vectors.device.type, enabled=False):
            preference = self.preference(vectors)
        padding = steering.shape[1] - preference.shape[1]
        return torch.cat([vectors, steering + nn.functional.pad(preference, (0, padding))], dim=1)


def _int8_encoder(path: Path) -> Any:
    """Convert the model saved at `path` to a CTranslate2 encoder that runs in int8."""
    import ctranslate2

    with tempfile.TemporaryDirectory() as scratch:
        folder = ctranslate2.converters.TransformersConverter(str(path)).convert(f"{scratch}/model")
        return ctranslate2.Encoder(folder, compute_type="int8", intra_threads=torch.get_num_threads())
