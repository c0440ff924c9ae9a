# TEn-CATS, Table II: BiT only. The last row, BiT + CATS, is tencats_llp.
_base_ = "../tencats_llp.py"

model = dict(temporal=None, gate=None)
