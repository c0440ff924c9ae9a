"""The modules of zero-shot checkpoints from earlier releases.

They are not registered, so nothing lists or suggests them. `MODELS` resolves their names as a last resort.
"""

from avvp_zoo.migrations.zero_shot.nearby_peak import NearbyPeakHead
from avvp_zoo.migrations.zero_shot.sparse_coding import SparseCoding
from avvp_zoo.migrations.zero_shot.version_3 import ConceptSharesV3, HysteresisHeadV3

LEGACY_MODULES = {
    cls.__name__: cls for cls in (SparseCoding, NearbyPeakHead, ConceptSharesV3, HysteresisHeadV3)
}
