"""MMEngine's `compile` key. The backends here trace the step without generating code, which takes minutes."""

import pytest
import torch

import avvp_zoo
from avvp_zoo import AVVPError
from avvp_zoo.config import load_settings
from avvp_zoo.engine.fingerprint import get_fingerprinted_settings
from avvp_zoo.engine.runner.compilation import compiles_to_cuda_graphs, validate_compile_options
from avvp_zoo.stages.train import Train

traced_graphs = []


@pytest.fixture(scope="module", autouse=True)
def register_backends():
    from torch._dynamo import register_backend

    @register_backend
    def record_graph(graph, example_inputs):
        traced_graphs.append(graph)
        return graph.forward

    @register_backend
    def raise_compiler_error(graph, example_inputs):
        raise OSError("no C++ compiler")


def train(roots, **options):
    sizes = {"model.width": 32, "train_cfg.max_epochs": 2, "train_dataloader.batch_size": 1}
    return avvp_zoo.train("han_llp", {"data_root": str(roots["LLP"]), **sizes, **options})


def test_step_is_compiled_once_and_resumes_exactly(roots):
    options = {"compile": {"backend": "record_graph", "fullgraph": True}}
    train(roots, work_dir="complete", **options)
    assert len(traced_graphs) == 1  # for every step of both epochs, and for no validation

    train(roots, work_dir="resumed", **options, **{"train_cfg.max_epochs": 1})
    with pytest.raises(AVVPError, match="compile"):
        train(roots, work_dir="resumed", resume=True)
    train(roots, work_dir="resumed", resume=True, **options)
    expected, actual = (torch.load(f"{name}/epoch_2.pth")["state_dict"] for name in ("complete", "resumed"))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)

    checkpoint = torch.load("complete/best.pth")
    checkpoint["config"]["compile"]["backend"] = "not_installed_here"
    torch.save(checkpoint, "moved.pth")
    avvp_zoo.test("moved.pth", options={"data_root": str(roots["LLP"])})


def test_compiler_failure_names_cause_and_fix(roots):
    with pytest.raises(AVVPError, match=r"no C\+\+ compiler.*compile=False"):
        train(roots, compile={"backend": "raise_compiler_error"})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("yes", "compile must be True or False or a dict"),
        ({"mod": "default"}, "compile.mod.*mode"),
        ({"dynamic": "no"}, "compile.dynamic must be True or False"),
        ({"backend": 3}, "compile.backend must be a string"),
        ({"backend": "inductr"}, "rejects.*inductr"),
        ({"mode": "fast"}, "rejects.*fast"),
        ({"options": {"no_such_option": 1}}, "rejects.*no_such_option"),
    ],
)
def test_invalid_value_is_rejected(value, message):
    with pytest.raises(AVVPError, match=message):
        validate_compile_options(load_settings("han_custom", {"compile": value}))


def test_equivalent_values_have_one_fingerprint():
    def get_fingerprint(**options):
        return get_fingerprinted_settings(load_settings("han_custom", options))

    assert "compile" not in get_fingerprint()
    assert get_fingerprint(compile=False) == get_fingerprint()
    assert get_fingerprint(compile={}) == get_fingerprint(compile=True) != get_fingerprint()


def test_stage_inherits_compile():
    needs = Train("han_custom").needs(load_settings("coleaf_custom", {"compile": True}))
    assert needs.trains.compile is True


@pytest.mark.parametrize(
    ("value", "expected"),
    [(True, False), ({"mode": "max-autotune-no-cudagraphs"}, False), ({"mode": "reduce-overhead"}, True)],
)
def test_modes_with_own_cuda_graphs_are_detected(value, expected):
    assert compiles_to_cuda_graphs(load_settings("han_custom", {"compile": value})) is expected
