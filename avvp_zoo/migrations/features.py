"""Recognizing the features that earlier releases extracted."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from avvp_zoo.migrations.code_hashes import iter_version_1_hashes
from avvp_zoo.registry import EXTRACTORS, get_registered_class
from avvp_zoo.utils.hashing import hash_values

# The visual extractors of the `valor` preset in release 0.1.0. A feature set that has them keeps them.
LEGACY_VALOR_VISUAL = [
    {"type": "OpenCLIP", "model": "ViT-L-14-quickgelu", "pretrained": "openai", "sampling": "valor"},
    {"type": "R2Plus1D", "weights": None},
]


def iter_equivalent_code_hashes(
    code_hash: str | None, extractor_config: Mapping[str, Sequence[Mapping[str, Any]]]
) -> Iterator[str | None]:
    """Yield each `code` that a release may have recorded for the extractors that now hash to `code_hash`.

    The hashes of version 1 come last, so a membership test computes them only if it needs them.
    """
    yield from (code_hash, None)  # The first releases recorded no hash.
    configs = [config for modality_configs in extractor_config.values() for config in modality_configs]
    for hashes in iter_version_1_hashes(get_registered_class(EXTRACTORS, config) for config in configs):
        yield hash_values(sorted(hashes.values()))
