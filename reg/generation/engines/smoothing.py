"""SmoothQuant (Xiao et al., 2023), which readies a chat model for int8 without changing what it computes.

An int8 engine rounds each token's activations on one scale, which a few outlying channels make too coarse for the
rest. So those channels are scaled down where they are made, and the weights that read them are scaled up.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from reg import samples
from reg.messages import SIDES

_LLAMA_LIKE = ("granite", "llama", "mistral", "qwen2", "qwen3", "smollm3")
_STRENGTH = 0.75
"""The share of the unevenness that moves from the activations into the weights. At 0.5, SmolLM2 gains little."""


@torch.no_grad()
def smooth(model: Any, tokenizer: Any) -> None:
    """Rescale a model in place, by its activations on a sample chat. Other architectures are left as they are."""
    if model.config.model_type not in _LLAMA_LIKE:
        return
    links = [link for layer in model.model.layers for link in _links(layer)]
    peaks: dict[int, Tensor] = {}

    def record(number: int, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        peaks[number] = inputs[0][0, 1:].abs().amax(dim=0).float()  # the first token's are like no other's

    chat = [{"role": SIDES[n % 2], "content": text} for n, text in enumerate(samples.PROMPTS)]
    tokens = tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False), add_special_tokens=False)
    hooks = [readers[0].register_forward_pre_hook(partial(record, n)) for n, (_, readers) in enumerate(links)]
    model.model(torch.tensor([tokens], device=model.device), use_cache=False)
    for number, (maker, readers) in enumerate(links):
        hooks[number].remove()
        weights = torch.stack([reader.weight.abs().amax(dim=0) for reader in readers]).amax(dim=0).float()
        scales = peaks[number].clamp(min=1e-4) ** _STRENGTH / weights.clamp(min=1e-4) ** (1 - _STRENGTH)
        # Powers of two rescale 16-bit weights exactly.
        scales = (2 ** (scales / scales.median()).log2().round()).to(maker.weight.dtype)
        for parameter in maker.parameters():
            parameter /= scales if parameter.ndim == 1 else scales[:, None]
        for reader in readers:
            reader.weight *= scales


def _links(layer: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each module whose output channels go on linearly, with the modules that read them."""
    attention, mlp = layer.self_attn, layer.mlp
    yield layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]
    yield layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]
    yield mlp.up_proj, [mlp.down_proj]
    if attention.v_proj.out_features == attention.o_proj.in_features:  # no heads share their values
        yield attention.v_proj, [attention.o_proj]
