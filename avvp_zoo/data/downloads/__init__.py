"""Downloading the published datasets into a data root."""

from avvp_zoo.data.downloads.audioset import prepare_audioset20
from avvp_zoo.data.downloads.preparation import prepare_dataset
