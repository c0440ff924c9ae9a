# Parsing with no training: docs/methods/zero_shot.md.
model = dict(
    type="SingleBranchParser",
    width=1,  # No module reads it.
    encoder=dict(type="ConceptShares"),
    head=dict(type="HysteresisHead"),
    decoder=dict(type="ModalityGateDecoder", segment_threshold=0.5, video_threshold=0.5),
)
