"""The checkpoints of the UnAV detector. Its averaged weights are the ones that the authors test."""

from avvp_zoo.checkpoints.converters.rules import Converter, Rules, nest_rules, prefix_targets

_BLOCK: Rules = [
    (r"ln11\.", "input_norm."),
    (r"ln12\.", "query_input_norm."),
    (r"ln2\.", "mlp.0."),
    (r"mlp\.0\.", "mlp.1."),
    (r"mlp\.3\.", "mlp.3."),
    (r"attn\.proj\.", "output."),
    (r"drop_path_attn\.scale", "attention_scale"),
    (r"drop_path_mlp\.scale", "mlp_scale"),
    *(
        rule
        for name in ("query", "key", "value")
        for rule in (
            (rf"attn\.{name}_conv\.conv\.weight", f"{name}.kernel"),
            (rf"attn\.{name}_norm\.", f"{name}.norm."),
            (rf"attn\.{name}\.", f"{name}.linear."),
        )
    ),
]
_STRIDED_SCALES = 5


def _build_backbone_rules(modality: str, initial: str, direction: str) -> Rules:
    encoder = f"encoder.{modality}."
    pyramid = f"temporal.0.{modality}."
    rules = [
        (rf"backbone\.embd_{initial}\.(\d+)\.conv\.", rf"{encoder}embedding.convs.\1."),
        (rf"backbone\.embd_norm_{initial}\.", f"{encoder}embedding.norms."),
        *nest_rules(rf"backbone\.self_att_{initial}\.(\d+)\.", rf"{encoder}blocks.\1.", _BLOCK),
        *nest_rules(rf"backbone\.ori_cross_att_{direction}\.", f"{pyramid}0.", _BLOCK),
    ]
    for index in range(_STRIDED_SCALES):
        rules += nest_rules(rf"backbone\.cross_att_{direction}\.{index}\.", f"{pyramid}{index + 1}.", _BLOCK)
    return rules


_RULES: Rules = [
    *_build_backbone_rules("audio", "A", "Av"),
    *_build_backbone_rules("visual", "V", "Va"),
    (r"dependency_block\.feature_(expand|squeeze)\.conv\.", r"temporal.1.\1."),
    *nest_rules(r"dependency_block\.temporal_branch\.", "temporal.1.time_block.", _BLOCK),
    *nest_rules(r"dependency_block\.cooccur_branch\.", "temporal.1.class_block.", _BLOCK),
    (r"cls_head\.head\.(\d+)\.conv\.", r"head.class_stack.convs.\1."),
    (r"cls_head\.norm\.", "head.class_stack.norms."),
    (r"cls_head\.cls_head\.conv\.", "head.classifier."),
    (r"reg_head\.head\.(\d+)\.conv\.", r"head.boundary_stack.convs.\1."),
    (r"reg_head\.norm\.", "head.boundary_stack.norms."),
    (r"reg_head\.offset_head\.conv\.", "head.regressor."),
    (r"reg_head\.scale\.(\d+)\.scale", r"head.gains[\1]"),
]

UNAV = Converter(
    ["unav_unav100"], {"state_dict_ema": prefix_targets("branch", _RULES)}, window=224, uses_event_times=True
)
