# TEn-CATS with MMIL pooling and our departures: no features span the video, and CATS learns its hops.
_base_ = "ablations/tencats_paper_custom.py"

model = dict(
    fusion=dict(reach=0, summary=False),
    attention=None,
    temporal=dict(type="CATSVariant", summary=False, layers=1, noise=0.1, gain=20.0),
    head=dict(type="MMILHead"),
    unimodal_blend=0.0,
    losses=dict(mutual=None, hops=dict(type="HopLoss", weight=10.0)),
)
