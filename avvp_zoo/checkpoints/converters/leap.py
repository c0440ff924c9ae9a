"""The checkpoints of LEAP with MM-Pyramid."""

from avvp_zoo.checkpoints.converters.han import ENCODER
from avvp_zoo.checkpoints.converters.rules import Converter, Rules, nest_rules, prefix_targets

_LAYER: Rules = [
    *((rf"self_attn\.linears\.{i}\.", f"attention.in_proj_[{i}]") for i in range(3)),
    (r"self_attn\.linears\.3\.", "attention.out_proj."),
    (r"self_attn\.layer_norm\.", None),
    *((rf"feed_forward\.w_{i + 1}\.", f"mlp.layers.{i}.") for i in range(2)),
    *((rf"sublayer\.{i}\.norm\.", f"norm{i + 1}.") for i in range(2)),
]
_LEVEL = r"MMP\.capture\.msa\.(\d+)\."


def _build_modality_rules(index: int, modality: str) -> Rules:
    initial = modality[0]
    level = rf"attention.{modality}.\1."
    return [
        *nest_rules(rf"{_LEVEL}{initial}sablock\.layer\.", f"{level}within.", _LAYER),
        *((rf"{_LEVEL}l{initial}{i + 1}\.", f"{level}gates[{i}].") for i in range(2)),
        (rf"MMP\.capture\.{initial}network\.(\d+)\.net\.0\.", f"{level}conv3."),
        (rf"MMP\.capture\.{initial}network\.(\d+)\.net\.2\.", f"{level}conv1."),
        *nest_rules(
            rf"MMP\.fusion\.{initial}adaptiveinteraction\.", f"attention.between_levels.{index}.", _LAYER
        ),
        (rf"MMP\.fusion\.{initial}selectfusion\.", f"attention.selectors.{index}."),
        *nest_rules(rf"AVL\.l{initial}_cma_network\.(\d+)\.", rf"head.stacks.{index}.\1.", _LAYER),
        (rf"fc_l{initial}\.", f"head.classifiers.{index}."),
    ]


_RULES: Rules = [
    *ENCODER,
    *_build_modality_rules(0, "audio"),
    *_build_modality_rules(1, "visual"),
    *nest_rules(rf"{_LEVEL}cmablock\.layer\.", r"attention.across.\1.", _LAYER),
    (r"fc_l\.", "head.to_queries."),
    (r"(MMP\.\w+|AVL)\.(multiheadattn|feedforward)\.", None),  # The layers are copies of these.
    (r"MMP\.capture\..network\.\d+\.conv\d\.", None),  # These are aliases of `net`.
]
LEAP = Converter(["leap_llp"], {"model": prefix_targets("branch", _RULES)})
