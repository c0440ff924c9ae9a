# TeMTG's graph, whose hops are the same for every class, behind TEn-CATS's gate.
_base_ = "temporal_none_custom.py"

model = dict(temporal=dict(type="MultiHopGAT", max_hop=4, heads=4), gate=dict(type="GatedFusion"))
