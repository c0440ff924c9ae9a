"""The checkpoints of UWAV's student and teacher."""

from avvp_zoo.checkpoints.converters.han import MMIL, build_attention_rules
from avvp_zoo.checkpoints.converters.rules import Converter, Rules, prefix_targets

_STUDENT: Rules = [
    (r"fc_a\.", "encoder.audio.mlp."),
    (r"fc_fusion\.", "encoder.visual.mlp."),
    *build_attention_rules(),
    *MMIL,
]


def _build_teacher_rules(index: int, modality: str) -> Rules:
    layers = rf"{modality[0]}_transformer\.encoder\.layers\."
    return [
        (rf"proj_{modality[0]}\.", f"encoder.{modality}.mlp."),
        (layers + r"(\d+)\.self_attn\.", rf"attention.stacks.{index}.\1.self_attention."),
        (layers, f"attention.stacks.{index}."),
        (rf"final_proj_{modality[0]}\.", f"head.mlps.{index}."),
        (f"{modality[0]}_logit_scale", f"head.scales[{index}]"),
    ]


UWAV = Converter(["uwav_llp"], {"model": prefix_targets("branch", _STUDENT)}, tuned_on_validation=True)
TEACHER = Converter(
    ["uwav_teacher_unav100"],
    {
        "model": prefix_targets(
            "branch", [*_build_teacher_rules(0, "audio"), *_build_teacher_rules(1, "visual")]
        )
    },
)
