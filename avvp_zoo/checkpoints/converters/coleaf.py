"""CoLeaF's checkpoints, with or without the two references."""

from avvp_zoo.checkpoints.converters.han import ENCODER, build_attention_rules
from avvp_zoo.checkpoints.converters.rules import Converter, Rules, prefix_targets

_EVIDENTIAL: Rules = [
    (r"fc_prob\.", "head.presence."),
    (r"fc_prob_beta\.", "head.absence."),
    (r"fc_frame_att\.", "head.time_attention."),
    (r"v2a\.0\.", "head.context.0."),
    (r"a2v\.0\.", "head.context.1."),
    (r"classifier1\.0\.", "head.joint_embedding."),
    (r"classifier2\.", "head.joint_classifier."),
    (r"fc_global\.", None),
]


def _build_reference_rules(modality: int) -> Rules:
    return [
        *ENCODER,
        (r"cls_tokens_.", f"attention.tokens.{modality}"),
        (r"hat_encoder\.(norm\d|layers\.0\.cm_attn)\.", None),
        (r"hat_encoder\.layers\.0\.self_attn\.", f"attention.layers.{modality}.self_attention."),
        (r"hat_encoder\.layers\.0\.", f"attention.layers.{modality}."),
        (r"fc_prob\.", f"head.classifiers.{modality}."),
        (r"fc_frame_att\.", f"head.time_attentions.{modality}."),
    ]


COLEAF = Converter(
    ["coleaf_llp"],
    {
        "model": prefix_targets("branch", [*ENCODER, *build_attention_rules(), *_EVIDENTIAL]),
        "reference_audio": prefix_targets("reference", _build_reference_rules(0)),
        "reference_visual": prefix_targets("reference", _build_reference_rules(1)),
    },
)
