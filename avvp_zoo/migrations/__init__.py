"""The code that only files from earlier releases need. Importing this does not import torch."""

from avvp_zoo.migrations.checkpoints import CHECKPOINT_STEPS
from avvp_zoo.migrations.features import LEGACY_VALOR_VISUAL, iter_equivalent_code_hashes
from avvp_zoo.migrations.predictions import fill_missing_prediction_fields
from avvp_zoo.migrations.results import RESULTS_STEPS
from avvp_zoo.migrations.untrained_heads import check_heads_learned, warn_of_untrained_heads
