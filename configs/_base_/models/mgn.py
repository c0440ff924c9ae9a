model = dict(
    type="SingleBranchParser",
    width=128,
    encoder=dict(type="LinearEncoder"),
    attention=dict(type="TokenTransformer", layers=3),
    head=dict(type="GroupingHead", layers=6),
    targets=dict(type="SmoothedTargets", smoothing=(0.0, 0.1)),
    losses=dict(
        video=dict(type="VideoBCE"), modality=dict(type="ModalityBCE"), tokens=dict(type="TokenIdentityLoss")
    ),
    decoder=dict(type="JointGateDecoder", segment_threshold=0.5, video_threshold=0.5),
)
