# MA's first stage: HAN with a contrastive loss.
_base_ = "han.py"
model = dict(losses=dict(contrast=dict(type="AttendedAudioNCE")), decoder=dict(type="ModalityGateDecoder"))
