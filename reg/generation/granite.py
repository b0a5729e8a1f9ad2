"""Teaches CTranslate2's converter IBM's Granite, which is Llama with four multipliers."""

from typing import Any

import numpy as np
import torch
from ctranslate2.converters.transformers import LlamaLoader, register_loader


@register_loader("GraniteConfig")
class GraniteLoader(LlamaLoader):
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
