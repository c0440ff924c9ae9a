# Our variant of TEn-CATS. It has no attention over the video, pools by MMIL, and denoises no labels.
_base_ = "tencats_custom.py"
model = dict(
    fusion=dict(reach=0, summary=False),
    attention=None,
    temporal=dict(type="CATSVariant", summary=False, layers=1, noise=0.1, gain=20.0),
    head=dict(type="MMILHead"),
    unimodal_blend=0.0,
    losses=dict(mutual=None, hops=dict(type="HopLoss", weight=10.0)),
)
dataset = dict(noise_ratios=None)
