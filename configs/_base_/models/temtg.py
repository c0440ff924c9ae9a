# TeMTG: CoLeaF with text fused before its attention, and a fixed graph after it.
_base_ = "coleaf.py"

model = dict(
    text_source=dict(
        type="PredictedText",
        templates=dict(
            audio="This is the sound of {} audio event", visual="This is the image of {} visual event"
        ),
    ),
    fusion=dict(type="MLPFusion"),
    temporal=dict(type="MultiHopGAT", max_hop=4, heads=4),
)
