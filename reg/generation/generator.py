"""The generator: a Hugging Face encoder-decoder whose vocabulary holds the prompt's control tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from ctranslate2.converters.transformers import _MODEL_LOADERS as CONVERTIBLE
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.activations import NewGELUActivation

from reg.generation.prompt import CONTROL_TOKENS
from reg.pretrained import loading, model_and_tokenizer
from reg.storage import Location

IGNORED = -100

# A control token starts out meaning these words. Those without an entry start at random.
_MEANINGS = {
    "<sentiment=low>": "negative sad terrible",
    "<sentiment=mid>": "neutral",
    "<sentiment=high>": "positive happy great",
    "<emotional_presence=mid>": "hope luck",
    "<emotional_presence=high>": "sorry sympathy",
    "<interpretation=mid>": "understand",
    "<interpretation=high>": "myself experience",
    "<exploration=mid>": "why",
    "<exploration=high>": "ask question",
    "<exemplar>": "Example",
    "<user>": "Friend",
    "<assistant>": "Me",
}


class Generator(nn.Module):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model, self.tokenizer = model, tokenizer
        for module in model.modules():
            if isinstance(getattr(module, "act", None), NewGELUActivation):
                module.act = nn.GELU("tanh")  # the same function, in one kernel instead of eight
        self.eval()  # training too runs without dropout: it is faster, and makes a step the same on any worker

    @classmethod
    def pretrained(cls, key: str, name: str, seed: int) -> Self:
        with loading(key, name, "an encoder-decoder model such as google/flan-t5-small"):
            config = AutoConfig.from_pretrained(name)
            if not config.is_encoder_decoder or type(config).__name__ not in CONVERTIBLE:
                raise ValueError(f"REG cannot decode with a {config.model_type} model")
            model, tokenizer = model_and_tokenizer(AutoModelForSeq2SeqLM, name)
        if getattr(model.config, "decoder_start_token_id", None) is None:
            model.config.decoder_start_token_id = tokenizer.pad_token_id
        torch.manual_seed(seed)
        _add_control_tokens(model, tokenizer)
        # A model tuned for another task brings that task's beams, lengths and forced tokens.
        kept = {
            name: getattr(model.config, name) for name in ("decoder_start_token_id", "eos_token_id", "pad_token_id")
        }
        model.generation_config = type(model.generation_config)(**kept)
        return cls(model, tokenizer)

    @classmethod
    def load(cls, folder: Location) -> Self:
        with folder.downloaded() as path:
            model = AutoModelForSeq2SeqLM.from_pretrained(path, use_safetensors=True, attn_implementation="eager")
            return cls(model, AutoTokenizer.from_pretrained(path))

    def save(self, path: Path) -> None:
        self.model.save_pretrained(path)
        self.tokenizer.save_pretrained(path)

    def inputs(self, sources: Sequence[list[int]]) -> dict[str, Tensor]:
        return {
            "input_ids": self._padded(sources, self.tokenizer.pad_token_id),
            "attention_mask": self._padded([[1] * len(source) for source in sources], 0),
        }

    def forward(self, sources: Sequence[list[int]], targets: Sequence[list[int]]) -> Tensor:
        """[examples] the negative log-likelihood of each target, summed over its tokens."""
        labels = self._padded(targets, IGNORED)
        shifted = self._padded(
            [[self.model.config.decoder_start_token_id, *target[:-1]] for target in targets],
            self.tokenizer.pad_token_id,
        )
        logits = self.model(**self.inputs(sources), decoder_input_ids=shifted, use_cache=False).logits
        return sequence_loss(logits, labels)

    def _padded(self, rows: Sequence[list[int]], padding: int) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], True, padding).to(self.model.device)


def sequence_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """logits [examples, tokens, vocabulary] and labels [examples, tokens] to summed cross-entropy [examples]."""
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED, reduction="none")
    return losses.view_as(labels).sum(dim=1)


def load_tokenizer(folder: Location) -> Any:
    with folder.downloaded() as path:
        return AutoTokenizer.from_pretrained(path)


@torch.no_grad()
def _add_control_tokens(model: Any, tokenizer: Any) -> None:
    words = len(tokenizer)
    new = [token for token in CONTROL_TOKENS if token not in tokenizer.get_vocab()]
    tokenizer.add_tokens(new, special_tokens=True)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        _grow_vocabulary(model, len(tokenizer))
    table = model.get_input_embeddings().weight
    typical_norm = table[:words].norm(dim=1).median()
    for token in new:
        meaning = tokenizer.encode(_MEANINGS.get(token, ""), add_special_tokens=False)
        known = [number for number in meaning if number != tokenizer.unk_token_id]
        vector = table[known].mean(dim=0) if known else torch.randn(table.shape[1])
        table[tokenizer.convert_tokens_to_ids(token)] = typical_norm * vector / vector.norm()


def _grow_vocabulary(model: Any, size: int) -> None:
    """Resizing ties the output matrix to the input one, which destroys a model that has one of its own."""
    output = model.get_output_embeddings().weight
    own = None if output is model.get_input_embeddings().weight else output.detach().clone()
    model.resize_token_embeddings(size, mean_resizing=False)
    if own is not None:
        model.get_output_embeddings().weight = nn.Parameter(nn.functional.pad(own, (0, 0, 0, size - len(own))))
