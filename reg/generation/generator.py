"""The generator: a Hugging Face encoder-decoder model, or a decoder-only chat model."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

import torch
from ctranslate2.converters import TransformersConverter
from jinja2 import TemplateError
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig
from transformers.activations import NewGELUActivation
from transformers.modeling_outputs import BaseModelOutput

from reg.config.training import READY, Prompt
from reg.generation import architectures  # noqa: F401
from reg.generation.chat_prompt import ChatPrompts
from reg.generation.prompt import PromptBuilder, TokenPrompts
from reg.generation.vocabulary import add_control_tokens
from reg.runtime.hub import READY_BASE, HubModel
from reg.runtime.pretrained import loading, model_and_tokenizer, quiet_transformers
from reg.runtime.storage import Location

IGNORED = -100
_BASE = "base.json"
"""In a generator's folder that holds no weights, this names the model that does. In format 6, an adapter may lie
beside it."""


class Generator(nn.Module):
    """A language model and its tokenizer, with one interface for encoder-decoder and chat models."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model = model
        self.tokenizer = tokenizer
        self.is_chat = not model.config.is_encoder_decoder
        for module in model.modules():
            if isinstance(getattr(module, "act", None), NewGELUActivation):
                module.act = nn.GELU("tanh")  # the same function, in one kernel instead of eight
        # A model tuned for another task brings its beams, lengths and forced tokens.
        model.generation_config = GenerationConfig(
            decoder_start_token_id=getattr(model.config, "decoder_start_token_id", None),
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )
        self.eval()  # no dropout even in training: it is faster, and a step gives the same result on any worker

    @classmethod
    def pretrained(cls, key: str, name: str, seed: int) -> Self:
        """Load the pretrained model `name` for training. `key` is the config key that errors mention."""
        if name == READY:
            name = READY_BASE.download()
        with loading(key, name, "an encoder-decoder model such as google/flan-t5-small, or of a chat model"):
            config = AutoConfig.from_pretrained(name)
            if not _can_convert(name):
                raise ValueError(f"REG cannot decode with a {config.model_type} model")
            model, tokenizer = (
                _load_encoder_decoder(name, seed) if config.is_encoder_decoder else _load_chat_model(name)
            )
        return cls(model, tokenizer)

    @classmethod
    def load(cls, folder: Location, dtype: torch.dtype | Literal["auto"] = torch.float32) -> Self:
        """Load a saved generator. With `dtype="auto"`, the weights keep the type that they are stored in."""
        with folder.downloaded() as path, quiet_transformers():
            if (path / _BASE).exists():
                return cls(*_load_adapted(HubModel(**json.loads((path / _BASE).read_text())), path, dtype))
            is_chat = not AutoConfig.from_pretrained(path).is_encoder_decoder
            auto_class = AutoModelForCausalLM if is_chat else AutoModelForSeq2SeqLM
            attention = None if is_chat else "eager"
            model = auto_class.from_pretrained(path, use_safetensors=True, dtype=dtype, attn_implementation=attention)
            return cls(model, AutoTokenizer.from_pretrained(path))

    def save(self, path: Path) -> None:
        self.model.save_pretrained(path, max_shard_size="4GB")  # S3 copies at most 5 GB in one step
        self.tokenizer.save_pretrained(path)

    def add_adapters(self, rank: int, first_layer: int = 0) -> None:
        """Add LoRA adapters, from a fixed seed so that they start the same on every worker."""
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(0)
        skipped = rf".*\.layers\.({'|'.join(map(str, range(first_layer)))})\..*" if first_layer else None
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", exclude_modules=skipped)
        self.model = get_peft_model(self.model, config)
        self.eval()

    def merge_adapters(self) -> None:
        self.model = self.model.merge_and_unload()

    def inputs(self, sources: Sequence[list[int]]) -> dict[str, Any]:
        """Return the model's keyword arguments for a batch. An encoder runs only once on a repeated source."""
        mask = self._padded([[1] * len(source) for source in sources], 0)
        distinct = {source: number for number, source in enumerate(dict.fromkeys(map(tuple, sources)))}
        if self.is_chat or len(distinct) == len(sources):
            return {"input_ids": self._padded(sources, self.tokenizer.pad_token_id), "attention_mask": mask}
        states = self.model.get_encoder()(**self.inputs(list(map(list, distinct)))).last_hidden_state
        shared = BaseModelOutput(states[[distinct[tuple(source)] for source in sources]])
        return {"encoder_outputs": shared, "attention_mask": mask}

    def forward(self, sources: Sequence[list[int]], targets: Sequence[list[int]]) -> Tensor:
        """Return each target's negative log-likelihood, summed over its tokens: [examples]."""
        return sequence_loss(*self.logits(sources, targets))

    def logits(self, sources: Sequence[list[int]], targets: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """Return logits [examples, tokens, vocabulary] and labels [examples, tokens], padded with IGNORED."""
        labels = self._padded(targets, IGNORED)
        if self.is_chat:
            inputs = self.inputs([source + target[:-1] for source, target in zip(sources, targets, strict=True)])
            positions = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
            inputs |= {"position_ids": positions, "logits_to_keep": labels.shape[1]}
        else:
            shifted = [[self.model.config.decoder_start_token_id, *target[:-1]] for target in targets]
            inputs = self.inputs(sources) | {"decoder_input_ids": self._padded(shifted, self.tokenizer.pad_token_id)}
        return self.model(**inputs, use_cache=False).logits[:, -labels.shape[1] :].float(), labels

    def _padded(self, rows: Sequence[list[int]], padding: int) -> Tensor:
        """Pad rows into a tensor. Chat rows are left-padded, so only the last positions (the replies) need logits."""
        side = "left" if self.is_chat else "right"
        return pad_sequence([torch.tensor(row) for row in rows], True, padding, side).to(self.model.device)


def sequence_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return summed cross-entropy [examples] for logits [examples, tokens, vocabulary], labels [examples, tokens]."""
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED, reduction="none")
    return losses.view_as(labels).sum(dim=1)


def load_prompts(folder: Location, limits: Prompt) -> PromptBuilder:
    """Return the prompt builder for a saved generator, without loading its weights."""
    with folder.downloaded(without=(".safetensors",)) as path, quiet_transformers():
        builder_class = TokenPrompts if AutoConfig.from_pretrained(path).is_encoder_decoder else ChatPrompts
        return builder_class(AutoTokenizer.from_pretrained(path), limits)


def store_by_name(name: str, folder: Location) -> Path:
    """Store a chat model as a generator that names its weights, at today's revision, and return their folder."""
    base = READY_BASE if name == READY else HubModel(name)
    source = base.download()
    with loading("--model", name, "a chat model"), folder.uploaded() as path:
        config = AutoConfig.from_pretrained(source)
        if config.is_encoder_decoder or not _can_convert(source):
            raise ValueError(f"REG cannot chat with a {config.model_type} model")
        config.save_pretrained(path)
        _chat_tokenizer(source).save_pretrained(path)
    (folder / _BASE).write_json(asdict(base if source == name else HubModel(base.name, Path(source).name)))
    return Path(source)


def _load_adapted(base: HubModel, adapter: Path, dtype: torch.dtype | str) -> tuple[Any, Any]:
    """Load a chat model, and merge into it the LoRA adapter in the folder `adapter`, if there is one."""
    source = base.download()
    with quiet_transformers():
        model, tokenizer = model_and_tokenizer(AutoModelForCausalLM, source, dtype)
    if (adapter / "adapter_config.json").exists():
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter).merge_and_unload().requires_grad_(True)
    return model, tokenizer


class _StopBeforeLoading(TransformersConverter):
    """A converter that raises StopIteration where it would load the weights."""

    def load_model(self, *arguments: Any, **options: Any) -> NoReturn:
        raise StopIteration


def _can_convert(name: str) -> bool:
    """Return whether CTranslate2 supports this architecture. It rejects others before it loads the weights."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _StopBeforeLoading(name).convert(f"{scratch}/model")
        except StopIteration:
            return True
        except ValueError:
            pass
    return False


def _load_encoder_decoder(name: str, seed: int) -> tuple[Any, Any]:
    model, tokenizer = model_and_tokenizer(AutoModelForSeq2SeqLM, name)
    if getattr(model.config, "decoder_start_token_id", None) is None:
        model.config.decoder_start_token_id = tokenizer.pad_token_id
    torch.manual_seed(seed)
    add_control_tokens(model, tokenizer)
    return model, tokenizer


def _load_chat_model(name: str) -> tuple[Any, Any]:
    _chat_tokenizer(name)
    return model_and_tokenizer(AutoModelForCausalLM, name, dtype="auto")


def _chat_tokenizer(name: str) -> Any:
    """Load a tokenizer, and check that its chat template works."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    if not (tokenizer.chat_template and tokenizer.eos_token):
        raise ValueError("it has no chat template")
    try:
        ChatPrompts(tokenizer, Prompt()).source([{"role": "user", "content": "Hello"}], [0] * 4, [False] * 4)
    except TemplateError:
        raise ValueError("its chat template refuses a plain dialogue") from None
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer
