# Every labelled event is audio-visual, so each modality relies more on the other.
_base_ = [
    "_base_/models/recommended.py",
    "_base_/datasets/unav100.py",
    "_base_/schedules/recommended.py",
    "_base_/default_runtime.py",
]

model = dict(
    head=dict(coupling=2.0),
    decoder=dict(video_threshold=0.1),
)
