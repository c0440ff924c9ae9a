model = dict(
    type="SingleBranchParser",
    width=256,
    encoder=dict(type="LinearEncoder"),
    fusion=dict(type="ClassDecoupling"),
    attention=dict(type="CooccurrenceAttention", layers=4),
    head=dict(type="ClassWiseMMILHead"),
    losses=dict(
        video=dict(type="VideoBCE"),
        pseudo_labels=dict(type="PseudoLabelBCE"),
        reconstruction=dict(type="ReconstructionLoss", weight=0.5),
        orthogonality=dict(type="OrthogonalityLoss", weight=0.1),
        cooccurrence=dict(type="ClassAttentionLoss", weight=0.1),
    ),
    decoder=dict(type="MixedGateDecoder", segment_threshold=0.5, video_threshold=0.5),
)
