# TEn-CATS, Table II: CATS on both modalities.
_base_ = "../tencats_custom.py"

model = dict(text_source=None, fusion=None)
