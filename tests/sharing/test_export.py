import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from tiny_data import QUICK_TRAINING_ARGS, get_root_key

from avvp_zoo import MODELS, create_model, list_configs, load_config, load_model
from avvp_zoo.models import Temporal
from avvp_zoo.models.building import get_inference_config, iter_module_configs
from avvp_zoo.sharing.onnx_export import (
    _sample_features,
    compute_max_difference,
    export_program,
    serialize_onnx_graph,
)
from avvp_zoo.text.embedding import TextRequest


def select_covering_configs():
    """Return a few configs that together use every built-in module that predicts from features."""
    module_types = {
        name: {
            module_config["type"]
            for module_config in iter_module_configs(get_inference_config(load_config(name).model))
        }
        for name in list_configs()
        if name.endswith(("_llp", "_custom", "_unav100")) and "fc2" not in name
    }
    # Pyramids are slow to trace, so tests/engine/test_detector.py exports only one.
    module_types = {name: types for name, types in module_types.items() if "CrossModalPyramid" not in types}
    chosen = []
    while (
        uncovered := set().union(*module_types.values()).difference(*(module_types[name] for name in chosen))
    ):
        chosen.append(max(module_types, key=lambda name: len(module_types[name] & uncovered)))
    return [*chosen, "valor_llp"]  # Its attention is a setting, not a separate module.


@pytest.mark.parametrize("config", select_covering_configs())
def test_export_supports_dynamic_batch_size_and_length(config, roots, monkeypatch):
    if config == "zero_shot_custom":
        widths = {"audio": 32, "visual": 48}  # those of the features
        sample_normal = np.random.default_rng(0).standard_normal
        monkeypatch.setattr(
            TextRequest,
            "embed",
            lambda request: sample_normal(
                (len(request.prompts), widths[request.table_path.stem]), np.float32
            ),
        )
    model_config = load_config(config).model
    depths = {
        f"model.{slot}.{key}": 1
        for slot in ("attention", "head")
        for key in ("layers", "levels")
        if key in (model_config.get(slot) or {})
    }
    root = roots[get_root_key(config)]
    model = create_model(config, data_root=root, options={"model.width": 32, **depths})
    exported = export_program(model)
    # The last size is past the lengths at which attention and the graph layers change their form.
    sizes = [(1, 1), (2, 10), (1, 270)]
    for size in sizes:
        features = _sample_features(model.spec, *size)
        with torch.no_grad():
            actual, expected = exported.module()(*features), model(*features)
        torch.testing.assert_close(actual[0], expected.segment_prob, atol=1e-4, rtol=0)
    assert compute_max_difference(serialize_onnx_graph(exported, model.spec), model, sizes) <= 1e-4


def test_export_onnx_matches_torch_at_new_length(avvp, roots):
    avvp(
        "train",
        "recommended_custom",
        "--data-root",
        roots["Custom"],
        "--work-dir",
        "run",
        *QUICK_TRAINING_ARGS,
    )
    avvp("export", "run", "--out", "model.onnx")
    model = load_model("run")
    (audio,), (visual,) = _sample_features(model.spec, 4, 300)
    session = onnxruntime.InferenceSession("model.onnx")
    prob, decisions = session.run(
        ["segment_prob", "decisions"], {"audio": audio.numpy(), "visual": visual.numpy()}
    )
    expected = model(audio, visual)
    np.testing.assert_allclose(prob, expected.segment_prob.detach(), atol=1e-4, rtol=0)
    assert (decisions == model.decoder(expected).numpy()).mean() > 0.999
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.spec.classes
    assert b"avvp_zoo/models" not in Path("model.onnx").read_bytes()

    static_module = torch.export.export(model, (audio, visual)).module()
    torch.testing.assert_close(static_module(audio, visual).video_prob, expected.video_prob)
    dynamic_axes = {0: torch.export.Dim("videos", max=1000), 1: torch.export.Dim("segments", max=3600)}
    dynamic_module = torch.export.export(
        model, (audio, visual), dynamic_shapes=(dynamic_axes, dynamic_axes), strict=False
    ).module()
    assert dynamic_module(audio[:1, :7], visual[:1, :7]).segment_prob.shape[:3] == (2, 1, 7)
    avvp("export", "run", "--out", "model.pth", fails="Name it model.onnx")


@MODELS.register_module(force=True)
class BranchesOnLength(Temporal):
    def forward(self, streams, classify):
        return streams.replace(streams.values * (3 if streams.mask.shape[1] > 20 else 1))


def test_export_onnx_rejects_length_dependent_branch(avvp, roots):
    option = "model.temporal={'type': 'BranchesOnLength'}"
    avvp(
        "train",
        "recommended_custom",
        "--data-root",
        roots["Custom"],
        "--work-dir",
        "run",
        *QUICK_TRAINING_ARGS,
        option,
    )
    avvp("export", "run", "--out", "model.onnx", fails="must not branch")
    assert not Path("model.onnx").exists()
