# Its teacher learns from UnAV-100's event times, and its thresholds from LLP's validation events.
_base_ = [
    "_base_/models/evipls.py",
    "_base_/datasets/llp.py",
    "_base_/schedules/nrep.py",
    "_base_/default_runtime.py",
]
model = dict(encoder=dict(type="TokenMapEncoder"))
stages = dict(
    teacher=dict(type="Train", config="uwav_teacher_unav100", own_data=True),
    labels=dict(type="SoftLabel", checkpoint="@teacher", dataset=dict(features="uwav"), temperature=0.0),
    first_round=dict(type="EarlierRound", labels="@labels", rate_factor=2.0),
    refined=dict(type="RefineLabel", checkpoint="@first_round", labels="@labels"),
)
# The run itself is the second round, at half the first round's learning rate.
load_from = "@first_round"
dataset = dict(features="clip_clap_tokens", pseudo_labels="@refined")
optim_wrapper = dict(optimizer=dict(lr=2.5e-4))
