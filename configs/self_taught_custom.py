# The recommended model, taught by zero-shot parsing. It reads no label, not even to choose an epoch.
_base_ = [
    "_base_/models/recommended.py",
    "_base_/datasets/custom.py",
    "_base_/schedules/recommended.py",
    "_base_/default_runtime.py",
]

model = dict(transforms=[dict(type="LabelsFromPseudoLabels"), dict(type="SceneNoise")])
stages = dict(
    teacher=dict(type="Train", config="zero_shot_custom"),
    labels=dict(type="Label", checkpoint="@teacher", masked=False),
)
dataset = dict(pseudo_labels="@labels")
validate = False
