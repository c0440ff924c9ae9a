# UWAV's student.
model = dict(
    type="SingleBranchParser",
    width=512,
    encoder=dict(type="MLPEncoder", audio_hidden=(1024,)),
    attention=dict(type="HANAttention", layers=5, heads=16, feed_forward=2048, dropout=0.1, audio_first=True),
    head=dict(type="MMILHead"),
    losses=dict(
        video=dict(type="VideoBCE"),
        pseudo_labels=dict(type="BalancedPseudoLabelBCE"),
        mixup=dict(type="SegmentMixupBCE"),
    ),
    decoder=dict(type="JointGateDecoder", segment_threshold=0.5, video_threshold=0.5),
)
