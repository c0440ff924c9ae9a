# Its teacher learns from UnAV-100's event times, and its thresholds from LLP's validation events.
_base_ = [
    "_base_/models/uwav.py",
    "_base_/datasets/llp.py",
    "_base_/schedules/uwav.py",
    "_base_/default_runtime.py",
]
stages = dict(
    teacher=dict(type="Train", config="uwav_teacher_unav100", own_data=True),
    labels=dict(type="SoftLabel", checkpoint="@teacher", dataset=dict(features="uwav")),
)
dataset = dict(pseudo_labels="@labels")
