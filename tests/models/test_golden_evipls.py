"""Parity of EviPLS with its authors' recorded outputs: both rounds' steps, and the labels before each."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from golden import generate_tensors, load_manifest, load_recorded_outputs
from models.test_golden_baselines import assert_outputs, assert_step, get_input_streams, split_by_modality

from avvp_zoo.checkpoints.conversion import convert_checkpoint
from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.config import load_settings
from avvp_zoo.models.losses.swapping import SoundSwapBCE, choose_donors
from avvp_zoo.registry import STAGES
from avvp_zoo.stages import refine, soft
from avvp_zoo.structures import MODALITIES, Batch

EXPECTED = load_recorded_outputs("evipls")
# The shift makes the videos' audio similar, as in real data, so that uncertainty also affects the donors.
INPUTS = {
    name: x + np.float32(load_manifest("evipls")["input_shift"].get(name, 0))
    for name, x in generate_tensors("evipls", "inputs").items()
}


def build_stage(name):
    return STAGES.build(load_settings("evipls_llp").stages[name])


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    directory = tmp_path_factory.mktemp("evipls")
    state_dicts = {
        network: {key: torch.tensor(value) for key, value in generate_tensors("evipls", network).items()}
        for network in ("model_audio", "model_video")
    }
    rng_states = {"torch_rng": torch.get_rng_state(), "random_rng": random.getstate()}
    rng_states |= {"numpy_rng": np.random.get_state(), "cuda_rng": None}
    torch.save(state_dicts | rng_states, directory / "seed6_round2.pt")
    assert (
        convert_checkpoint("evipls", directory / "seed6_round2.pt", directory / "converted.pth")
        == "evipls_llp"
    )
    checkpoint = Checkpoint.load(directory / "converted.pth")
    inputs = get_input_streams("nrep", INPUTS)
    batch = Batch(
        names=[""] * 8,
        inputs={m: list(map(torch.tensor, arrays)) for m, arrays in zip(MODALITIES, inputs)},
        mask=torch.ones(8, 10).bool(),
        labels=torch.tensor(EXPECTED["labels"]).float(),
    )
    # Evaluation mode is the training step with all dropout at 0.
    model = checkpoint.build()
    return SimpleNamespace(method="evipls", model=model, batch=batch, expected=EXPECTED, spec=checkpoint.spec)


def test_evipls_outputs_match_golden(case):
    assert_outputs(case, 1e-5)
    assert case.spec.lineage.validation_chose == {"thresholds"}


@pytest.mark.parametrize("labels", ["", "refined/"], ids=["hard labels", "refined labels"])
def test_evipls_losses_and_gradients_match_golden(case, labels):
    case.batch = replace(case.batch, pseudo_labels=split_by_modality(EXPECTED[f"{labels}pseudo_labels"]))
    assert_step(case, labels)

    with torch.no_grad():
        terms = case.model(case.batch, mode="loss")
    for network, prefix, swap_weights in [
        ("model_audio", "loss_", (0, 0.5)),
        ("model_video", "loss_visual_branch_", (0.5, 1.5)),
    ]:
        recorded_losses = {
            key.rpartition("/")[2]: x for key, x in EXPECTED.items() if key.startswith(labels + network)
        }
        expected = {
            ("pseudo_labels",): recorded_losses["ps_loss"],
            ("modality",): recorded_losses["mel_loss"],
            ("video", "joint_segments"): 0.01 * recorded_losses["tel_loss"],
            ("contrast", "time_weights"): recorded_losses["fbcl_loss"],
            ("swap",): np.dot(
                swap_weights, [recorded_losses["loss_audio_mix"], recorded_losses["loss_video_mix"]]
            ),
        }
        for names, value in expected.items():
            assert sum(terms[prefix + name] for name in names).item() == pytest.approx(value, rel=1e-5), names


def test_mean_audio_counts_each_token_once(case):
    mean_audio = case.model.branch.encoder(case.batch).extras["mean_audio"]
    np.testing.assert_allclose(mean_audio, INPUTS["clap"].mean(1), atol=1e-6)


def test_choose_donors_matches_golden():
    mean_audio, uncertainty = (torch.tensor(EXPECTED[f"mining/{key}"]) for key in ("sound", "uncertainty"))
    min_uncertainty = SoundSwapBCE().least_uncertainty
    assert (
        choose_donors(mean_audio, uncertainty, min_uncertainty).tolist() == EXPECTED["mining/donors"].tolist()
    )


def test_first_round_pseudo_labels_match_golden():
    validation_logits, logits = EXPECTED["rule/logits"].reshape(2, -1, 25)
    validation_labels, labelled = EXPECTED["rule/labels"].repeat(10, 1)
    segment_labels = EXPECTED["rule/dense_labels"].reshape(-1, 25)
    thresholds = soft.fit_thresholds(validation_logits, validation_labels, segment_labels, keep_absent=True)
    labels = soft.compute_soft_labels(logits, labelled, thresholds, build_stage("labels").temperature)
    np.testing.assert_array_equal(labels, EXPECTED["rule/pseudo_labels"].reshape(-1, 25))


def test_second_round_pseudo_labels_match_golden(case):
    with torch.no_grad():
        evidence = case.model(case.batch).extras["segment_evidence"].movedim(0, 2).numpy()
    labels = refine.refine_labels(EXPECTED["pseudo_labels"], evidence, build_stage("refined").blend)
    np.testing.assert_allclose(labels, EXPECTED["refined/pseudo_labels"], atol=1e-5)
