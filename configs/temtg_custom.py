_base_ = [
    "_base_/models/temtg.py",
    "_base_/datasets/custom_noise_ratios.py",
    "_base_/schedules/small.py",
    "_base_/default_runtime.py",
]

model = dict(
    width=256,
    encoder=dict(standardise=True),
    reference=dict(encoder=dict(standardise=True)),
    decoder=dict(segment_threshold=0.5, video_threshold=0.7),
)
