_base_ = ["../configs/han_demo.py", "_base_.py"]

custom_imports = dict(imports=["mean_teacher"])
model = dict(
    teacher=dict(type="MovingAverageTeacher", decay=0.99),
    losses=dict(teacher_labels=dict(type="TeacherLabelBCE", weight=2.0, epochs=(2, None))),
)
