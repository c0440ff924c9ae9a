# UWAV's student without UWAV's teacher. The pseudo labels come from CLAP and CLIP, with thresholds tuned on
# the validation split's event times.
_base_ = [
    "_base_/models/uwav.py",
    "_base_/datasets/custom.py",
    "_base_/schedules/small.py",
    "_base_/default_runtime.py",
]
model = dict(
    width=256,
    encoder=dict(audio_hidden=(512,), standardise=True),
    attention=dict(heads=8, feed_forward=1024),
)
stages = dict(labels=dict(type="SoftLabel"))
dataset = dict(pseudo_labels="@labels")
