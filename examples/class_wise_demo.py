_base_ = ["../configs/han_demo.py", "_base_.py"]

custom_imports = dict(imports=["smoothing", "class_wise"])
model = dict(
    temporal=[dict(type="LocalSmoothing"), dict(type="ClassWiseBlock")],  # These run in order.
    head=dict(type="ClassWiseHead"),
)
