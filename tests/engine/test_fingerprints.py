"""For every built-in config, the fingerprint depends on the content of the inputs, and not on their paths."""

import json
import re
import shutil
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from tiny_data import get_root_key

from avvp_zoo import AVVPError, list_configs
from avvp_zoo.config import load_settings
from avvp_zoo.data.datasets.lfav import LFAV_CLASSES
from avvp_zoo.engine.plan import make_plan
from avvp_zoo.text.embedding import TextRequest

opened_paths = None


def record_opened_path(event, arguments):
    if event == "open" and opened_paths is not None and isinstance(arguments[0], str | Path):
        opened_paths.add(Path(arguments[0]))


sys.addaudithook(record_opened_path)


def edit_npy(path):
    values = np.load(path)
    if "pseudo_labels" in str(path):
        np.save(path, values * np.float32(0.9))
    else:
        np.save(path, values[::-1])


def edit_npz(path):
    table = dict(np.load(path))
    np.savez(path, **table | {"embeddings": table["embeddings"][::-1]})


def edit_text(path):
    header, *rows = path.read_text().splitlines()
    if path.name == "classes.txt":
        rows = [row.upper() for row in rows]
    elif path.name == "Annotations.txt":
        rows = [row.replace("&good&0&", "&good&1&") for row in rows]
    elif "_weak" in path.name:  # LFAV's tables must all list the same videos.
        rows[0] = rows[0].partition("\t")[0] + "\t" + ",".join(LFAV_CLASSES)
    elif "onset" in header:
        rows = [re.sub(r"\t\d+\t", "\t0.5\t", row, count=1) for row in rows]
    else:
        rows = rows[:-1]
    path.write_text("\n".join([header, *rows]))


def edit_json(path):
    stored = json.loads(path.read_text())
    for video in stored["database"].values():
        video["annotations"][0]["segment"][0] -= 1
    path.write_text(json.dumps(stored))


def edit_pt(path):
    torch.save({name: -vector for name, vector in torch.load(path).items()}, path)


def edit_h5(path):
    with h5py.File(path, "r+") as file:
        (array,) = file.values()
        array[:] = array[:][::-1]


EDITS = {".npy": edit_npy, ".npz": edit_npz, ".csv": edit_text, ".txt": edit_text}
EDITS |= {".json": edit_json, ".pt": edit_pt, ".h5": edit_h5}


@contextmanager
def edit_temporarily(path):
    original = path.read_bytes()
    EDITS[path.suffix](path)
    try:
        yield
    finally:
        path.write_bytes(original)


def sample_one_file_per_stream(paths):
    """Keep one video's file of each stream, and every other file."""
    return {(path.parent, path.stem.rpartition("_")[2].isalpha() and path.stem[-4:]): path for path in paths}


@pytest.fixture(scope="module")
def root_copies(roots, tmp_path_factory):
    directory = tmp_path_factory.mktemp("copies")
    return {
        dataset_type: shutil.copytree(root, directory / dataset_type) for dataset_type, root in roots.items()
    }


@pytest.mark.parametrize("name", list_configs())
def test_fingerprint_covers_every_file_read(name, roots, root_copies, monkeypatch, tmp_path):
    global opened_paths
    dataset_type = get_root_key(name)
    options = {"model.width": 32}
    if name in ("uwav_llp", "evipls_llp"):  # Its teacher trains on another dataset, in a separate root.
        options["stages.teacher.options"] = {"data_root": str(roots["UnAV100"])}
    settings = load_settings(name, options)
    # No model is needed to find a fingerprint.
    monkeypatch.setattr("avvp_zoo.engine.plan.build_model", lambda *_: None)
    monkeypatch.setattr(TextRequest, "embed", lambda request: None)
    monkeypatch.setattr("avvp_zoo.data.checks.check_feature_layout", lambda *_: None)

    def make_plan_on(root):
        return make_plan(type(settings)(**vars(settings) | {"data_root": str(root)}))

    original = make_plan_on(roots[dataset_type]).fingerprint
    monkeypatch.setenv("AVVP_CACHE", str(tmp_path / "cache"))  # so that every feature file is read
    opened_paths = set()
    try:
        plan = make_plan_on(root_copies[dataset_type])
        read_paths = sorted(
            path for path in opened_paths if path.is_relative_to(root_copies[dataset_type]) and path.is_file()
        )
    finally:
        opened_paths = None
    assert plan.fingerprint == original

    videos = sample_one_file_per_stream(path for path in read_paths if path.suffix == ".npy")
    # Python does not see HDF5 open its files. Of `labels_noisy.h5`, only the length is read.
    videos |= {
        path: path for path in root_copies[dataset_type].glob("*.h5") if path.name != "labels_noisy.h5"
    }
    assert len(videos) >= 2
    for path in [*videos.values(), *(path for path in read_paths if path.suffix != ".npy")]:
        if path.suffix == ".npz" and not uses_prompt_table(plan, path):
            continue
        if path.name == "val.csv" and not settings.validate:  # It is only checked for videos in two splits.
            continue
        # A held-out label of LFAV that has no event is rejected.
        is_rejected = "_weak" in path.name and path.parent.name != "train"
        with (
            edit_temporarily(path),
            pytest.raises(AVVPError, match="no event") if is_rejected else nullcontext(),
        ):
            assert make_plan_on(root_copies[dataset_type]).fingerprint != original, path


def uses_prompt_table(plan, path):
    """A prompt table is always opened, but is used only if it has the requested prompts."""
    requests = [
        *plan.text.values(),
        *(request for stage in plan.stages.values() for request in stage.text.values()),
    ]
    is_read_by_teacher = any(
        uses_prompt_table(stage.plan, path) for stage in plan.stages.values() if stage.plan
    )
    return is_read_by_teacher or any(
        request.table_path == path and request.stored_embeddings is not None for request in requests
    )
