# The first pseudo labels come from CLAP and CLIP, with thresholds tuned on the validation split's event
# times. To take them from a trained teacher instead, set stages.labels.checkpoint.
_base_ = [
    "_base_/models/evipls.py",
    "_base_/datasets/custom.py",
    "_base_/schedules/small.py",
    "_base_/default_runtime.py",
]
model = dict(width=256, encoder=dict(standardise=True))
stages = dict(
    labels=dict(type="SoftLabel", temperature=0.0),
    first_round=dict(type="EarlierRound", labels="@labels", rate_factor=2.0),
    refined=dict(type="RefineLabel", checkpoint="@first_round", labels="@labels"),
)
# The run itself is the second round, at half the first round's learning rate.
load_from = "@first_round"
dataset = dict(pseudo_labels="@refined")
optim_wrapper = dict(optimizer=dict(lr=7.5e-5))
