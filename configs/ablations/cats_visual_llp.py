# TEn-CATS, Table II: CATS on visual only.
_base_ = "cats_llp.py"

model = dict(gate=dict(modalities=["visual"]))
