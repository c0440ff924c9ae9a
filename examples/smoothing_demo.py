_base_ = ["../configs/han_demo.py", "_base_.py"]  # From any other directory: "avvp_zoo::han_demo.py".

custom_imports = dict(imports=["smoothing"])  # smoothing.py, beside this file
model = dict(temporal=dict(type="LocalSmoothing", reach=2))
