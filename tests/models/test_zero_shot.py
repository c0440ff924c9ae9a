"""Zero-shot parsing in a synthetic text space, where each phrase has a random embedding."""

import json
import re
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import avvp_zoo
from avvp_zoo.config import load_settings
from avvp_zoo.data.datasets.class_list import parse_class_list
from avvp_zoo.data.datasets.segment_labels import to_segment_labels
from avvp_zoo.migrations.zero_shot import SparseCoding
from avvp_zoo.models.building import build_model
from avvp_zoo.models.encoders import ConceptShares
from avvp_zoo.models.heads import HysteresisHead
from avvp_zoo.structures import MODALITIES, Batch, DataSpec, InputSpec, Streams
from avvp_zoo.text.tables import write_prompt_table
from avvp_zoo.text.vocabulary import load_audioset_counts, load_vocabulary

WIDTH = 256
NEAR_SYNONYMS = {"beast": "animal", "stray dog": "dog"}
TEMPLATE = re.compile(
    r"^(this is a sound of |the sound of |a photo of |a picture of a )?(a )?|( can be heard)?\.$"
)


@cache
def embed_prompt(prompt):
    phrase = TEMPLATE.sub("", prompt.replace("_", " ").lower()).rstrip(".")
    embedding = np.random.default_rng(zlib.crc32(phrase.encode())).standard_normal(WIDTH, np.float32) / 16
    return embed_prompt(NEAR_SYNONYMS[phrase]) + embedding / 4 if phrase in NEAR_SYNONYMS else embedding


def build_zero_shot_model(
    classes, encoder=ConceptShares, head="HysteresisHead", extractor_config=None, **encoder_config
):
    prompts = {
        f"{modality}/{name}": np.stack([embed_prompt(prompt) for prompt in prompt_list])
        for modality in MODALITIES
        for name, prompt_list in encoder.sentences(encoder_config, classes, modality).items()
    }
    model = load_settings("zero_shot_custom").model
    model |= {"encoder": {"type": encoder.__name__, **encoder_config}, "head": {"type": head}}
    spec = DataSpec(
        classes, {m: InputSpec(m, (WIDTH,)) for m in MODALITIES}, prompts, recipe=extractor_config
    )
    return build_model(model, spec).eval()


def make_features(*seconds):
    return np.stack([sum(map(embed_prompt, second.split("+"))) for second in seconds])


def predict_events(model, audio, visual=None):
    (result,) = model(
        make_features(*audio), make_features(*(visual or ["a room"] * len(audio))), mode="predict"
    )
    return {
        (model.spec.classes[label], MODALITIES[modality]): np.flatnonzero(
            result.decisions[:, modality, label]
        ).tolist()
        for modality, label in np.argwhere(result.decisions.any(0))
    }


@pytest.mark.parametrize("extra_class_count", [0, 200])
def test_overlapping_events_are_detected_for_any_class_count(extra_class_count):
    model = build_zero_shot_model(
        ["kazoo", "gong", *(f"thing {index}" for index in range(extra_class_count))]
    )
    assert predict_events(model, ["kazoo+gong"] * 4) == {
        ("kazoo", "audio"): [0, 1, 2, 3],
        ("gong", "audio"): [0, 1, 2, 3],
    }
    assert predict_events(model, ["speech", "speech+music", "static", "a dog"], ["a tree"] * 4) == {}


def test_class_probabilities_do_not_depend_on_other_classes():
    phrases = {"Pet": ["gong", "a cat"]}
    only = {"Speech": "audio"}
    probes = ["Dog", "Animal", "Beast", "kazoo", "Stray_dog", "Pet", "Speech"]
    classes = [*probes, *(f"thing {index}" for index in range(43))]
    rng = np.random.default_rng(0)
    sources = [*probes, "bark", "gong", "wind", "thing 0", "thing 1"]
    audio, visual = (make_features(*("+".join(rng.choice(sources, 2)) for _ in range(40))) for _ in range(2))

    def predict_probabilities(names):
        model = build_zero_shot_model(
            names,
            phrases={name: phrases[name] for name in phrases if name in names},
            only={name: only[name] for name in only if name in names},
        )
        return model(audio, visual).segment_prob

    expected = predict_probabilities(classes)
    assert (expected[0, 0, :, : len(probes)].amax(0) > 0.5).all()
    random_subsets = [rng.permutation(len(classes))[:size].tolist() for size in (2, 11, 25)]
    for indices in [*([index] for index in range(len(probes))), *random_subsets]:
        actual = predict_probabilities([classes[index] for index in indices])
        torch.testing.assert_close(actual, expected[..., indices], atol=1e-4, rtol=0)


def test_single_modality_class_keeps_its_audio_probabilities():
    audio = make_features(*["kazoo+" + "+".join(f"other {index}" for index in range(24))] * 3)
    visible, hidden = (make_features(*[name] * 3) for name in ("kazoo", "a room"))
    restricted_model = build_zero_shot_model(["kazoo"], only={"kazoo": "audio"})
    audio_prob, visual_prob = restricted_model(audio, visible).segment_prob
    assert torch.equal(audio_prob, build_zero_shot_model(["kazoo"])(audio, visible).segment_prob[0])
    assert (audio_prob > restricted_model(audio, hidden).segment_prob[0]).all()
    assert visual_prob.max() < 1e-6


def test_class_includes_descendants_but_not_ancestors():
    model = build_zero_shot_model(
        ["Music", "Animals", "Violin_or_cello", "People", "Vehicle", "Food", "Guitar"]
    )
    audio = ["piano"] * 2 + ["bark"] * 2 + ["cello"] * 2 + ["music"] * 2
    visual = ["a girl"] * 2 + ["a helicopter"] * 2 + ["a pizza"] * 2 + ["a puppy"] * 2
    assert predict_events(model, audio, visual) == {
        ("Music", "audio"): [0, 1, 4, 5, 6, 7],
        ("Animals", "audio"): [2, 3],
        ("Violin_or_cello", "audio"): [4, 5],
        ("People", "visual"): [0, 1],
        ("Vehicle", "visual"): [2, 3],
        ("Food", "visual"): [4, 5],
        ("Animals", "visual"): [6, 7],
    }


def test_broad_class_does_not_continue_at_chance_level():
    model = build_zero_shot_model(["Person"])
    visual = make_features("a man", "a man", *["other 0"] * 3)
    concepts = model.branch.encoder.shares["visual"].concepts.numpy()
    is_person = model.branch.encoder.shares["visual"].kinds[:, 0].bool().numpy()
    visual[2:] -= concepts[is_person].mean(0) / 4  # slightly below the level of chance
    prob = model(make_features(*["wind"] * 5), visual).segment_prob[1].flatten()
    assert (prob >= 0.5).tolist() == [True, True, False, False, False]
    assert prob.min() > 0.35


def test_visual_evidence_at_chance_level_gives_no_hint():
    evidence = torch.tensor([-0.5, -0.3]).view(2, 1, 1, 1).expand(2, 1, 3, 1)

    def detect_audio(visual_chance):
        chance = torch.tensor([-5, visual_chance]).view(2, 1, 1, 1).expand_as(evidence)
        extras = {"class_evidence": evidence, "chance_evidence": chance}
        streams = Streams(evidence, torch.ones(1, 3, dtype=torch.bool), extras)
        return HysteresisHead(bar=(0, 0))(streams).modality_prob[0].item() >= 0.5

    assert detect_audio(-5.0)
    assert not detect_audio(-0.3)


def test_unknown_class_inherits_synonym_descendants_unless_narrower():
    model = build_zero_shot_model(["Beast", "Stray_dog"])
    assert predict_events(model, ["bark", "bark"]) == {("Beast", "audio"): [0, 1]}


def test_vocabularies_are_complete_and_stable():
    assert load_vocabulary("audio").concepts == sorted(load_audioset_counts())
    # Stored features of taggers follow this order.
    assert zlib.crc32("\n".join(load_audioset_counts()).encode()) == 2857771678
    # Stored checkpoints hold one embedding for each of these.
    assert zlib.crc32("\n".join(load_vocabulary("visual").concepts).encode()) == 3902385996
    for concept_vocabulary in map(load_vocabulary, MODALITIES):
        assert all(
            concept in concept_vocabulary.find_concepts(concept) for concept in concept_vocabulary.concepts
        )
        assert concept_vocabulary.collect_descendants(concept_vocabulary.concepts) >= set(
            concept_vocabulary.concepts
        )  # A cycle would never end.
    assert load_vocabulary("visual").find_concepts("frying") == {"food frying in a pan"}
    assert load_vocabulary("visual").find_concepts("CARS") == {"a car"}


def test_concept_evidence_matches_equations():
    model, x = (
        build_zero_shot_model(["Piano", "kazoo", "didgeridoo 2"]),
        make_features("piano+kazoo+speech+wind")[0],
    )
    concepts = load_vocabulary("audio").concepts
    cosines = {
        concept: x @ embed_prompt(concept) / np.linalg.norm(embed_prompt(concept)) for concept in concepts
    }
    mean, std = np.mean([*cosines.values()]), np.std([*cosines.values()], ddof=1)

    def compute_mass(phrase):
        return np.exp((x @ embed_prompt(phrase) / np.linalg.norm(embed_prompt(phrase)) - mean) / std)

    concept_mass = {
        concept: max(load_audioset_counts()[concept] / 60, 1) ** 0.6 * compute_mass(concept)
        for concept in concepts
    }
    piano, kazoo = 2 * compute_mass("Piano"), 3 * compute_mass("kazoo")
    total = sum(concept_mass.values())
    ancestor_mass = sum(concept_mass[name] for name in ("Keyboard (musical)", "Musical instrument", "Music"))
    expected = [
        np.log(
            (concept_mass["Piano"] + concept_mass["Electric piano"] + piano)
            / (total - 0.9 * ancestor_mass + piano)
            / (2 + 2) ** 0.55
        ),
        np.log(kazoo / (total + kazoo) / 3**0.55),
    ]
    inputs = torch.tensor(x)[None, None]
    batch = Batch(["a"], {m: [inputs] for m in MODALITIES}, torch.ones(1, 1, dtype=torch.bool))
    np.testing.assert_allclose(model.branch.encoder(batch).values[0, 0, 0, :2], expected, rtol=1e-4)


def test_tagger_evidence_applies_only_to_supported_classes():
    extractor_config = {"audio": [{"type": "CLAP"}, {"type": "YAMNet"}], "visual": [{"type": "SigLIP"}]}
    classes = ["Dog", "Cat", "kazoo", "Battle cry"]
    inputs = torch.tensor(make_features("wind"))[None]
    tags = torch.zeros(1, 1, 527)
    tags[..., [*load_audioset_counts()].index("Bark")] = 0.9
    tags[..., [*load_audioset_counts()].index("Battle cry")] = -1
    batch = Batch(["a"], {"audio": [inputs, tags], "visual": [inputs]}, torch.ones(1, 1, dtype=torch.bool))
    without_tagger, with_tagger = (
        build_zero_shot_model(classes, extractor_config=config).branch.encoder(batch).values
        for config in (None, extractor_config)
    )
    dog, cat, unknown_class, unsupported_class = (with_tagger - without_tagger)[0, 0, 0]
    assert dog.item() == pytest.approx(0.3 * np.log(0.9 / 0.25), abs=1e-4)
    assert cat.item() == pytest.approx(0.3 * np.log(0.004 / 0.25), abs=1e-4)  # the minimum tag probability
    assert unknown_class == unsupported_class == 0
    assert torch.equal(without_tagger[1], with_tagger[1])


def test_class_accepts_custom_phrases_and_single_modality():
    chosen = parse_class_list("Pet (Heard) = gong | kazoo, Frying_(food), pet = tuba")
    assert chosen == (["Pet", "Frying_(food)"], {"Pet": ["gong", "kazoo", "tuba"]}, {"Pet": "audio"})
    model, segments = (
        build_zero_shot_model(chosen.names, phrases=chosen.prompts, only=chosen.modalities),
        ["gong", "kazoo", "tuba"],
    )
    assert predict_events(model, segments, segments) == {("Pet", "audio"): [0, 1, 2]}
    assert predict_events(model, ["bark"] * 2) == {}  # The phrases replace the name, and its kinds.
    with pytest.raises(avvp_zoo.AVVPError, match="no class 'pet'"):
        build_zero_shot_model(chosen.names, only={"pet": "audio"})


def decode_evidence(audio, visual=None, modality=0, **head_config):
    """Return the indices of the segments that the head detects in this evidence, with `bar` at 0."""
    evidence = torch.tensor([audio, visual or [-5.0] * len(audio)])[:, None, :, None]
    streams = Streams(evidence, torch.ones(1, len(audio), dtype=torch.bool), {"class_evidence": evidence})
    return (
        (HysteresisHead(bar=(0, 0), **head_config)(streams).segment_prob[modality].flatten() >= 0.5)
        .nonzero()
        .flatten()
        .tolist()
    )


def test_hysteresis_requires_strong_segment_or_weak_run():
    no_rise = {"contrast": (0, 0), "isolation": (0, 0)}
    assert decode_evidence([-9, -9, 0.5, -9, -9], **no_rise) == [2]
    assert decode_evidence([-9, -9, 0.1, -9, -9], **no_rise) == []
    assert decode_evidence([-9, 0.1, 0.1, 0.1, -9], **no_rise) == [1, 2, 3]


def test_hysteresis_accepts_weak_event_only_if_isolated():
    assert decode_evidence([-5, -5, -5, -1, -5, -5, -5]) == [3]
    assert decode_evidence([-5, -5, -5, -1, -1, -5, -5]) == [3, 4]
    assert decode_evidence([-1, -5, -5, -1, -5, -5, -1]) == []
    assert decode_evidence([-2.5, -2.5, -2.5, -0.6, -2.5, -2.5, -2.5]) == []  # a fluctuation
    assert decode_evidence([-15, -15, -15, -2, -15, -15, -15]) == []  # a rise to the level of chance
    assert decode_evidence([-0.1]) == decode_evidence([-0.1] * 3) == []  # no context


def test_hysteresis_hint_decreases_below_visual_threshold():
    assert decode_evidence([-0.5] * 3, visual=[-0.5] * 3) == [0, 1, 2]
    assert decode_evidence([-1.0] * 3, visual=[-0.5] * 3) == []
    assert decode_evidence([-0.5] * 3, visual=[-0.5] * 3, hint_range=0.5) == []


def test_hysteresis_accepts_weak_audio_near_peak_or_visual_event():
    assert decode_evidence([-0.5] * 3) == []
    assert decode_evidence([-0.5] * 3, visual=[1.0] * 3) == [0, 1, 2]
    assert decode_evidence([-3.0] * 3, visual=[1.0] * 3) == []
    assert decode_evidence([0.4] + [-0.5] * 20, reach=4) == [0, 1, 2, 3, 4]


def test_hysteresis_favours_transient_visual_evidence():
    assert decode_evidence([-9.0] * 5, visual=[-0.1] * 5, modality=1) == []
    assert decode_evidence([-9.0] * 5, visual=[-3, -0.1, -0.1, -0.1, -3], modality=1) == [1, 2, 3]


def test_hysteresis_fills_only_single_segment_gaps():
    assert decode_evidence([1.0, 1, -9, 1, 1, -9, -9, 1]) == [0, 1, 2, 3, 4, 7]


def test_legacy_modules_accept_weak_audio_near_peak_or_visual_event():
    model = build_zero_shot_model(["kazoo"], SparseCoding, "NearbyPeakHead")
    faint = "kazoo+" + "+".join(f"other {index}" for index in range(24))
    assert predict_events(model, [faint] * 3) == {}
    assert predict_events(model, [faint] * 3, ["kazoo"] * 3)["kazoo", "audio"] == [0, 1, 2]
    assert 3 < len(predict_events(model, ["kazoo"] * 2 + [faint] * 20)["kazoo", "audio"]) < 11


def test_legacy_modules_match_recorded_probabilities():
    model = build_zero_shot_model(["kazoo", "gong"], SparseCoding, "NearbyPeakHead")
    faint = "kazoo+" + "+".join(f"other {index}" for index in range(24))
    prob = model(
        make_features("gong+wind", faint, faint), make_features("a room", "a room", "kazoo")
    ).segment_prob
    np.testing.assert_allclose(
        prob[:, 0].flatten(),
        [0.0481, 0.8166, 0.7123, 0.5925, 0.7638, 0.0, 0.0, 0.0, 0.94, 0.0, 0.9915, 0.0],
        atol=1e-4,
    )


def test_zero_shot_model_ignores_padding():
    model, inputs = (
        build_zero_shot_model(["kazoo"]),
        torch.tensor(make_features("wind", "kazoo+wind", "kazoo", "kazoo"))[None],
    )
    padded = model(
        Batch(["a"], {m: [inputs] for m in MODALITIES}, torch.tensor([[True, True, False, False]]))
    )
    torch.testing.assert_close(
        padded.segment_prob[:, :, :2], model(inputs[:, :2], inputs[:, :2]).segment_prob
    )


def test_zero_shot_model_exports_with_dynamic_length():
    model, inputs = (
        build_zero_shot_model(["kazoo"]),
        torch.tensor(make_features("wind", "kazoo", "wind", "wind")).expand(2, -1, -1),
    )
    example = (inputs.clone(), inputs.clone())
    shapes = torch.export.ShapesCollection()
    shapes[example[0]] = shapes[example[1]] = {0: torch.export.Dim("videos"), 1: torch.export.Dim("segments")}
    exported = torch.export.export(model, example, dynamic_shapes=shapes, strict=False)
    longer = inputs[:1].repeat(1, 5, 1)
    torch.testing.assert_close(
        exported.module()(longer, longer).segment_prob, model(longer, longer).segment_prob
    )


@pytest.fixture
def root(custom_root):
    """A data root whose features encode the events, and whose training videos have no labels."""
    dataset, rng = avvp_zoo.open_dataset("custom", custom_root), np.random.default_rng(0)
    table = np.stack([embed_prompt(name) for name in dataset.classes])
    for split in ("train", "val", "test"):
        names = dataset.videos(split).names
        lengths = dataset.get_end_times(names).astype(int)
        segment_labels = to_segment_labels(dataset.events(split), dataset, lengths)
        for name, is_active in zip(names, np.split(segment_labels, lengths.cumsum()[:-1])):
            is_active[2:6, :, rng.integers(len(table))] |= split == "train"
            for index, modality in enumerate(MODALITIES):
                noise = embed_prompt("wind") + rng.standard_normal((len(is_active), WIDTH)) / 100
                np.save(custom_root / f"features/{modality}/{name}.npy", is_active[:, index] @ table + noise)
    for modality in MODALITIES:
        prompt_lists = ConceptShares.sentences({}, dataset.classes, modality).values()
        write_prompt_table(
            custom_root / f"prompts/{modality}.npz",
            {prompt: embed_prompt(prompt) for prompts in prompt_lists for prompt in prompts},
        )
    (custom_root / "train.csv").write_text(
        "\n".join(["filename,event_labels", *(f"{n}," for n in dataset.videos("train").names)])
    )
    return custom_root


def test_zero_shot_run_only_scores_and_student_trains_without_labels(avvp, root):
    assert "only scored" in avvp("train", "zero_shot_custom", "--data-root", root, "--work-dir", "zero").err
    scores = json.loads(Path("zero/results.json").read_text())["test"]
    assert scores["mean"] > 75
    assert avvp_zoo.test("zero/best.pth").results["test"] == scores
    assert "timelines" in avvp("analyze", "zero").out

    avvp("train", "recommended_custom", "--data-root", root, fails="No training video")
    options = {"data_root": str(root), "train_dataloader.batch_size": 4}
    assert avvp_zoo.train("self_taught_custom", options).results["test"]["mean"] > 70


@pytest.mark.parametrize("version", [3, 4])
def test_earlier_checkpoint_predicts_as_its_release_did(avvp, root, version):
    avvp("train", "zero_shot_custom", "--data-root", root, "--work-dir", "zero")
    stored = torch.load("zero/best.pth")
    classes = ["Dog", "kazoo", "thing"]
    stored["format_version"] = version
    stored["classes"] = classes
    stored["prompt_embeddings"] = {
        f"{modality}/{name}": torch.tensor(np.stack([embed_prompt(prompt) for prompt in prompts]))
        for modality in MODALITIES
        for name, prompts in ConceptShares.sentences({}, classes, modality).items()
    }
    model_config = stored["config"]["model"]
    model_config["encoder"] |= {"size_penalty": (0.6, 0.25), "only": {"kazoo": "audio"}}
    model_config["head"] = {"type": "HysteresisHead", "bar": (-3.65, -2.25), "contrast": (0.0, 0.25)}
    model_config["head"] |= {"brief": 0.3, "slack": 1.0, "hint": 1.25, "reach": 4}
    torch.save(stored, "old.pth")
    noise = "+".join(f"other {index}" for index in range(12))
    audio = make_features("wind", "wind", f"dog+kazoo+thing+{noise}", "wind", "wind")
    visual = make_features("a room", "a room", f"dog+kazoo+{noise}", "a room", "a room")
    prob = avvp_zoo.load_model("old.pth")(audio, visual).segment_prob
    np.testing.assert_allclose(prob[:, 0, 2].flatten(), [0.9723, 0.6243, 0.416, 0.91, 0.0, 0.0637], atol=1e-4)


def test_train_rejects_features_outside_text_space(avvp, root):
    for path in root.glob("features/audio/*.npy"):
        np.save(path, np.load(path)[:, :10])
    avvp("train", "zero_shot_custom", "--data-root", root, fails="not in the text space")
