# JoMoLD's first stage. `avvp noise` turns its checkpoint into noise ratios.
_base_ = "jomold.py"

model = dict(
    attention=dict(cross_attention=False),
    targets=dict(_delete_=True, type="SmoothedTargets", smoothing=(0.0, 0.1)),
    losses=dict(modality=dict(audio=1.0)),
)
