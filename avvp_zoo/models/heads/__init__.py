from avvp_zoo.models.heads.boundaries import BoundaryHead, pool_proposals
from avvp_zoo.models.heads.cross_evidence import CrossEvidenceHead
from avvp_zoo.models.heads.evidential import EvidentialHead
from avvp_zoo.models.heads.grouping import GroupingHead
from avvp_zoo.models.heads.hysteresis import HysteresisHead
from avvp_zoo.models.heads.label_queries import LEAPHead
from avvp_zoo.models.heads.pooling import ATPHead, ClassWiseMMILHead, MMILHead, UnimodalHead, attention_pool
from avvp_zoo.models.heads.posterior import PosteriorHead
from avvp_zoo.models.heads.text_space import TextSpaceHead
