# The backbone of the temporal_* ablations: HAN without its attention, so that a temporal module is the only
# path between segments.
_base_ = "../han_custom.py"

model = dict(width=128, encoder=dict(type="ELUEncoder", dropout=0.3), attention=None)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
