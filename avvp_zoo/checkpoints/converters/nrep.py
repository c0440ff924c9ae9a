"""The checkpoints of NREP and EviPLS, which hold a model for each modality."""

from avvp_zoo.checkpoints.converters.han import ENCODER, build_attention_rules
from avvp_zoo.checkpoints.converters.rules import Converter, Rules, prefix_targets

_RULES: Rules = [
    *ENCODER,
    *build_attention_rules("inter_encoder"),
    (r"fc_sl_fore\.0\.", "head.presence."),
    (r"fc_sl_back\.0\.", "head.absence."),
    (r"fc_frame_att\.", "head.time_attention."),
    (r"fc_a_sl\.0\.", "head.joint_embeddings.0."),
    (r"fc_v_sl\.0\.", "head.joint_embeddings.1."),
    (r"fc_joint_sl\.0\.", "head.joint_classifier."),
    (r"fc_temporal_att\.", "head.joint_time_attention."),
]
NREP = Converter(
    ["nrep_llp"],
    {"model_audio": prefix_targets("branch", _RULES), "model_video": prefix_targets("visual_branch", _RULES)},
)
EVIPLS = Converter(["evipls_llp"], NREP.networks, tuned_on_validation=True)
