model = dict(
    type="SingleBranchParser",
    width=512,
    encoder=dict(type="LinearEncoder"),
    attention=dict(type="MMPyramid", levels=4),
    head=dict(type="LEAPHead", layers=2),
    losses=dict(
        video=dict(type="VideoBCE"),  # LEAP's joint probability is 0 or 1, so this has no gradient.
        modality=dict(type="PseudoVideoBCE"),
        pseudo_labels=dict(type="PseudoLabelBCE"),
        similarity=dict(type="SimilarityLoss"),
    ),
    decoder=dict(type="JointGateDecoder", segment_threshold=0.5, video_threshold=0.5),
)
