"""Loading the checkpoints of the `laion-clap` library into the CLAP modules of `transformers`.

Both implement the same network: HTS-AT with feature fusion, and RoBERTa. The sizes are read from the tensors.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from avvp_zoo.errors import format_truncated_list

_TEXT_HEAD_WIDTH = 64
_KEY_REPLACEMENTS = {
    r"^audio_branch\.": "audio_model.audio_encoder.",
    r"^text_branch\.": "text_model.",
    r"_projection\.0\.": "_projection.linear1.",
    r"_projection\.2\.": "_projection.linear2.",
    r"\.bn0\.": ".batch_norm.",
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
    r"\.attn\.proj\.": ".attention.output.dense.",
    r"\.attn\.": ".attention.self.",
    r"\.mlp\.fc1\.": ".intermediate.dense.",
    r"\.mlp\.fc2\.": ".output.dense.",
}
# The modules compute these buffers from their configs.
_INDEX_BUFFERS = ("position_ids", "token_type_ids", "relative_position_index")


def convert_state_dict(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return a `laion-clap` checkpoint's tensors under the keys of `transformers.ClapModel`."""
    state_dict = {}
    for key, tensor in checkpoint.get("state_dict", checkpoint).items():
        key = key.removeprefix("module.")
        for pattern, replacement in _KEY_REPLACEMENTS.items():
            key = re.sub(pattern, replacement, key)
        if ".qkv." in key:
            for name, projection in zip(("query", "key", "value"), tensor.chunk(3)):
                state_dict[key.replace("qkv", name)] = projection
        else:
            state_dict[key] = tensor
    return state_dict


def _count_layers(state_dict: Mapping[str, Tensor], prefix: str) -> int:
    return len({key.removeprefix(prefix).split(".")[0] for key in state_dict if key.startswith(prefix)})


def _build_model(model_class: Any, config: Any, state_dict: Mapping[str, Tensor]) -> Any:
    from transformers import initialization

    with initialization.no_init_weights():
        model = model_class(config)
    required_keys = [key for key in model.state_dict() if not key.endswith(_INDEX_BUFFERS)]
    if missing_keys := [key for key in required_keys if key not in state_dict]:
        raise ValueError(
            "expected a laion-clap checkpoint with feature fusion, but it lacks the tensor "
            f"{format_truncated_list(missing_keys, 1)}"
        )
    model.load_state_dict({key: state_dict[key] for key in required_keys}, strict=False)
    return model.eval()


def build_audio_model(state_dict: Mapping[str, Tensor]) -> Any:
    """Return a `ClapAudioModelWithProjection` with the weights from `convert_state_dict`."""
    from transformers import ClapAudioConfig, ClapAudioModelWithProjection

    encoder = "audio_model.audio_encoder"
    projection_dim, hidden_size = state_dict["audio_projection.linear1.weight"].shape
    stages = [f"{encoder}.layers.{index}" for index in range(_count_layers(state_dict, f"{encoder}.layers."))]
    config = ClapAudioConfig(
        enable_fusion=True,
        hidden_size=hidden_size,
        projection_dim=projection_dim,
        patch_embeds_hidden_size=len(state_dict[f"{encoder}.patch_embed.proj.weight"]),
        depths=[_count_layers(state_dict, f"{stage}.blocks.") for stage in stages],
        num_attention_heads=[
            state_dict[f"{stage}.blocks.0.attention.self.relative_position_bias_table"].shape[1]
            for stage in stages
        ],
    )
    return _build_model(ClapAudioModelWithProjection, config, state_dict)


def build_text_model(state_dict: Mapping[str, Tensor]) -> Any:
    """Return a `ClapTextModelWithProjection` with the weights from `convert_state_dict`."""
    from transformers import ClapTextConfig, ClapTextModelWithProjection

    vocab_size, hidden_size = state_dict["text_model.embeddings.word_embeddings.weight"].shape
    config = ClapTextConfig(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        projection_dim=len(state_dict["text_projection.linear1.weight"]),
        num_hidden_layers=_count_layers(state_dict, "text_model.encoder.layer."),
        num_attention_heads=max(1, hidden_size // _TEXT_HEAD_WIDTH),
        intermediate_size=len(state_dict["text_model.encoder.layer.0.intermediate.dense.weight"]),
        layer_norm_eps=1e-5,  # RoBERTa's value. The default of `ClapTextConfig` is 1e-12.
    )
    return _build_model(ClapTextModelWithProjection, config, state_dict)
