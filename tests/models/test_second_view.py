"""`Step.predict`, with which a loss runs its branch on a second view of the batch."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from avvp_zoo import MODELS, check_part
from avvp_zoo.checking.host import WIDTH, build_host_batch, build_host_spec
from avvp_zoo.models import Loss
from avvp_zoo.models.building import build_model

EXAMPLES_DIR = Path(__file__).resolve().parents[2] / "examples"
LOSSES = {"view": {"type": "SecondViewProbe"}}
BRANCH = {"encoder": {"type": "LinearEncoder"}, "head": {"type": "MMILHead"}}
PARSERS = {
    "SingleBranchParser": {},
    "AnchorReferenceParser": {"reference": BRANCH, "reference_losses": LOSSES},
    "ModalityPairParser": {"visual_losses": LOSSES},
}


class SecondViewProbe(Loss):
    """Records its views. Its gradient comes from the second pass alone."""

    def forward(self, step):
        inputs = {modality: [-x for x in streams] for modality, streams in step.batch.inputs.items()}
        with torch.no_grad():
            self.target = step.predict(step.batch).segment_prob
        self.first = step.prediction.segment_prob
        self.negated = step.predict(replace(step.batch, inputs=inputs)).segment_prob
        return (self.negated - self.target).square().mean()


@pytest.fixture
def build_parser(monkeypatch):
    monkeypatch.setitem(MODELS.module_dict, "SecondViewProbe", SecondViewProbe)

    def build(parser):
        config = {"type": parser, "width": WIDTH, **BRANCH, "losses": LOSSES, **PARSERS[parser]}
        config |= {
            "text_source": {"type": "OracleText", "templates": {"audio": "{}", "visual": "{}"}},
            "fusion": {"type": "MLPFusion"},
            "attention": {"type": "HANAttention"},
            "decoder": {"type": "JointGateDecoder"},
        }
        torch.manual_seed(0)
        model = build_model(config, build_host_spec({}, [config]))
        with torch.no_grad():  # The two branches of a pair start equal.
            for parameter in model.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
        return model, build_host_batch(model.spec, [4, 2], 4)

    return build


def list_probes(model):
    return [module for module in model.modules() if isinstance(module, SecondViewProbe)]


@pytest.mark.parametrize("use_bf16", [False, True])
@pytest.mark.parametrize("parser", PARSERS)
def test_second_view_repeats_the_pass_of_its_own_branch(build_parser, parser, use_bf16):
    model, batch = build_parser(parser)
    with torch.autocast("cpu", torch.bfloat16, use_bf16):
        terms = model.eval()(batch, mode="loss")
    sum(terms.values()).backward()
    for probe in list_probes(model):
        torch.testing.assert_close(probe.target, probe.first, atol=1e-6, rtol=0)
        assert not probe.target.requires_grad
        assert not torch.allclose(probe.negated, probe.first, atol=1e-2)
    for name in (*model.predicting_branches, *model.training_branches):
        assert all(parameter.grad.any() for parameter in getattr(model, name).encoder.parameters())


def test_second_view_draws_new_dropout_masks_and_trains_under_ddp(build_parser, tmp_path):
    model, batch = build_parser("SingleBranchParser")
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        wrapped_model = DistributedDataParallel(model.train(), find_unused_parameters=True)
        for _ in range(2):  # DDP reports an unfinished reduction in the next step.
            wrapped_model(batch=batch, mode="loss")["loss_view"].backward()
    finally:
        torch.distributed.destroy_process_group()
    (probe,) = list_probes(model)
    assert not torch.allclose(probe.target, probe.first, atol=1e-3)
    assert all(parameter.grad.any() for parameter in model.branch.encoder.parameters())


def test_second_view_example_passes_check_part(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES_DIR)
    import second_view

    assert second_view.NoiseConsistencyLoss.replayable
    check_part("NoiseConsistencyLoss")
