"""Parity with the authors' code, from its recorded outputs."""

import random

import numpy as np
import pytest
import torch
from golden import generate_tensors, load_recorded_outputs

from avvp_zoo import f_scores, load_model
from avvp_zoo.checkpoints.conversion import convert_checkpoint
from avvp_zoo.checkpoints.converters import CONVERTERS
from avvp_zoo.checkpoints.converters.rules import rename_key
from avvp_zoo.data.features.resampling import pool_clap_token_map
from avvp_zoo.structures import MODALITIES, Batch, Clock


@pytest.fixture
def load_golden(tmp_path):
    def load_case(method, networks):
        state_dicts = {
            checkpoint_key: {
                key: torch.from_numpy(value)
                for key, value in generate_tensors(method, manifest_group).items()
            }
            for checkpoint_key, manifest_group in networks.items()
        }
        extras = {"numpy_rng": np.random.get_state(), "random_rng": random.getstate(), "epochs": 10}
        torch.save(
            state_dicts | extras if method == "coleaf" else state_dicts["model"], tmp_path / "original.pt"
        )
        convert_checkpoint(method, tmp_path / "original.pt", tmp_path / "converted.pth")

        expected, inputs = load_recorded_outputs(method), generate_tensors(method, "inputs")
        if method == "valor":
            audio, frames = np.stack([pool_clap_token_map(x, 10) for x in inputs["clap"]]), inputs["clip"]
        else:
            audio, frames = inputs["vggish"], inputs["res152"].reshape(-1, 10, 8, 2048)
        pseudo_labels = torch.tensor(expected["pseudo_labels"]).float().unbind(2) if method == "valor" else ()
        batch = Batch(
            names=[""] * len(audio),
            inputs={
                "audio": [torch.tensor(audio)],
                "visual": [torch.tensor(frames), torch.tensor(inputs["r2plus1d_18"])],
            },
            mask=torch.ones(len(audio), 10, dtype=torch.bool),
            labels=torch.tensor(expected["labels"]).float(),
            pseudo_labels=dict(zip(MODALITIES, pseudo_labels)),
        )
        # Evaluation mode is the training step with all dropout at 0.
        return load_model(tmp_path / "converted.pth"), batch, expected

    return load_case


def assert_probabilities(prediction, expected, prefix=""):
    actual = {
        "segment_prob": prediction.segment_prob.permute(1, 2, 0, 3),
        "audio_prob": prediction.modality_prob[0],
        "visual_prob": prediction.modality_prob[1],
    }
    for key, value in actual.items():
        np.testing.assert_allclose(value.detach(), expected[prefix + key], atol=1e-4, rtol=0, err_msg=key)


def assert_gradient_norms(model, expected, method, prefix=""):
    actual_norms = {name: p.grad.norm().item() for name, p in model.named_parameters()}
    expected_norms = {}
    for key in (key for key in expected if key.startswith(f"{prefix}grad_norm/")):
        network, name = key.removeprefix(f"{prefix}grad_norm/").split("/")
        expected_norms[
            rename_key(CONVERTERS[method].networks[network.replace("anchor", "model")], name)[0]
        ] = float(expected[key])
    assert actual_norms.keys() == expected_norms.keys()
    # The bias of a softmax's scores has a gradient of exactly 0, so both sides hold only rounding there.
    for name, norm in expected_norms.items():
        tolerance = (
            1e-5 * expected_norms[name.replace("bias", "weight")]
            if "_attention" in name and "head" in name
            else 0
        )
        assert actual_norms[name] == pytest.approx(norm, rel=1e-3, abs=tolerance), name


@pytest.mark.parametrize("method", ["han", "valor"])
def test_single_branch_method_matches_golden(load_golden, method):
    model, batch, expected = load_golden(method, {"model": "model"})
    prediction = model(batch)
    assert_probabilities(prediction, expected)
    np.testing.assert_allclose(prediction.video_prob.detach(), expected["video_prob"], atol=1e-4, rtol=0)
    loss = sum(model(batch, mode="loss").values())
    assert loss.item() == pytest.approx(float(expected["loss"]), rel=1e-3)
    loss.backward()
    assert_gradient_norms(model, expected, method)


COLEAF_NETWORKS = {
    "model": "anchor",
    "reference_audio": "reference_audio",
    "reference_visual": "reference_visual",
}


def test_coleaf_anchor_only_checkpoint_matches_golden(load_golden):
    model, batch, expected = load_golden("coleaf", {"model": "anchor"})
    assert_probabilities(model(batch), expected)
    full, unimodal = model.predict_full_and_unimodal(batch, with_unimodal=True)
    assert_probabilities(full, expected, "full/")
    assert_probabilities(unimodal, expected, "unimodal/")
    outputs = {"video_prob": full.video_prob, "video_uncertainty": full.extras["video_uncertainty"]}
    outputs |= {
        f"{m}_uncertainty": value for m, value in zip(MODALITIES, full.extras["modality_uncertainty"])
    }
    for key, value in outputs.items():
        np.testing.assert_allclose(value.detach(), expected[f"full/{key}"], atol=1e-4, rtol=0)


def test_coleaf_reference_branch_matches_golden(load_golden):
    model, batch, expected = load_golden("coleaf", COLEAF_NETWORKS)
    reference, _ = model.reference(batch)
    actual = {
        "video": reference.modality_prob,
        "segment": reference.segment_prob,
        "token": reference.extras["token_prob"],
    }
    for kind, values in actual.items():
        for modality, value in zip(MODALITIES, values):
            np.testing.assert_allclose(
                value.detach(), expected[f"reference_{modality}/{kind}_prob"], atol=1e-4, rtol=0
            )


@pytest.mark.parametrize("clock", [Clock(1, 0), Clock(2, 1), Clock(4, 0)])
def test_coleaf_training_step_matches_golden(load_golden, clock):
    model, batch, expected = load_golden("coleaf", COLEAF_NETWORKS)
    prefix, steps = f"epoch{clock.epoch}_batch{clock.batch}/", []
    model.reference_objective.register_forward_pre_hook(lambda module, args: steps.append(args[0]))
    terms = model(batch, clock=clock, mode="loss")
    anchor = sum(term for name, term in terms.items() if "reference" not in name)
    assert anchor.item() == pytest.approx(float(expected[f"{prefix}loss_anchor"]), rel=1e-3)

    objective = model.reference_objective
    for index, modality in enumerate(MODALITIES):
        np.testing.assert_allclose(steps[0].targets[index], expected[f"{prefix}{modality}_target"], rtol=1e-3)
        loss = sum(
            objective.schedules[name][0]
            * getattr(term, f"{modality}_weight")
            * term.compute_terms(steps[0])[index]
            for name, term in objective.terms.items()
            if name.replace("loss_", "loss_reference_") in terms
        )
        assert loss.item() == pytest.approx(float(expected[f"{prefix}loss_reference_{modality}"]), rel=1e-3)
    sum(terms.values()).backward()
    assert_gradient_norms(model, expected, "coleaf", prefix)


def test_f_scores_match_official_scorer():
    expected = load_recorded_outputs("f_scores")
    actual = f_scores(expected.pop("predicted"), expected.pop("true"))
    assert len(expected) == 10
    assert {key: actual[key] for key in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, abs=1e-9
    )
