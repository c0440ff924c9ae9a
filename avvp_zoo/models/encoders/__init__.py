from avvp_zoo.models.encoders.concepts import ConceptShares
from avvp_zoo.models.encoders.conv_transformer import ConvTransformerEncoder
from avvp_zoo.models.encoders.convolutional import AEnc, ConvEncoder, VEnc
from avvp_zoo.models.encoders.mlp import MLPEncoder
from avvp_zoo.models.encoders.projection import ELUEncoder, LinearEncoder
from avvp_zoo.models.encoders.token_map import TokenMapEncoder
