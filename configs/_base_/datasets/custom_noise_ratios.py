# For the methods that denoise labels as JoMoLD does. LLP's ratios are published, and yours are estimated.
_base_ = "custom.py"
stages = dict(
    estimator=dict(type="Train", config="jomold_estimator_custom"),
    noise=dict(type="NoiseRatios", checkpoint="@estimator"),
)
dataset = dict(noise_ratios="@noise")
