# TEn-CATS's sweep over k, the hops that each segment keeps.
_base_ = "temporal_cats_k3_custom.py"

model = dict(temporal=dict(top_k=5))
