# Fully supervised: it learns from the training split's event times.
_base_ = [
    "_base_/models/uwav_teacher.py",
    "_base_/datasets/unav100.py",
    "_base_/schedules/uwav_teacher.py",
    "_base_/default_runtime.py",
]
dataset = dict(features="uwav")
model = dict(head=dict(normalise=False))  # The authors' embeddings are used as they are.
text_encoders = dict(
    audio=dict(type="ClassTable", file="feats_CLAP/event_feats/all_event_feats.npy"),
    visual=dict(type="ClassTable", file="feats_CLIP/event_feats/all_event_feats.npy"),
)
