_base_ = ["../configs/han_demo.py", "_base_.py"]

custom_imports = dict(imports=["text_head"])
model = dict(head=dict(type="TextHead"))
