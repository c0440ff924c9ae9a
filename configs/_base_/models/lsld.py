model = dict(
    type="SingleBranchParser",
    width=512,
    encoder=dict(type="LinearEncoder"),
    attention=dict(type="HANAttention", layers=4, heads=1, dropout=0.1),
    head_dropout=(0.0, 0.5),
    head=dict(type="MMILHead"),
    losses=dict(
        video=dict(type="VideoBCE"), pseudo_labels=dict(type="PseudoLabelBCE", audio=3.0, visual=1.0)
    ),
    decoder=dict(type="ModalityGateDecoder", segment_threshold=0.5, video_threshold=0.5),
)
