"""HAN's checkpoints, and those of the methods that keep its code: VALOR, MA and LSLD."""

from avvp_zoo.checkpoints.converters.rules import Converter, Rules, prefix_targets

ENCODER: Rules = [
    (r"fc_a(\.0)?\.", "encoder.audio.projections.0."),
    (r"fc_v(\.0)?\.", "encoder.visual.projections.0."),
    (r"fc_st(\.0)?\.", "encoder.visual.projections.1."),
    (r"fc_fusion(\.0)?\.", "encoder.visual.fuse."),
]
MMIL: Rules = [
    (r"fc_prob\.", "head.classifier."),
    (r"fc_frame_att\.(layers\.0\.)?", "head.time_attention."),
    (r"fc_av_att\.(layers\.0\.)?", "head.modality_attention."),
]


def build_attention_rules(module: str = "hat_encoder") -> Rules:
    return [
        (rf"{module}\.(norm\d|final_norm_.|layers\.\d+\.cls_tokens)", None),
        (rf"{module}\.(layers\.\d+)\.self_attn\.", r"attention.\1.self_attention."),
        (rf"{module}\.(layers\.\d+)\.cm_attn\.", r"attention.\1.cross_attention."),
        (rf"{module}\.layers\.", "attention.layers."),
    ]


_RULES = prefix_targets(
    "branch", [*ENCODER, *build_attention_rules(), *MMIL, (r"(audio|visual|cmt)_encoder\.", None)]
)
HAN = Converter(["han_llp"], {"model": _RULES})
VALOR = Converter(["valor_llp", "valor_plus_llp", "valor_plusplus_llp"], {"model": _RULES})
LSLD = Converter(["lsld_llp"], {"model": _RULES})
MA = Converter(["ma_llp"], {"model": [*_RULES, (r"(t_att2?|fc1|fc2)\.", None)]})
