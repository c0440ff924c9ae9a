# TEn-CATS, Table II: CATS on audio only.
_base_ = "cats_llp.py"

model = dict(gate=dict(modalities=["audio"]))
