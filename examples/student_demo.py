# A teacher, its labels and a student, in one `avvp train examples/student_demo.py`.
_base_ = "../configs/han_demo.py"

stages = dict(
    teacher=dict(type="Train", config="recommended_custom", options={"train_cfg.max_epochs": 10}),
    labels=dict(type="Label", checkpoint="@teacher"),
)
dataset = dict(pseudo_labels="@labels")
model = dict(losses=dict(modality=None, pseudo_labels=dict(type="PseudoLabelBCE")))
