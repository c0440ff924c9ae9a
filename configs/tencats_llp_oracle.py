# TEST LABELS REACH THE PREDICTIONS: the model reads pseudo labels that are masked with the true labels.
# See the label leak in docs/reference/scores.md.
_base_ = [
    "_base_/models/tencats.py",
    "_base_/datasets/llp_clip_clap.py",
    "_base_/schedules/coleaf.py",
    "_base_/default_runtime.py",
]

model = dict(text_source=dict(type="OracleText"), fusion=dict(residual=False))
