# It learns from event times, and represents classes only by their text embeddings.
model = dict(
    type="SingleBranchParser",
    width=1024,
    encoder=dict(type="MLPEncoder", audio_hidden=(2048,), visual_hidden=(2048,)),
    attention=dict(type="UnimodalTransformer", layers=5, heads=16, feed_forward=2048, dropout=0.3),
    head=dict(type="TextSpaceHead"),
    losses=dict(times=dict(type="AudioVisualTimeBCE")),
    decoder=dict(type="ProductDecoder"),
)
