_base_ = [
    "_base_/models/recommended.py",
    "_base_/datasets/custom.py",
    "_base_/schedules/recommended.py",
    "_base_/default_runtime.py",
]

# These settings were chosen on the validation splits of AudioSet-20 and Collage.
model = dict(
    width=512,
    transforms=[dict(type="SceneNoise")],
    encoder=dict(dropout=0.2),
    head=dict(activation="gelu", dropout=0.4, pooling_temperature=1.4, continuity=0.0, smoothing=0.2),
    losses=dict(times=dict(type="EventTimeBCE", weight=0.3)),  # only where training videos have event times
    decoder=dict(type="RelativeDecoder", segment_threshold=0.55, video_threshold=0.15, top_class_ratio=0.55),
)
optim_wrapper = dict(optimizer=dict(lr=2e-3))
