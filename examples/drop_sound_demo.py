_base_ = ["../configs/han_demo.py", "_base_.py"]

custom_imports = dict(imports=["drop_sound"])
model = dict(transforms=[dict(type="DropSound", rate=0.2)])
