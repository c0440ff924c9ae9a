# EviPLS as its released code has it: NREP's two models, with one more loss and another threshold.
_base_ = "nrep.py"

# NREP's code doubles these three terms, and EviPLS's does not.
_losses = dict(
    video=dict(weight=0.01), joint_segments=dict(weight=0.01), modality=dict(weight=1.0, summed=True)
)
model = dict(
    losses=dict(**_losses, swap=dict(type="SoundSwapBCE", weight=0.5, audio=0.0, visual=1.0)),
    visual_losses=dict(**_losses, swap=dict(type="SoundSwapBCE", weight=0.5, audio=1.0, visual=3.0)),
    decoder=dict(video_threshold=(0.36, 0.45)),
)
