"""Seeded predictions near a split's ground truth. official_scores.json records their official scores."""

import numpy as np

from avvp_zoo.data.datasets.segment_labels import to_segment_labels
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.structures import SPLITS


def make_lengths_near_last_event(dataset, split):
    """LFAV publishes no durations. With these, some events run past their video's end."""
    events = dataset.events(split)
    last_offset = np.ones(len(dataset.videos(split).names), np.int64)
    np.maximum.at(
        last_offset, events.video, np.where(events.offset > 3600, events.onset, events.offset).astype(int)
    )
    return last_offset + np.arange(len(last_offset)) % 4 - np.minimum(last_offset // 21, 2)


def make_perturbed_predictions(dataset, split, lengths, false_class_prob):
    """The truth, shifted in time, with noise that lasts a few seconds, and with some classes gated off.

    It is in fp64, because the order of equal probabilities differs between processors.
    """
    rng = np.random.RandomState(SPLITS.index(split))  # Its stream is the same in every NumPy version.
    truth = np.roll(to_segment_labels(dataset.events(split), dataset, lengths), 1, axis=0)
    slow_noise = np.repeat(rng.random_sample((len(truth) // 4 + 1, *truth.shape[1:])), 4, axis=0)[
        : len(truth)
    ]
    prob = 0.44 * truth + 0.52 * slow_noise + 0.04 * rng.random_sample(truth.shape)
    in_video = np.maximum.reduceat(truth, lengths.cumsum() - lengths)
    modality_prob = 1.0 * (rng.random_sample(in_video.shape) < np.where(in_video, 0.9, false_class_prob))
    decisions = (prob >= 0.5) & np.repeat(modality_prob >= 0.5, lengths, axis=0)
    return Predictions(dataset.videos(split).names, dataset.classes, lengths, decisions, prob, modality_prob)
