"""MGN's checkpoints."""

from avvp_zoo.checkpoints.converters.han import ENCODER
from avvp_zoo.checkpoints.converters.rules import Converter, Rules, nest_rules, prefix_targets


def _build_mlp_rules(source: str, target: str) -> Rules:
    return [(rf"{source}\.fc{layer + 1}\.", f"{target}.layers.{layer}.") for layer in range(2)]


_BLOCK: Rules = [
    (r"attn\.qkv\.", "attention.in_proj_"),
    (r"attn\.proj\.", "attention.out_proj."),
    *_build_mlp_rules("mlp", "mlp"),
    ("norm", "norm"),
]
_GROUP: Rules = [
    (r"norm_x\.", "value_norm."),
    (r"norm_tokens\.", "query_norm."),
    *_build_mlp_rules("mlp_inter", "mixer"),
    (r"norm_post_tokens\.", "mixed_norm."),
    *((rf"pre_assign_attn\.attn\.{name}_proj\.", f"attention.in_proj_[{i}]") for i, name in enumerate("qkv")),
    (r"pre_assign_attn\.attn\.proj\.", "attention.out_proj."),
    (r"pre_assign_attn\.norm2\.", "attended_norm."),
    *_build_mlp_rules(r"pre_assign_attn\.mlp", "attended_mlp"),
    (r"pre_assign_attn\.norm_post\.", "ready_norm."),
    *((rf"assign\.{name[0]}_proj\.", f"to_{name}.") for name in ("query", "key", "value")),
    (r"assign\.proj\.", "output."),
    (r"norm_new_x\.", "output_norm."),
    *_build_mlp_rules("mlp_channels", "output_mlp"),
]


def _build_unimodal_rules(index: int, modality: str) -> Rules:
    return [
        (f"{modality}_token", f"attention.tokens[{index}]"),
        *nest_rules(rf"{modality}_cug\.blocks\.(\d+)\.", rf"attention.stacks.{index}.\1.", _BLOCK),
        *nest_rules(rf"{modality}_cug\.grouping\.", f"head.groups.{index}.", _GROUP),
        (rf"fc_prob_{modality[0]}\.", f"head.classifiers.{index}."),
    ]


_BRANCH: Rules = [
    *ENCODER,
    *_build_unimodal_rules(0, "audio"),
    *_build_unimodal_rules(1, "visual"),
    *nest_rules(r"audio_cug\.han_encoder\.", "attention.regroup_audio.", _GROUP),
    *nest_rules(r"av_mcg\.blocks\.(\d+)\.", r"head.blocks.\1.", _BLOCK),
    *nest_rules(r"av_mcg\.grouping\.", "head.joint_group.", _GROUP),
    (r"fc_prob\.", "head.joint_classifier."),
]
MGN = Converter(
    ["mgn_llp"],
    {"model": [*prefix_targets("branch", _BRANCH), (r"fc_cls\.", "objective.terms.loss_tokens.classifier.")]},
)
