import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants
from safetensors.torch import load_file
from sharing.mock_hub import TOKEN, Hub
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo
from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.sharing import publishing
from avvp_zoo.sharing.model_card import find_citations

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def run(roots, tmp_path_factory):
    options = {"data_root": str(roots["LLP"]), "model.width": 16, "train_cfg.max_epochs": 1}
    return avvp_zoo.train("tencats_llp", options | {"work_dir": str(tmp_path_factory.mktemp("run") / "run")})


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub_cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
        server.shutdown()


def compute_test_scores(location, root):
    return avvp_zoo.test(location, options={"data_root": str(root)}).results["test"]


def test_publish_preserves_model_and_strips_local_paths(avvp, run, roots, hub):
    avvp("publish", run.folder, "--out", "shared")
    assert not hub.requests
    assert sorted(path.name for path in Path("shared").glob("[!.]*")) == [
        "README.md",
        "config.json",
        "model.safetensors",
    ]
    expected, actual = (Checkpoint.load(location).to_dict() for location in (run.folder, "shared"))
    for key in ("state_dict", "lineage", "prompt_embeddings"):
        torch.testing.assert_close(actual[key], expected[key], rtol=0, atol=0)
    assert torch.equal(actual["inputs"]["clap"]["std"], expected["inputs"]["clap"]["std"])
    assert actual["feature_recipe"] == expected["feature_recipe"] is not None
    assert expected["state_dict"].keys() <= load_file("shared/model.safetensors").keys()
    assert (
        compute_test_scores("shared", roots["LLP"])
        == compute_test_scores(run.folder, roots["LLP"])
        == run.results["test"]
    )
    for name in ("config.json", "README.md"):
        assert "pytest" not in Path("shared", name).read_text()

    card = ModelCard.load("shared/README.md")
    assert card.data.library_name == "avvp_zoo"
    assert f"| mean | {run.results['val']['mean']:.1f} | {run.results['test']['mean']:.1f} |" in card.text
    assert "not the published splits" in card.text
    assert "@article{chen2025tencats" in card.text


def test_publish_omits_scores_of_other_epochs(avvp, run):
    assert "gives no scores" in avvp("publish", run.folder / "epoch_1.pth", "--out", "last").err
    assert "| mean |" not in Path("last/README.md").read_text()


def test_publish_keeps_existing_files_and_uploads_edited_card(avvp, run, hub):
    avvp("publish", run.folder, "--out", "shared")
    Path("shared/README.md").write_text("Edited.")
    avvp(
        "publish", STORED / "v1/best.pth", "--out", "shared", fails="already holds another model.safetensors"
    )
    avvp("publish", run.folder, "--out", "shared", "--repo", "lab/model")
    assert hub.files["lab/model"]["README.md"] == b"Edited."
    Path("README.md").write_text("Mine.")
    avvp("publish", run.folder, "--out", ".", fails="already holds another README.md")


def test_later_upload_names_its_repository_in_card(avvp, run, hub):
    avvp("publish", run.folder, "--out", "shared")
    Path("shared/README.md").write_text(Path("shared/README.md").read_text() + "Licence: MIT")
    for repository in ("lab/first", "lab/second"):
        avvp("publish", run.folder, "--out", "shared", "--repo", repository)
        card = hub.files[repository]["README.md"].decode()
        assert f"avvp test hf://{repository} " in card and card.endswith("Licence: MIT")


def test_concurrent_publishing_leaves_one_complete_model(monkeypatch):
    barrier = threading.Barrier(2)
    atomic_write = publishing.atomic_write

    def write_simultaneously(path):
        with suppress(threading.BrokenBarrierError):  # The lock keeps the other thread away.
            barrier.wait(timeout=0.5)
        return atomic_write(path)

    monkeypatch.setattr(publishing, "atomic_write", write_simultaneously)
    with ThreadPoolExecutor() as pool:
        jobs = {name: pool.submit(avvp_zoo.publish, STORED / name, "shared") for name in ("v1", "v3")}
    (published,) = [name for name, job in jobs.items() if job.exception() is None]
    assert any("already holds another" in str(job.exception()) for job in jobs.values())
    expected, actual = (avvp_zoo.load_model(path).state_dict() for path in (STORED / published, "shared"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_interrupted_publishing_completes_only_with_same_model(avvp):
    avvp("publish", STORED / "v3", "--out", "shared")
    Path("shared/config.json").rename("shared/.config.json.1.partial")
    avvp("publish", STORED / "v1", "--out", "shared", fails="already holds another")
    avvp("publish", STORED / "v3", "--out", "shared")
    avvp_zoo.load_model("shared")
    assert not list(Path("shared").glob(".*.partial"))


def test_run_directory_resolves_to_best_epoch_after_publishing_into_it(avvp, roots):
    shutil.copytree(STORED / "v1", "run")
    avvp("publish", STORED / "v3", "--out", "run", fails="holds a training run")
    avvp("publish", "run", "--out", "run")
    shutil.copy(STORED / "v3/best.pth", "run/best.pth")  # as more training would
    avvp("publish", "run", "--out", "shared")
    for location, version in {"run": "v3", "shared": "v3", "run/model.safetensors": "v1"}.items():
        actual, expected = (avvp_zoo.load_model(path).state_dict() for path in (location, STORED / version))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    data = ("--data-root", roots["Custom"])
    avvp("train", "han_custom", *data, "--work-dir", "shared", fails="holds a published model")


def test_publish_strips_nested_paths_and_logger_settings(avvp):
    checkpoint = Checkpoint.load(STORED / "v3")
    options = {"visualizer.vis_backends": [{"key": "private"}], "model": {"tables": ["/private/a.npy"]}}
    config = checkpoint.config | {
        "custom_hooks": [{"type": "Tracker", "api_key": "private"}],
        "text_encoders": {"audio": {"type": "CLAPText", "model": "C:\\private\\clap"}},
        "stages": {"teacher": {"type": "Train", "config": "/private/teacher.py", "options": options}},
    }
    replace(checkpoint, config=config).save("local.pth")
    avvp("publish", "local.pth", "--out", "shared")
    text = Path("shared/config.json").read_text()
    assert "private" not in text and "teacher.py" in text


def test_uploaded_model_loads_from_hub_address(avvp, run, roots, hub, monkeypatch):
    Path("shared").mkdir()
    Path("shared/notes.txt").write_text("Private.")
    avvp("publish", run.folder, "--out", "shared", "--repo", "lab/model", "--private")
    assert sorted(hub.files["lab/model"]) == ["README.md", "config.json", "model.safetensors"]
    assert hub.private["lab/model"]
    assert b"avvp test hf://lab/model" in hub.files["lab/model"]["README.md"]

    hub.files["lab/model"]["modeling.py"] = b"raise SystemExit"
    assert compute_test_scores("hf://lab/model", roots["LLP"]) == run.results["test"]
    assert avvp_zoo.load_model(Path("hf://lab/model@main")).width == 16
    assert not any("modeling.py" in request for request in hub.requests)
    data = ("--data-root", roots["LLP"])
    assert (
        "Starting from"
        in avvp(
            "train", "han_llp", *data, *QUICK_TRAINING_ARGS, "model.width=16", "load_from=hf://lab/model"
        ).err
    )

    avvp("test", "hf://lab/other", fails="Cannot download hf://lab/other")
    avvp("test", "hf://model", fails="hf://OWNER/NAME")
    avvp("publish", run.folder, "--out", "shared", "--repo", "model", fails="OWNER/NAME")
    hub.private["lab/model"] = False
    avvp("publish", run.folder, "--out", "shared", "--repo", "lab/model", "--private", fails="is public")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    avvp(
        "publish",
        run.folder,
        "--out",
        "shared",
        "--repo",
        "lab/model",
        fails=["is complete", "hf auth login"],
    )


def test_load_rejects_damaged_or_foreign_directory(avvp, run):
    avvp("test", ".", fails="holds neither best.pth nor config.json")
    avvp("publish", run.folder, "--out", "shared")
    config = json.loads(Path("shared/config.json").read_text())
    for change, message in [({"format_version": 3}, "Upgrade"), ({"inputs": 3}, "damaged")]:
        Path("shared/config.json").write_text(json.dumps(config | change))
        avvp("test", "shared", fails=message)
    Path("shared/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    avvp("test", "shared", fails="git-lfs")
    Path("shared/config.json").write_text('{"model_type": "bert"}')
    avvp("test", "shared", fails="not written by `avvp publish`")


def test_published_model_names_plugins_without_importing(avvp, roots):
    shutil.copy(Path(__file__).parents[2] / "examples/smoothing.py", "travelling_part.py")
    source = Path("travelling_part.py").read_text().replace("LocalSmoothing", "Travelling")
    Path("travelling_part.py").write_text(source)
    options = (
        "--import",
        "travelling_part.py",
        *QUICK_TRAINING_ARGS,
        "model.temporal={'type': 'Travelling'}",
    )
    avvp("train", "han_custom", "--data-root", roots["Custom"], "--work-dir", "run", *options)
    avvp("publish", "run", "--out", "shared")
    assert json.loads(Path("shared/config.json").read_text())["plugins"] == ["travelling_part"]

    command = [sys.executable, "-m", "avvp_zoo", "test", "shared", "--data-root", roots["Custom"]]
    stderr = subprocess.run(command, capture_output=True, text=True).stderr
    assert "registered as Travelling" in stderr
    assert "trained with travelling_part" in stderr


def test_find_citations_cites_method_and_dataset_once():
    def get_keys(config, dataset):
        return [entry.partition("{")[2].partition(",")[0] for entry in find_citations(config, dataset)]

    assert get_keys("han_llp", "LLP") == ["tian2020avvp", "avvp_zoo"]
    assert get_keys("cats_audio_llp", "LLP") == ["chen2025tencats", "tian2020avvp", "avvp_zoo"]
    assert get_keys("human", "Custom") == ["avvp_zoo"]


def test_stage_fingerprint_follows_weights_in_work_dir(avvp, roots):
    data = ("--data-root", roots["Custom"], *QUICK_TRAINING_ARGS)
    stage = ("stages={'labels': {'type': 'Label', 'checkpoint': 'teacher'}}", "dataset.pseudo_labels=@labels")
    for seed in (1, 2):
        shutil.rmtree("teacher", ignore_errors=True)
        avvp("train", "han_custom", *data, "--work-dir", "teacher", "--seed", seed)
        assert "is finished" not in avvp("train", "valor_custom", *data, *stage).err
    assert "Resuming teacher/epoch_1.pth" in avvp("train", "han_custom", *data, "--resume", "teacher").err


def test_published_config_scope_imports_nothing(avvp, run, roots, monkeypatch, tmp_path):
    Path("unwanted").mkdir()
    Path("unwanted/registry.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    avvp("publish", run.folder, "--out", "shared")
    stored = json.loads(Path("shared/config.json").read_text())
    stored["config"]["dataset"]["type"] = "unwanted.LLP"
    Path("shared/config.json").write_text(json.dumps(stored))
    avvp("test", "shared", "--data-root", roots["LLP"], fails="No dataset is registered")
    assert not Path("imported").exists()
