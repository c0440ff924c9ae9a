# VALOR++ reads CLAP and CLIP features, which also give it its pseudo labels.
_base_ = "valor_custom.py"
model = dict(attention=dict(layers=4))
stages = dict(labels=dict(type="Label"))
dataset = dict(pseudo_labels="@labels")
