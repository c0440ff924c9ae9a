_base_ = ["../configs/han_demo.py", "_base_.py"]

custom_imports = dict(imports=["second_view"])
model = dict(losses=dict(consistency=dict(type="NoiseConsistencyLoss", noise=0.5, epochs=(2, None))))
