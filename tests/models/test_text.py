import numpy as np
import torch

from avvp_zoo.models.text import PredictedText, ZeroShotText
from avvp_zoo.models.text.projection import PromptProjection
from avvp_zoo.structures import MODALITIES, Batch, DataSpec, InputSpec
from avvp_zoo.text.templates import TENCATS_TEMPLATES

# Two classes and "no event", each along its own axis.
SPEC = DataSpec(
    ["dog", "cat"],
    {m: InputSpec(m, (3,)) for m in MODALITIES},
    {m: np.eye(3, dtype=np.float32) for m in MODALITIES},
)
FEATURES = torch.tensor([[[1.0, 0, 0], [1, 1, 0], [0, 0, 1]]])
ACTIVE = FEATURES[..., :2]


def build_batch(**labels):
    return Batch(["a"], {m: [FEATURES] for m in MODALITIES}, torch.ones(1, 3, dtype=torch.bool), **labels)


def test_zero_shot_text_selects_nearest_prompts_regardless_of_labels():
    audio, visual = ZeroShotText(SPEC, TENCATS_TEMPLATES, modalities=["visual"])(
        build_batch(labels=torch.zeros(1, 2))
    ).active
    assert torch.equal(visual, ACTIVE)
    assert not audio.any()


def test_predicted_text_learns_pseudo_labels_and_predicts_without_them():
    source = PredictedText(SPEC, 2, TENCATS_TEMPLATES)
    train_batch = build_batch(labels=torch.ones(1, 2), pseudo_labels=dict.fromkeys(MODALITIES, ACTIVE))
    assert not source(train_batch).active.any()
    optimizer = torch.optim.Adam(source.parameters(), 0.05)
    for _ in range(60):
        optimizer.zero_grad()
        source(train_batch).loss.backward()
        optimizer.step()
    assert torch.equal(source(build_batch()).active, torch.stack([ACTIVE, ACTIVE]))


def test_prompt_projection_averages_active_classes_and_defaults_to_no_event():
    projection = PromptProjection(SPEC, 4)
    dog, cat, no_event = projection.projections["audio"](projection.audio)
    text = projection(torch.stack([ACTIVE, ACTIVE]))[0, 0]
    torch.testing.assert_close(text, torch.stack([dog, (dog + cat) / 2, no_event]))
