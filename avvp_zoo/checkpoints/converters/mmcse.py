"""MM-CSE's checkpoints, which have a separate module for each class."""

from avvp_zoo.checkpoints.converters.han import ENCODER
from avvp_zoo.checkpoints.converters.rules import Converter, Rules, nest_rules, prefix_targets

_LAYER: Rules = [
    (r"SECM_1\.attn\.", "within_attention."),
    (r"LGSF_1\.glob1\.", "within_key."),
    (r"LGSF_1\.glob2\.", "within_value."),
    (r"fc1\.", "within_output."),
    (r"SECM_2\.attn\.", "cross_attention."),
    (r"LGSF_2\.glob\.", "cross_projection."),
    (r"fc2\.", "cross_output."),
    (r"norm1\.", "norm."),
    (r"linear", "linear"),
]


def _build_decoupling_rules(modality: str) -> Rules:
    initial = modality[0]
    return [
        (rf"{initial}_unmix\.(\d+)\.1\.", rf"fusion.{modality}.split[\1]."),
        (rf"{initial}_unmix\.(\d+)\.4\.", rf"fusion.{modality}.second[\1]."),
        (rf"alpha_{initial}\.model\.1\.", f"fusion.{modality}.gate.layers.0."),
        (rf"alpha_{initial}\.model\.4\.", f"fusion.{modality}.gate.layers.1."),
        (rf"reduce_{initial}\.0\.", f"fusion.{modality}.fuse."),
    ]


_BRANCH: Rules = [
    *ENCODER,
    *_build_decoupling_rules("audio"),
    *_build_decoupling_rules("visual"),
    *nest_rules(r"av_enhance\.layers\.(\d+)\.", r"attention.layers.\1.", _LAYER),
    (r"av_enhance\.final_norm_", None),
    (r"fc_prob\.fc\.(\d+)\.", r"head.classifier[\1]."),
    (r"fc_frame_att\.fc\.(\d+)\.", r"head.time_attention[\1]."),
    (r"fc_av_att\.fc\.(\d+)\.", r"head.modality_attention[\1]."),
]
_RECONSTRUCTION: Rules = [
    (r"a_recon\.0\.", "0.layers.0."),
    (r"a_recon\.2\.", "0.layers.1."),
    (r"v_recon\.model\.1\.", "1.layers.0."),
    (r"v_recon\.model\.3\.", "1.layers.1."),
]
MMCSE = Converter(
    ["mmcse_llp"],
    {
        "model": [
            *prefix_targets("branch", _BRANCH),
            *prefix_targets("objective.terms.loss_reconstruction.mlps", _RECONSTRUCTION),
        ]
    },
)
