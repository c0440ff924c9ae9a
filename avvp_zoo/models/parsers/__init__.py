from avvp_zoo.models.parsers.anchor_reference import AnchorReferenceParser
from avvp_zoo.models.parsers.branch import Branch
from avvp_zoo.models.parsers.modality_pair import ModalityPairParser
from avvp_zoo.models.parsers.single import SingleBranchParser
