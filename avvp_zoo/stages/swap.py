"""MA's refinement of labels by swapping tracks between videos (Wu and Yang, CVPR 2021)."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from avvp_zoo.config.settings import Settings
from avvp_zoo.data.features.compatibility import check_data_compatibility
from avvp_zoo.data.features.pseudo_labels import LabelRecord
from avvp_zoo.data.loader import Loader
from avvp_zoo.engine.staging import Stage, StageInputs, StageNeeds
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.registry import STAGES
from avvp_zoo.stages.pseudo_labels import write_labels
from avvp_zoo.structures import MODALITIES, Batch
from avvp_zoo.utils.console import logger


def draw_partners(labels: np.ndarray, seed: int) -> np.ndarray:
    """Return for each video the index of one with disjoint labels, or its index if there is none."""
    rng = np.random.default_rng(seed)
    partners = np.arange(len(labels))
    label_sets, label_set_indices = np.unique(labels, axis=0, return_inverse=True)
    for index, label_set in enumerate(label_sets):
        videos = np.flatnonzero(label_set_indices == index)
        disjoint_videos = np.flatnonzero(~labels[:, label_set].any(1))
        if len(disjoint_videos):
            partners[videos] = rng.choice(disjoint_videos, len(videos))
    return partners


@torch.no_grad()
def predict_with_swapped_tracks(model: SingleBranchParser, batch: Batch, partner_batch: Batch) -> np.ndarray:
    """Return (3, B, 2, C) video probabilities: intact, with the visual track swapped, with the audio one."""
    # The partner's track is tiled or truncated to the video's length.
    partner_lengths = partner_batch.mask.sum(1, keepdim=True)
    time_indices = torch.arange(batch.mask.shape[1], device=batch.mask.device) % partner_lengths
    videos = torch.arange(len(time_indices), device=time_indices.device)[:, None]

    def swap_track(modality: str) -> Batch:
        track: list[Tensor] = [stream[videos, time_indices] for stream in partner_batch.inputs[modality]]
        return replace(batch, inputs=batch.inputs | {modality: track})

    batches = (batch, swap_track("visual"), swap_track("audio"))
    prob = [model(variant).modality_prob for variant in batches]
    return torch.stack(prob).transpose(1, 2).numpy(force=True)


def compute_removal_mask(
    labels: np.ndarray, intact: np.ndarray, audio_only: np.ndarray, visual_only: np.ndarray
) -> np.ndarray:
    """Return (N, 2, C), from (N, C) labels and each pass's (N, 2, C) probabilities."""
    label_mask = labels[:, None] > 0
    error_rate = ((intact > 0.5) != label_mask).mean(0)
    error_rate = error_rate / error_rate.max(1, keepdims=True).clip(1e-12)
    single_track_prob = np.stack([audio_only.max(1), visual_only.max(1)], 1)
    return label_mask & (single_track_prob < 0.5 * error_rate)


@STAGES.register_module()
@dataclass
class SwapLabel(Stage):
    """Generates MA's per-modality labels by swapping tracks between videos. Its output is their directory.

    A label is removed from a modality if the model no longer detects it once the other modality's track comes
    from an unrelated video. The pseudo labels are the same throughout a video.

    Args:
        checkpoint: The checkpoint of a model that was trained on the video-level labels.
    """

    checkpoint: str

    def needs(self, settings: Settings) -> StageNeeds:
        return StageNeeds(
            teacher=self.checkpoint,
            modalities=MODALITIES,
            modality_reason="it keeps one modality of a video and takes the other from an unrelated video",
        )

    def check(self, inputs: StageInputs) -> None:
        assert inputs.teacher is not None
        check_data_compatibility(inputs.teacher.spec, inputs.data["train"], self.checkpoint)

    def run(self, inputs: StageInputs, folder: Path, device: torch.device) -> Path:
        assert inputs.teacher is not None
        train = inputs.data["train"]
        dataset = train.dataset
        check_data_compatibility(inputs.teacher.spec, train, self.checkpoint)
        partners = draw_partners(train.labels, inputs.seed)
        loader = Loader(train, device)
        video_indices = {name: index for index, name in enumerate(train.names)}
        prob = np.empty((3, len(train), 2, len(dataset.classes)), np.float32)
        for batch in (data_batch["batch"] for data_batch in loader):
            videos = np.array([video_indices[name] for name in batch.names])
            prob[:, videos] = predict_with_swapped_tracks(
                inputs.teacher, batch, loader.gather(partners[videos])
            )
        removed = compute_removal_mask(train.labels, *prob)
        removed[partners == np.arange(len(train))] = False
        if train.modality_labels is not None:  # Only a label of unknown modality is estimated.
            removed &= ~train.modality_labels.any(1, keepdims=True)
        for modality, removed_labels in zip(MODALITIES, removed.swapaxes(0, 1)):
            logger.info(
                f"{removed_labels.sum():,} of the {train.labels.sum():,} video-level labels are removed from "
                f"the {modality} modality."
            )
            labels = np.repeat(train.labels & ~removed_labels, train.lengths, axis=0)
            write_labels(
                dataset.get_label_files(folder)[modality],
                inputs,
                labels,
                LabelRecord(dataset.classes, masked=True),
            )
        return folder
