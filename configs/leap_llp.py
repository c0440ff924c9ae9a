_base_ = [
    "_base_/models/leap.py",
    "_base_/datasets/llp.py",
    "_base_/schedules/leap.py",
    "_base_/default_runtime.py",
]
_glove = dict(type="ClassTable", file="llp_label_glove_embeddings.pt", width=300)
text_encoders = dict(audio=_glove, visual=_glove)
