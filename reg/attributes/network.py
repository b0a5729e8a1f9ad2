"""The tagger's network: a small BERT over the reply, with early exits for speed.

At each exit, every token gets a salience and level logits for each attribute, and the reply's logits are their
mean weighted by salience. So one sentence can earn a level however long the reply is, as it can with a human rater.
"""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import safetensors.numpy
from scipy.special import log_softmax, softmax
from threadpoolctl import threadpool_limits
from tokenizers import Tokenizer

from reg.attributes.sentiment import MAX_CHARACTERS, plain
from reg.runtime.storage import Location

HEAD_TOKENS, TAIL_TOKENS = 88, 40
"""The network reads only the start of a longer reply and its end, where a closing question would be."""
_BATCH_TOKENS = 384
_MIN_PARALLEL_BATCHES, _BATCHES_AHEAD = 4, 64
_NEAR_BEST = 3
"""A word is salient if its logit is positive, or is within this of the most salient word's."""
_BRIDGED_CHARACTERS = 5


def readable(reply: str) -> str:
    """Return the normalised text that the network reads. A very long reply loses its middle."""
    if len(reply) <= MAX_CHARACTERS:
        return plain(reply)
    return plain(f"{reply[: MAX_CHARACTERS // 2]} {reply[1 - MAX_CHARACTERS // 2 :]}")


def cut(tokens: list[Any]) -> list[Any]:
    """Return the tokens, without the middle ones if there are too many."""
    return tokens if len(tokens) <= HEAD_TOKENS + TAIL_TOKENS else tokens[:HEAD_TOKENS] + tokens[-TAIL_TOKENS:]


@dataclass(frozen=True)
class Network:
    """A network as stored: int8 matrices with a scale for each row, under the names that transformers gives them."""

    config: dict[str, Any]
    """BertConfig's arguments, `exits` (the depths that have a head), and the numbers of `attributes` and `levels`."""
    weights: Mapping[str, np.ndarray]
    tokenizer: Tokenizer

    def __post_init__(self) -> None:
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.tokenizer.encode_special_tokens = True  # so that a typed [SEP] stays text

    @classmethod
    def of(cls, config: dict[str, Any], weights: Mapping[str, np.ndarray], tokenizer: Tokenizer) -> Self:
        """Build a network from float weights, quantising the encoder's matrices and the word embeddings to int8."""
        stored = dict(weights)
        for name, matrix in weights.items():
            if matrix.ndim == 2 and (name.startswith("bert.encoder.") or "word_embeddings" in name):
                scale = 127 / np.abs(matrix).max(axis=1).clip(1e-8)
                stored |= {name: np.rint(matrix * scale[:, None]).astype(np.int8), f"{name}_scale": scale}
        return cls(config, stored, tokenizer)

    @classmethod
    def load(cls, folder: Location) -> Self:
        tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
        weights = safetensors.numpy.load((folder / "network.safetensors").read_bytes())
        return cls((folder / "network.json").read_json(), weights, tokenizer)

    def files(self) -> dict[str, bytes]:
        """Return the contents of the network's files, by file name."""
        return {
            "network.json": json.dumps(self.config, indent=1).encode(),
            "network.safetensors": safetensors.numpy.save(dict(self.weights)),
            "tokenizer.json": self.tokenizer.to_str().encode(),
        }

    def save(self, folder: Location) -> None:
        for name, data in self.files().items():
            (folder / name).write_bytes(data)

    def up_to(self, depth: int) -> Self:
        """Return the network without the layers and heads beyond the exit at `depth`."""

        def is_needed(name: str) -> bool:
            match name.split("."):
                case ["bert", "encoder", "layer", number, *_]:
                    return int(number) < depth
                case ["heads", number, _]:
                    return int(number) <= depth
            return True

        exits = [exit_depth for exit_depth in self.config["exits"] if exit_depth <= depth]
        config = self.config | {"num_hidden_layers": depth, "exits": exits}
        weights = {name: value for name, value in self.weights.items() if is_needed(name)}
        return type(self)(config, weights, self.tokenizer)

    def matrix(self, name: str) -> np.ndarray:
        """Return the named weights as floats, dequantised if they are stored in int8."""
        scale = self.weights.get(f"{name}_scale")
        return self.weights[name] if scale is None else self.weights[name] / scale[:, None]

    def tokenize(self, replies: Sequence[str]) -> list[list[int]]:
        return [cut(row.ids) for row in self.tokenizer.encode_batch_fast([readable(reply) for reply in replies])]


class CpuNetwork:
    """Runs a network in int8 with CTranslate2, at about twice the speed of torch in bf16."""

    def __init__(self, network: Network, threads: int) -> None:
        import ctranslate2

        self._network = network
        head = f"heads.{network.config['exits'][-1]}"
        self._weight = network.weights[f"{head}.weight"].T.copy()
        self._bias = network.weights[f"{head}.bias"]
        # CTranslate2 sets OpenMP's limit for the thread that loads a model, which would leave torch one core too.
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as loader:
            _ctranslate2_spec(network).save(folder)
            self._encoder = loader.submit(ctranslate2.Encoder, folder, inter_threads=threads, intra_threads=1).result()
        self._threads = threads

    def __call__(self, replies: Sequence[str]) -> np.ndarray:
        """Return log-probabilities [replies, attributes, levels]."""
        return self.classify(self._network.tokenize(replies))

    def classify(self, texts: Sequence[list[int]]) -> np.ndarray:
        """Return log-probabilities [texts, attributes, levels] for tokenised texts."""
        attributes = self._network.config["attributes"]
        levels = self._network.config["levels"]
        logits = np.empty((len(texts), attributes, levels), np.float32)
        for rows, outputs in self.token_outputs(texts):
            outputs = outputs.reshape(len(rows), -1, attributes, 1 + levels)
            logits[rows] = (softmax(outputs[..., :1], axis=1) * outputs[..., 1:]).sum(axis=1)
        return np.asarray(log_softmax(logits, axis=2))

    def salient_phrases(self, reply: str) -> list[list[str]]:
        """Return, for each attribute, the runs of the reply's words that the network takes for its rationale."""
        text = readable(reply)
        tokens = self._network.tokenizer.encode(text)
        words = cut(tokens.word_ids)
        [(_, outputs)] = self.token_outputs([cut(tokens.ids)])
        saliences = outputs.reshape(len(words), self._network.config["attributes"], -1)[..., 0]
        shown = reply if len(reply) == len(text) else text  # as it was typed, with its own quotation marks
        word_spans = {word: span for word in words if word is not None and (span := tokens.word_to_chars(word))}
        phrases = []
        for salience in saliences.T:
            by_word = [(word, value) for word, value in zip(words, salience, strict=True) if word is not None]
            least = min(max((value for _, value in by_word), default=0) - _NEAR_BEST, 0)
            spans: list[list[int]] = []
            for start, end in sorted({word_spans[word] for word, value in by_word if value >= least}):
                if spans and start - spans[-1][1] <= _BRIDGED_CHARACTERS:
                    spans[-1][1] = end
                else:
                    spans.append([start, end])
            phrases.append([phrase for start, end in spans if (phrase := shown[start:end].lstrip(".,;:!? \n"))])
        return phrases

    def token_outputs(self, texts: Sequence[list[int]]) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yield batches: the texts' positions, and the head's outputs [texts, tokens, outputs].

        A batch holds texts of one length. It needs no padding, so a text's result does not depend on its neighbours.
        """
        by_length: dict[int, list[int]] = {}
        for position, tokens in enumerate(texts):
            by_length.setdefault(len(tokens), []).append(position)
        batches = [
            positions[start : start + _BATCH_TOKENS // length]
            for length, positions in by_length.items()
            for start in range(0, len(positions), _BATCH_TOKENS // length)
        ]

        def run(rows: list[int]) -> tuple[list[int], np.ndarray]:
            states = np.asarray(self._encoder.forward_batch([texts[row] for row in rows]).last_hidden_state)
            return rows, states @ self._weight + self._bias

        if self._threads == 1 or len(batches) < _MIN_PARALLEL_BATCHES:
            yield from map(run, batches)
            return
        # The matrices are too small to share among threads, so each thread takes whole batches.
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(self._threads) as pool:
            for start in range(0, len(batches), _BATCHES_AHEAD):
                yield from pool.map(run, batches[start : start + _BATCHES_AHEAD])


def windows(length: int, size: int, stride: int) -> list[slice]:
    """Return overlapping slices that cover a sequence. All have the full size, unless the sequence is shorter."""
    last = max(length - size, 0)
    return [slice(start, start + size) for start in (*range(0, last, stride), last)]


def _ctranslate2_spec(network: Network) -> Any:
    """Return the CTranslate2 model specification of the network's encoder, with its weights."""
    from ctranslate2 import specs

    config = network.config
    weights = network.weights
    encoder = specs.TransformerEncoderSpec(
        config["num_hidden_layers"],
        config["num_attention_heads"],
        pre_norm=False,
        activation=specs.Activation.GELU,
        layernorm_embedding=True,
    )

    def linear(spec: Any, *names: str) -> None:
        for part in ("weight", "weight_scale", "bias"):
            setattr(spec, part, np.concatenate([weights[f"{name}.{part}"] for name in names]))

    def norm(spec: Any, name: str) -> None:
        spec.gamma = weights[f"{name}.LayerNorm.weight"]
        spec.beta = weights[f"{name}.LayerNorm.bias"]

    words, positions, token_types = (
        f"bert.embeddings.{name}_embeddings.weight" for name in ("word", "position", "token_type")
    )
    encoder.scale_embeddings = False
    encoder.embeddings[0].weight = weights[words]
    encoder.embeddings[0].weight_scale = weights[f"{words}_scale"]
    encoder.position_encodings.encodings = weights[positions] + weights[token_types][0]
    norm(encoder.layernorm_embedding, "bert.embeddings")
    for number, layer in enumerate(encoder.layer):
        name = f"bert.encoder.layer.{number}"
        linear(layer.self_attention.linear[0], *(f"{name}.attention.self.{part}" for part in ("query", "key", "value")))
        linear(layer.self_attention.linear[1], f"{name}.attention.output.dense")
        norm(layer.self_attention.layer_norm, f"{name}.attention.output")
        linear(layer.ffn.linear_0, f"{name}.intermediate.dense")
        linear(layer.ffn.linear_1, f"{name}.output.dense")
        norm(layer.ffn.layer_norm, f"{name}.output")

    model = specs.TransformerEncoderModelSpec(encoder)
    model.config.layer_norm_epsilon = config["layer_norm_eps"]
    model.register_vocabulary([str(number) for number in range(len(weights[words]))])
    model.validate()
    return model
