"""What must hold for every built-in config."""

import math
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from mmengine.registry import OPTIMIZERS, PARAM_SCHEDULERS
from tiny_data import get_root_key

from avvp_zoo import list_configs, load_config
from avvp_zoo.checking.replay import check_replay
from avvp_zoo.config import load_settings
from avvp_zoo.data.loader import Loader
from avvp_zoo.engine.fingerprint import get_fingerprinted_settings
from avvp_zoo.engine.gradient_check import check_gradient_flow
from avvp_zoo.engine.plan import fill_config_defaults
from avvp_zoo.engine.setup import describe_data, open_data
from avvp_zoo.engine.stage_graph import StageGraph
from avvp_zoo.models.building import build_model, get_data_needs, iter_module_configs
from avvp_zoo.registry import MODELS, get_constructor_parameters, get_registered_class
from avvp_zoo.structures import Clock

SMALL_WIDTHS = {"class_width": 16, "feed_forward": 32}
SMALL_COUNTS = {"scales": 2}


def shrink_hidden_widths(model_config):
    """Return a copy of `model_config` with `SMALL_WIDTHS` and `SMALL_COUNTS` wherever a module takes them."""
    model_config = deepcopy(model_config)
    for module_config in iter_module_configs(model_config):
        parameters = get_constructor_parameters(get_registered_class(MODELS, module_config))
        module_config.update({key: width for key, width in SMALL_WIDTHS.items() if key in parameters})
        module_config.update({key: count for key, count in SMALL_COUNTS.items() if key in parameters})
    return model_config


def build_from_config(name, root):
    cfg = load_settings(name, {"data_root": str(root), "model.width": 32})
    data = open_data(cfg, ["train"])["train"]
    torch.manual_seed(0)
    return cfg, data, build_model(shrink_hidden_widths(cfg.model), describe_data(cfg, data))


def slice_batch(batch, videos, length, lengths=None):
    return replace(
        batch,
        inputs={m: [x[videos, :length] for x in streams] for m, streams in batch.inputs.items()},
        mask=batch.mask[videos, :length]
        if lengths is None
        else torch.arange(length) < torch.tensor(lengths)[:, None],
        labels=None,
        pseudo_labels={m: x[videos, :length] for m, x in batch.pseudo_labels.items()},
    )


TRAINABLE_CONFIGS = [name for name in list_configs() if name != "zero_shot_custom"]


@pytest.mark.parametrize("name", TRAINABLE_CONFIGS)
def test_config_trains_one_step_and_ignores_padding(name, roots):
    cfg, data, model = build_from_config(name, roots[get_root_key(name)])
    batch = Loader(data, batch_size=4).gather(np.arange(4))
    optimizer = OPTIMIZERS.build({**cfg.optim_wrapper.optimizer, "params": model.parameters()})
    initial_weights = [p.clone() for p in model.branch.encoder.parameters()]
    sum(model(batch, clock=Clock(4, 1), mode="loss").values()).backward()
    optimizer.step()
    assert all(p.isfinite().all() for p in model.parameters())
    assert not any(map(torch.equal, initial_weights, model.branch.encoder.parameters()))
    assert model.data_needs.pseudo_labels != "every split" or name.endswith("_oracle")

    lengths = [8, 5, 1, 3]
    batched_results = model.eval()(slice_batch(batch, slice(None), 8, lengths), mode="predict")
    for video, length in enumerate(lengths):
        (single_result,) = model(slice_batch(batch, slice(video, video + 1), length), mode="predict")
        for key in ("segment_prob", "modality_prob", "video_prob"):
            np.testing.assert_allclose(
                getattr(batched_results[video], key), getattr(single_result, key), atol=1e-5
            )


def get_parameters_with_gradient(model, batch, precision):
    model.zero_grad()
    for clock in (Clock(1, 0), Clock(4, 1)):
        with torch.autocast("cpu", torch.bfloat16, precision == "bf16"):
            terms = model(batch, clock=clock, mode="loss")
        sum(terms.values()).backward()
    return {name for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("name", TRAINABLE_CONFIGS)
def test_config_trains_same_parameters_in_fp32_and_bf16(name, roots):
    cfg, data, model = build_from_config(name, roots[get_root_key(name)])
    batch = Loader(data, batch_size=2).gather(np.arange(2))
    assert get_parameters_with_gradient(model, batch, "bf16") == get_parameters_with_gradient(
        model, batch, "fp32"
    )
    check_gradient_flow(model, data, torch.device("cpu"), cfg.train_cfg.max_epochs)


def test_forward_disables_autocast_weight_cache(roots):
    """The cache would sum a reused weight's gradients in bf16, and CUDA graph capture does not support it."""
    _, data, model = build_from_config("tencats_local_custom", roots["Custom"])
    cache_flags = []
    model.branch.head.register_forward_hook(lambda *_: cache_flags.append(torch.is_autocast_cache_enabled()))
    with torch.autocast("cpu", torch.bfloat16):
        model(Loader(data, batch_size=2).gather(np.arange(2)))
        assert cache_flags == [False, False]
        assert torch.is_autocast_cache_enabled()


@pytest.mark.parametrize("name", [name for name in TRAINABLE_CONFIGS if "fc2" not in name])
def test_config_is_safe_for_cuda_graph_capture(name, roots):
    _, data, model = build_from_config(name, roots[get_root_key(name)])
    assert not model.unreplayable_modules
    check_replay(model, Loader(data, batch_size=4).gather(np.arange(4)))


# These may vary with the dataset. A module's type and depth, and every loss and its weight, may not.
DATASET_SPECIFIC_KEYS = (
    "width", "class_width", "audio_hidden", "heads", "feed_forward", "standardise",
    "segment_threshold", "video_threshold",
)  # fmt: skip
PAIRED_METHODS = [
    name.removesuffix("_custom")
    for name in list_configs()
    # The recommended recipe is ours, and its page says what it adds for a user's data.
    if name.endswith("_custom")
    and name.replace("_custom", "_llp") in list_configs()
    and "recommended" not in name
]


def get_method_config(name):
    settings = get_fingerprinted_settings(fill_config_defaults(load_settings(name)))
    model = {key: value for key, value in settings.items() if key.startswith("model.")}
    if model["model.encoder.type"] == "TokenMapEncoder":  # It is `ELUEncoder` for one layout of LLP's files.
        model |= {"model.encoder.type": "ELUEncoder", "model.encoder.dropout": 0}
    return {key: value for key, value in model.items() if key.rpartition(".")[2] not in DATASET_SPECIFIC_KEYS}


def get_used_stages(name):
    settings = load_settings(name)
    referenced_names = StageGraph.from_settings(settings).sort_required_stages()
    return {key: stage for key, stage in settings.stages.items() if key in referenced_names}


@pytest.mark.parametrize("method", PAIRED_METHODS)
def test_custom_config_matches_llp_method(method):
    custom, llp = f"{method}_custom", f"{method}_llp"
    assert get_method_config(custom) == get_method_config(llp)

    # On other data, stages replace what LLP's authors published. `valor_custom` reads `avvp label`'s output.
    llp_stages = get_used_stages(llp)
    # EviPLS's teacher reads only its authors' features. The zoo's row says that the custom config has none.
    if method == "evipls":
        assert llp_stages.pop("teacher")["own_data"]
    expected = [stage["type"] for stage in llp_stages.values()]
    model = load_settings(llp).model
    if (model.get("targets") or {}).get("type") == "JoMoLDTargets":
        expected += ["Train", "NoiseRatios"]
    if not expected and get_data_needs(model).pseudo_labels == "training" and method != "valor":
        expected = ["Label"]
    assert [stage["type"] for stage in get_used_stages(custom).values()] == expected
    for key, stage in llp_stages.items():
        if stage["type"] == "Train":
            assert get_method_config(get_used_stages(custom)[key]["config"]) == get_method_config(
                stage["config"]
            )


def test_paired_methods_include_main_methods():
    assert {"tencats", "valor_plusplus", "jomold", "coleaf", "bit", "cats"} <= set(PAIRED_METHODS)


@pytest.mark.parametrize("method", ["tencats", "temtg"])
def test_demo_and_unav100_configs_match_llp_modules(method):
    assert get_method_config(f"{method}_demo") == get_method_config(f"{method}_llp")
    llp, unav100 = (load_config(f"{method}_{data}").model for data in ("llp", "unav100"))
    assert unav100.temporal == llp.temporal
    assert unav100.get("fusion") is None


@pytest.mark.filterwarnings("ignore:Detected call")
def test_valor_scheduler_matches_warmup_cosine_formula():
    optimizer = torch.optim.SGD([torch.zeros(1)], 3e-4)
    schedulers = [
        PARAM_SCHEDULERS.build({**s, "optimizer": optimizer})
        for s in load_config("valor_plus_llp").param_scheduler
    ]
    for epoch in range(1, 61):
        cosine_lr = 3e-6 + (3e-4 - 3e-6) * (1 + math.cos((epoch - 10) / 50 * math.pi)) / 2
        assert optimizer.param_groups[0]["lr"] == pytest.approx(
            3e-4 * epoch / 10 if epoch < 10 else cosine_lr
        )
        for scheduler in schedulers:
            scheduler.step()
