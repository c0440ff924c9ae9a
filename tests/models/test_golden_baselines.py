"""Parity of MA, MGN, LSLD, LEAP, NREP, MM-CSE and UWAV with their authors' recorded outputs."""

import json
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from golden import generate_tensors, load_manifest, load_recorded_outputs
from tiny_data import save_array, write_unav100

from avvp_zoo.checkpoints.conversion import convert_checkpoint
from avvp_zoo.checkpoints.converters import CONVERTERS
from avvp_zoo.checkpoints.converters.rules import rename_key
from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.checkpoints.open_vocabulary import build_class_text_requests, replace_classes
from avvp_zoo.config import load_settings
from avvp_zoo.data.datasets.llp_classes import LLP_CLASSES
from avvp_zoo.data.features.resampling import pool_clap_token_map, window_clap_token_map
from avvp_zoo.models import grouping
from avvp_zoo.models.losses import SimilarityLoss
from avvp_zoo.stages import soft, subsets, swap
from avvp_zoo.structures import MODALITIES, Batch

CLASSES = [row.name for row in LLP_CLASSES]


def split_by_modality(array):
    return dict(zip(MODALITIES, torch.tensor(array).float().unbind(2)))


def write_uwav_tables(root, clap, clip):
    for model, table in {"CLAP": clap, "CLIP": clip}.items():
        save_array(root / f"feats_{model}/event_feats/all_event_feats.npy", table)


def write_class_files(method, inputs, root):
    root.mkdir()
    if method == "leap":
        torch.save(dict(zip(CLASSES, torch.tensor(inputs["glove"]))), root / "llp_label_glove_embeddings.pt")
    if method == "uwav_teacher":
        path = write_unav100(root) / "annotations/unav100_annotations.json"
        annotations = json.loads(path.read_text())
        events = [{"segment": [0, 1], "label": f"sound {c}", "label_id": c} for c in range(100)]
        annotations["database"]["_test0"]["annotations"] = events
        path.write_text(json.dumps(annotations))
        write_uwav_tables(root, inputs["clap_text"], inputs["clip_text"])


def get_input_streams(method, x):
    if "vggish" in x:
        return [x["vggish"]], [x["res152"].reshape(-1, 10, 8, 2048), x["r2plus1d_18"]]
    if method == "lsld":
        return [x["clap"]], [x["clip"].reshape(-1, 10, 8, 512)]
    if method == "uwav_teacher":
        return [x["clap"]], [x["clip"]]
    to_segments = window_clap_token_map if method == "nrep" else pool_clap_token_map
    return [np.stack([to_segments(token_map, 10) for token_map in x["clap"]])], [x["clip"], x["r2plus1d_18"]]


@pytest.fixture
def load_golden(tmp_path):
    def load_case(method, options=None, **spec):
        expected = load_recorded_outputs(method)
        scale, fixed, input_scale = (
            load_manifest(method).get(key, {}) for key in ("scale", "fixed", "input_scale")
        )
        state_dicts = {
            network: {
                key: torch.tensor(fixed.get(f"model.{key}", value * scale.get(f"model.{key}", 1))).float()
                for key, value in generate_tensors(method, network).items()
            }
            for network in CONVERTERS[method].networks
        }
        inputs = {k: x * input_scale.get(k, 1) for k, x in generate_tensors(method, "inputs").items()}
        torch.save(
            state_dicts if method in ("nrep", "lsld") else state_dicts["model"], tmp_path / "original.pt"
        )
        write_class_files(method, inputs, tmp_path / "root")
        config = convert_checkpoint(
            method, tmp_path / "original.pt", tmp_path / "converted.pth", tmp_path / "root"
        )
        checkpoint = Checkpoint.load(tmp_path / "converted.pth")
        checkpoint = replace(checkpoint, spec=replace(checkpoint.spec, **spec))
        batch = Batch(
            names=[""] * 8,
            inputs={
                m: list(map(torch.tensor, arrays))
                for m, arrays in zip(MODALITIES, get_input_streams(method, inputs))
            },
            mask=torch.tensor(expected.get("mask", np.ones((8, 10)))).bool(),
            labels=torch.tensor(expected["labels"]).float(),
            pseudo_labels=split_by_modality(expected["pseudo_labels"]) if "pseudo_labels" in expected else {},
        )
        # Evaluation mode is the training step with all dropout at 0.
        model = checkpoint.build(load_settings(config, options).model)
        return SimpleNamespace(
            method=method, model=model, batch=batch, expected=expected, checkpoint=checkpoint, inputs=inputs
        )

    return load_case


def assert_outputs(case, tolerance=1e-4):
    with torch.no_grad():
        prediction = case.model(case.batch)
    mask = case.batch.mask[..., None, None]
    actual = {
        "segment_prob": prediction.segment_prob.permute(1, 2, 0, 3) * mask,
        "decisions": case.model.decoder(prediction).permute(1, 2, 0, 3) * mask,
        "audio_prob": prediction.modality_prob[0],
        "visual_prob": prediction.modality_prob[1],
        "video_prob": prediction.video_prob,
    }
    for key in actual.keys() & set(case.expected):
        np.testing.assert_allclose(
            actual[key].float(), case.expected[key], atol=tolerance, rtol=0, err_msg=key
        )


def assert_step(case, prefix=""):
    case.model.zero_grad()
    loss = sum(case.model(case.batch, mode="loss").values())
    assert loss.item() == pytest.approx(float(case.expected[f"{prefix}loss"]), rel=1e-4)
    loss.backward()
    squared_norms = Counter()
    for key in (key for key in case.expected if key.startswith(f"{prefix}grad_norm/")):
        network, name = key.removeprefix(f"{prefix}grad_norm/").split("/")
        squared_norms[rename_key(CONVERTERS[case.method].networks[network], name)[0]] += (
            float(case.expected[key]) ** 2
        )
    actual_norms = {
        name: p.grad.norm().item() for name, p in case.model.named_parameters() if p.grad is not None
    }
    assert actual_norms == pytest.approx(
        {name: value**0.5 for name, value in squared_norms.items()}, rel=1e-3, abs=1e-6
    )


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("lsld", {}),
        ("leap", {}),
        ("nrep", {}),
        ("mmcse", {"model.losses.orthogonality.visual_mean_first": True}),
    ],
)
def test_baseline_matches_golden(load_golden, method, options):
    case = load_golden(method, options)
    assert_outputs(case)
    assert_step(case)


def test_similarity_loss_matches_golden_on_opposed_features():
    expected = load_recorded_outputs("leap")
    labels = torch.tensor(expected["labels"]).float()
    step = SimpleNamespace(
        prediction=SimpleNamespace(
            features=torch.tensor(expected["similarity/features"]).permute(2, 0, 1, 3)
        ),
        batch=Batch([], {}, torch.ones(8, 10).bool(), labels, split_by_modality(expected["pseudo_labels"])),
        labels=labels,
        modalities=MODALITIES,
    )
    assert SimilarityLoss()(step).item() == pytest.approx(float(expected["similarity/loss"]), rel=1e-4)


def test_mgn_matches_golden(load_golden, monkeypatch):
    case = load_golden("mgn")
    assert_outputs(case, 1e-5)
    assert_step(case)
    monkeypatch.setattr(
        grouping, "sample_gumbel_noise", lambda _: torch.tensor(case.expected["gumbel/noise"])
    )
    case.model.branch.attention.regroup_audio.train()
    assert_step(case, "gumbel/")


def test_ma_matches_golden(load_golden):
    case = load_golden("ma", {"model.losses.video.follow_audio": True})
    expected = case.expected
    assert_outputs(case)
    remaining_labels = expected["labels"][:, None] * (1 - expected["removed"])
    case.batch = replace(case.batch, pseudo_labels=split_by_modality(remaining_labels[:, None].repeat(10, 1)))
    assert_step(case)

    names = ("prob", "prob_own_audio", "prob_own_visual")
    prob = swap.predict_with_swapped_tracks(
        case.model, case.batch, case.batch.map(lambda x: x[expected["swap/partner"]])
    )
    np.testing.assert_allclose(prob, [expected[f"swap/{name}"] for name in names], atol=1e-4)
    for rule in ("swap", "rule"):
        removed = swap.compute_removal_mask(*(expected[f"{rule}/{name}"] for name in ("labels", *names)))
        assert removed.any()
        assert np.array_equal(removed, expected[f"{rule}/removed"])

    case.model = case.checkpoint.build(load_settings("ma_base_llp").model)
    assert_step(case, "base/")


def test_lsld_pseudo_labels_match_golden():
    rule = {k.removeprefix("rule/"): v for k, v in load_recorded_outputs("lsld").items()}
    phrases = [load_settings("lsld_llp").stages["labels"]["phrases"][name] for name in CLASSES]
    features = {"clap": rule["clap"], "clip": rule["clip"].reshape(24, 10, 8, 24).mean(2)}
    for index, (model, prefix) in enumerate(zip(features, subsets._PREFIXES.values())):
        table = dict(zip(rule[f"{model}_prompts"], rule[f"{model}_text"]))

        def embed(prompts, table=table):
            # The authors embed nothing for a video of over three classes, nor for an audio-only class.
            return np.stack([table.get(prompt, np.ones(24)) for prompt in prompts])

        embeddings = embed(subsets.build_subset_prompts(rule["labels"], phrases, prefix))
        labels = subsets.select_nearest_subsets(features[model], rule["labels"], embeddings)
        assert np.array_equal(labels, rule["denoised"][:, :, index].reshape(240, 25))
    final = subsets.reweight_labels(labels, features["clip"].reshape(240, 24), embed(CLASSES))
    np.testing.assert_allclose(final, rule["final"][:, :, 1].reshape(240, 25), atol=1e-5)


def test_uwav_student_matches_golden(load_golden):
    expected = load_recorded_outputs("uwav")
    labelled = expected["labels"].repeat(10, 0) > 0
    for m in range(2):
        labels = soft.compute_soft_labels(
            expected["teacher_logits"][:, :, m].reshape(80, 25), labelled, expected["thresholds"][m], 2
        )
        np.testing.assert_allclose(labels, expected["pseudo_labels"][:, :, m].reshape(80, 25), atol=1e-6)
    case = load_golden("uwav", labels_a_segment=dict(zip(MODALITIES, expected["class_freq"].sum(1).tolist())))
    assert_outputs(case)
    draws = torch.tensor(expected["mixup_lambda"]).float(), torch.tensor(expected["mixup_permutation"]).long()
    case.model.objective.terms["loss_mixup"].sample_mixup = lambda mask: draws
    assert_step(case)


def test_uwav_teacher_matches_golden(load_golden, tmp_path):
    case = load_golden("uwav_teacher")
    expected, inputs = case.expected, case.inputs
    assert_outputs(case)
    segment_labels = torch.tensor(expected["dense_labels"]).float().expand(2, -1, -1, -1)
    case.batch = replace(case.batch, segment_labels=segment_labels, timed=torch.ones(8).bool())
    assert_step(case)

    write_uwav_tables(tmp_path, inputs["llp_clap_text"], inputs["llp_clip_text"])
    text = build_class_text_requests(case.checkpoint.parse_settings(), CLASSES, recipe=None, root=tmp_path)
    llp_model = replace_classes(case.checkpoint, CLASSES, text).build()
    with torch.no_grad():
        logits = llp_model(inputs["llp_clap"], inputs["llp_clip"]).segment_logit.flatten(1, 2).numpy()
    labelled = expected["llp/labels"].repeat(10, 0) > 0
    for m in range(2):
        np.testing.assert_allclose(logits[m], expected["llp/logits"][:, :, m].reshape(80, 25), atol=1e-4)
        thresholds = soft.fit_thresholds(
            logits[m], labelled, expected["llp/dense_labels"][:, :, m].reshape(80, 25) > 0, keep_absent=True
        )
        np.testing.assert_allclose(thresholds, expected["llp/thresholds"][m], atol=1e-4)
