# MA's last stage, which learns from labels that are refined for each modality.
_base_ = "ma_base.py"
model = dict(losses=dict(video=dict(type="RefinedVideoBCE"), modality=dict(type="PseudoVideoBCE")))
