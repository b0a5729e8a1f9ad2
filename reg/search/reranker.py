"""A cross-encoder, which reads a question and a passage together and says how well the one answers the other."""

import tempfile
from collections.abc import Sequence

import ctranslate2
import numpy as np
from scipy.special import expit
from transformers import AutoModelForSequenceClassification

from reg.runtime.hub import HubModel
from reg.runtime.pretrained import loading, model_and_tokenizer
from reg.runtime.workers import thread_limit

_MAX_TOKENS = 192


class Reranker:
    """Runs a BERT cross-encoder in int8 on the CPU."""

    def __init__(self, name: str) -> None:
        folder = HubModel(name).download()
        with loading("search.reranker", name, "a BERT cross-encoder"), tempfile.TemporaryDirectory() as scratch:
            model, self._tokenizer = model_and_tokenizer(AutoModelForSequenceClassification, folder)
            if model.config.model_type != "bert" or model.config.num_labels != 1:
                raise ValueError("it is no BERT with one output")
            self._weights = model.classifier.weight.detach().numpy()[0].copy()
            self._bias = model.classifier.bias.item()
            converted = ctranslate2.converters.TransformersConverter(folder).convert(f"{scratch}/model")
            self._encoder = ctranslate2.Encoder(converted, compute_type="int8", intra_threads=thread_limit())

    def __call__(self, question: str, passages: Sequence[str]) -> np.ndarray:
        """Return each passage's relevance, from 0 to 1."""
        pairs = self._tokenizer(
            [question] * len(passages),
            list(passages),
            truncation=True,
            max_length=_MAX_TOKENS,
            split_special_tokens=True,
        )
        # One at a time is no slower than a batch, since nothing is padded.
        pooled = [
            np.asarray(self._encoder.forward_batch([tokens], token_type_ids=[types]).pooler_output)[0]
            for tokens, types in zip(pairs["input_ids"], pairs["token_type_ids"], strict=True)
        ]
        return np.asarray(expit(np.array(pooled) @ self._weights + self._bias))
