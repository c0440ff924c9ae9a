"""User-defined modules. Its hash of version 1 is stored, so even a docstring must not change."""

from avvp_zoo.extraction.extractors import Extractor
from avvp_zoo.extraction.sampling import Sound
from avvp_zoo.models import Temporal
from avvp_zoo.registry import EXTRACTORS, MODELS

GAIN = 0.5


def format_row(row, width):
    """Return f-strings that Python 3.11, 3.12.1 and 3.14 each unparse differently."""
    return [
        f"{row['name']!r:>{width}}\n",
        f"""{row["it's"]} {{{f"{row['size']}"}}}""",
        f'''{row["""it's "big" too"""]}''',
    ]  # fmt: skip


@MODELS.register_module()
class StoredGain(Temporal):
    def forward(self, streams, classify):
        return streams.replace(streams.values * GAIN)


@EXTRACTORS.register_module()
class StoredConstant(Extractor):
    modality = "audio"
    reads = Sound(8000)

    def forward(self, batch):
        return batch.new_full((len(batch), 2), GAIN)
