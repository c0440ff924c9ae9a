import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import avvp_zoo
from avvp_zoo import MODELS, AVVPError
from avvp_zoo.config import load_settings
from avvp_zoo.engine import profiling
from avvp_zoo.engine.profiling import profile_model
from avvp_zoo.models.slots import Fusion
from avvp_zoo.utils.costs import format_cost

WIDTH = 16
SEGMENTS = 10
SMALL_MODEL = {"model.width": WIDTH}


class MixedUseFusion(Fusion):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Parameter(torch.ones(WIDTH, 1), requires_grad=False)
        self.read_as_scalar = nn.Parameter(torch.ones(3))
        self.read_in_numpy = nn.Parameter(torch.ones(5))
        self.discarded = nn.Linear(WIDTH, 7)
        self.never_called = nn.Linear(WIDTH, 11)
        self.dtype_only = nn.Parameter(torch.ones(13))

    def forward(self, streams, text):
        values = streams.values.type_as(self.dtype_only) + self.dtype_only.new_zeros(WIDTH)
        values[..., :1] *= values @ self.frozen > 0  # No gradient passes through this in-place update.
        scale = self.read_as_scalar.sum().item() * float(self.read_in_numpy.detach().numpy().sum())
        return streams.replace(values * scale, for_loss=self.discarded(values))


class FusedKernelFusion(Fusion):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.recurrent = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)

    def forward(self, streams, text):
        x = streams.values.flatten(0, 1)
        x = self.recurrent(self.attention(x, x, x, need_weights=False)[0])[0]
        return streams.replace(self.convolution(x.mT).mT.view_as(streams.values))


def profile_with_fusion(fusion, monkeypatch):
    """Return the parameters and FLOPs that `fusion` adds to HAN."""
    monkeypatch.setitem(MODELS.module_dict, fusion.__name__, fusion)
    base, extended = (
        profile_model("han_llp", options=SMALL_MODEL | {"model.fusion": config}, latency=False)
        for config in (None, {"type": fusion.__name__})
    )
    return extended.parameters - base.parameters, extended.flops - base.flops


def test_parameters_are_those_that_reach_the_predictions(monkeypatch):
    assert profile_with_fusion(MixedUseFusion, monkeypatch)[0] == WIDTH + 3 + 5


def test_flops_cover_attention_recurrent_and_convolution_layers(monkeypatch):
    macs_per_segment = (4 * WIDTH**2 + 2 * SEGMENTS * WIDTH) + 8 * WIDTH**2 + 3 * WIDTH**2
    assert profile_with_fusion(FusedKernelFusion, monkeypatch)[1] == 2 * 2 * SEGMENTS * macs_per_segment
    assert torch.backends.mha.get_fastpath_enabled()
    assert torch.backends.mkldnn.enabled


def test_profile_excludes_reference_branch_and_leaves_model_unchanged(roots):
    model = avvp_zoo.create_model("coleaf_custom", data_root=roots["Custom"], options=SMALL_MODEL)
    features = [torch.zeros(25, spec.width) for spec in model.spec.inputs.values()]
    with FlopCounterMode(display=False) as counter:
        model(*features)
    random_state = torch.get_rng_state()
    profile = profile_model(model.train(), segments=25, latency=False)
    assert profile.parameters == sum(parameter.numel() for parameter in model.branch.parameters())
    assert (profile.flops, profile.latency_ms) == (counter.get_total_flops(), None)
    assert model.training
    assert torch.equal(random_state, torch.get_rng_state())
    assert profile == profile_model("coleaf_custom", roots["Custom"], SMALL_MODEL, 25, latency=False)


@pytest.mark.parametrize(
    ("config", "dataset"),
    [("coleaf_llp", "LLP"), ("nrep_llp", "LLP"), ("tencats_llp_oracle", "LLP"), ("han_ave", "AVE")],
)
def test_declared_shapes_equal_those_of_the_data(roots, config, dataset):
    declared = profiling._build_untrained_model(load_settings(config, SMALL_MODEL))
    data = avvp_zoo.open_dataset(load_settings(config).dataset, roots[dataset])
    split = profiling.open_checked_splits(data, ["train"], declared.data_needs.drop_labels(), False)["train"]
    assert {name: spec.shape for name, spec in declared.spec.inputs.items()} == {
        name: spec.shape for name, spec in split.get_input_specs().items()
    }


def test_profile_command_needs_no_data_and_trains_no_stage(avvp, monkeypatch):
    monkeypatch.setattr(profiling, "_MIN_TIMED_SECONDS", 0)
    han = json.loads(avvp("profile", "han_llp", "--json", "--device", "cpu").out)["han_llp"]
    assert (han["parameters"], round(han["flops"] / 1e6)) == (4_569_675, 145)
    assert han["latency_ms"] > 0
    assert (han["segments"], han["device"], han["precision"]) == (10, "cpu", "fp32")
    configs = ["ma_unav100", "han_custom", "leap_llp", "temtg_llp_oracle"]
    result = avvp("profile", *configs, "--cfg-options", "model.width=16", fails="Cannot profile han_custom")
    assert [line.split()[0] for line in result.out.splitlines()[1:4]] == [configs[0], *configs[2:]]
    assert "twice the MACs" in result.out
    assert not list(Path().iterdir())


def test_profile_rejects_invalid_arguments():
    with pytest.raises(AVVPError, match="integer >= 1, got 0"):
        profile_model("han_llp", segments=0)
    with pytest.raises(AVVPError, match=r"model\.width cannot be changed in a checkpoint"):
        profile_model("best.pth", options=SMALL_MODEL)


def test_format_cost_keeps_three_significant_digits():
    counts = [0, 12, 1000, 999_600, 1_130_541, 45_757_440, 1_515_008_000]
    expected = ["0", "12", "1.00 k", "1.00 M", "1.13 M", "45.8 M", "1.52 G"]
    assert [format_cost("flops", count) for count in counts] == expected
    assert [format_cost("latency_ms", value) for value in (0.4561, 1234.5)] == ["0.456", "1230"]
    assert format_cost("flops", -2500, signed=True) == "-2.50 k"
