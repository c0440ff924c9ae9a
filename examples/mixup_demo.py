_base_ = ["../configs/han_demo.py", "_base_.py"]

custom_imports = dict(imports=["mixup"])
model = dict(losses=dict(mixup=dict(type="MixupLoss", weight=0.5)))
