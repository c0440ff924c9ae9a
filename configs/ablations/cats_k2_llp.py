# TEn-CATS's sweep over k, the hops that each segment keeps. k = 3 is cats_llp.
_base_ = "cats_llp.py"

model = dict(temporal=dict(top_k=2))
