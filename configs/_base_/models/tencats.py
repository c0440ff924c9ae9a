# TEn-CATS: CoLeaF with BiT before its attention, and CATS and a gate after it.
_base_ = "coleaf.py"

model = dict(
    text_source=dict(
        type="PredictedText", templates=dict(audio="This is the sound of {}", visual="This is a photo of {}")
    ),
    fusion=dict(type="BiT", residual=True),
    temporal=dict(type="CATS", max_hop=9, top_k=3, temperature=1.0),
    gate=dict(type="GatedFusion"),
)
