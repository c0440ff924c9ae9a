# TEn-CATS, Table II: BiT only. The last row, BiT + CATS, is tencats_custom.
_base_ = "../tencats_custom.py"

model = dict(temporal=None, gate=None)
