"""Writes a Granite chat model with 4-bit weights, as the GGUF file that llama.cpp reads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from reg.run.layout import GGUF_MODEL
from reg.runtime.storage import Location

_ARCHITECTURE = gguf.MODEL_ARCH.GRANITE
_Type = gguf.GGMLQuantizationType


def convert_to_gguf(model: Path, out: Location) -> None:
    """Convert the model in this folder."""
    config = AutoConfig.from_pretrained(model)
    with out.uploaded() as path:
        writer = gguf.GGUFWriter(path / GGUF_MODEL, gguf.MODEL_ARCH_NAMES[_ARCHITECTURE])
        _add_shape(writer, config)
        _add_vocabulary(writer, config.vocab_size, AutoTokenizer.from_pretrained(model).eos_token_id)
        _write(writer, config, model)


def stored_type(name: str, weight: Tensor) -> _Type:
    """Keys, values and embeddings are a small share of the weights, and keep 8 bits."""
    if weight.ndim == 1:
        return _Type.F32
    is_small = ".layers." not in name or ".k_proj." in name or ".v_proj." in name
    return _Type.Q8_0 if is_small else _Type.Q4_0


def _write(writer: gguf.GGUFWriter, config: Any, folder: Path) -> None:
    with closing(writer), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for file in sorted(folder.glob("*.safetensors")):
            weights = load_file(file)
            for name, stored, kind in pool.map(partial(_as_stored, config), weights, weights.values()):
                writer.add_tensor(name, stored, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _as_stored(config: Any, name: str, weight: Tensor) -> tuple[str, np.ndarray, _Type]:
    module = name.removesuffix(".weight")
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}.get(module.split(".")[-1])
    if heads:
        # Transformers rotates each head's first half against its second, and llama.cpp rotates neighbours.
        weight = weight.unflatten(0, (heads, 2, -1)).swapaxes(1, 2).flatten(0, 2)
    stored_name = gguf.get_tensor_name_map(_ARCHITECTURE, config.num_hidden_layers).get_name(module)
    kind = stored_type(name, weight)
    return f"{stored_name}.weight", gguf.quantize(weight.float().numpy(), kind), kind


def _add_shape(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)


def _add_vocabulary(writer: gguf.GGUFWriter, size: int, end: int) -> None:
    """REG tokenises for itself, and llama.cpp answers in text. So each token's text is its id and a space."""
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"{token} " for token in range(size)])
    writer.add_bos_token_id(end)
    writer.add_eos_token_id(end)
    writer.add_unk_token_id(end)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
