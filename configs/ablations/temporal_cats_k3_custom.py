# TEn-CATS's graph and gate, with the paper's k = 3 hops for each segment.
_base_ = "temporal_none_custom.py"

model = dict(temporal=dict(type="CATS", max_hop=9, top_k=3, temperature=1.0), gate=dict(type="GatedFusion"))
