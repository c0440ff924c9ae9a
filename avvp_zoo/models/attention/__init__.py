from avvp_zoo.models.attention.class_tokens import TokenTransformer
from avvp_zoo.models.attention.cooccurrence import CooccurrenceAttention
from avvp_zoo.models.attention.han import ClassTokenAttention, HANAttention, TwoViewHANAttention
from avvp_zoo.models.attention.pyramid import MMPyramid
from avvp_zoo.models.attention.unimodal import UnimodalTransformer
