"""Teaches CTranslate2's converter two architectures that differ little from Llama."""

from typing import Any

import numpy as np
import torch
from ctranslate2.converters.transformers import LlamaLoader, register_loader


@register_loader("GraniteConfig")
class GraniteLoader(LlamaLoader):
    """Llama with four multipliers."""

    @property
    def architecture_name(self) -> str:
        return "GraniteForCausalLM"

    @torch.no_grad()
    def get_model_spec(self, model: Any) -> Any:
        config = model.config
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight *= config.residual_multiplier
            layer.mlp.down_proj.weight *= config.residual_multiplier
        spec = super().get_model_spec(model)
        spec.decoder.scale_embeddings = np.float32(config.embedding_multiplier)
        spec.decoder.scale_outputs = np.float32(1 / config.logits_scaling)
        for layer in spec.decoder.layer:
            layer.self_attention.queries_scale = np.float32(config.attention_multiplier)
        return spec


@register_loader("SmolLM3Config")
class SmolLM3Loader(LlamaLoader):
    """Llama with no rotary embedding in some layers."""

    @property
    def architecture_name(self) -> str:
        return "SmolLM3ForCausalLM"

    def get_model_spec(self, model: Any) -> Any:
        spec = super().get_model_spec(model)
        for layer, is_rotated in zip(spec.decoder.layer, model.config.no_rope_layers, strict=True):
            if not is_rotated:
                del layer.self_attention.rotary_dim
        return spec

    def set_config(self, config: Any, model: Any, tokenizer: Any) -> None:
        super().set_config(config, model, tokenizer)
        config.bos_token = tokenizer.bos_token or tokenizer.eos_token  # it has none, and the engine insists on one
