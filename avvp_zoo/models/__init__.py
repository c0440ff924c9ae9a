"""Model modules. Importing this package registers all of them."""

import avvp_zoo.utils.workarounds
from avvp_zoo.models import (
    attention,
    decoders,
    encoders,
    fusion,
    heads,
    losses,
    parsers,
    teachers,
    temporal,
    text,
    transforms,
)
from avvp_zoo.models.slots import (
    Attention,
    Decoder,
    Encoder,
    Fusion,
    Gate,
    Head,
    IntervalDecoder,
    Loss,
    Targets,
    Teacher,
    Temporal,
    TextSource,
    Transform,
)
from avvp_zoo.structures import Attended, TextChoice
