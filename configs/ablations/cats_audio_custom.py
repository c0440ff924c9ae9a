# TEn-CATS, Table II: CATS on audio only.
_base_ = "cats_custom.py"

model = dict(gate=dict(modalities=["audio"]))
