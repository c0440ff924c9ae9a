import io
import json
import math
import random
import shutil
import socket
import stat
import sys
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import h5py
import pytest
from data.download_hosts import FEATS_ID, QUOTA_PAGE, compute_sha256, make_tar, make_zip, serve_hosts
from huggingface_hub import constants
from tiny_data import LLP_SHAPES, QUICK_TRAINING_ARGS, write_llp

from avvp_zoo.cli import main
from avvp_zoo.config import load_settings
from avvp_zoo.data.downloads import archives, prepare_dataset, remote_zip, tasks
from avvp_zoo.data.downloads.catalogue import RELEASES
from avvp_zoo.stages.text_prefetch import prefetch_text_encoders
from avvp_zoo.text.embedding import TextRequest
from avvp_zoo.utils.locking import lock_directory

VIDEO_IDS = ("-abcdefghij", "_bcdefghijk")
CHUNK_BYTES = 512 * 1024  # gdown keeps only complete chunks of a dropped transfer
VGGISH, RGB = "audio_features_vggish.tar.gz", "visual_features_i3d_rgb.tar.gz"


def make_features(*patterns, size=100):
    names = [pattern.replace("*", video) for pattern in patterns for video in VIDEO_IDS]
    return {name: random.Random(name).randbytes(size) for name in names}


def make_label_table(label, *names):
    return "".join(["filename\tevent_labels\n", *(f"{name}\t{label}\n" for name in names)]).encode()


# As in LLP, an event names a clip that is in no split.
EVENT_TABLE = b"filename,onset,offset,event_labels\nunlisted000_0_10,0,1,Dog\n"
TABLES = {file.path: make_label_table("Dog") for file in RELEASES["llp"].annotations} | {
    **dict.fromkeys(["AVVP_eval_audio.csv", "AVVP_eval_visual.csv"], EVENT_TABLE),
    "AVVP_train.csv": make_label_table("Dog", f"{VIDEO_IDS[0]}_20_30"),
    "AVVP_test_pd.csv": make_label_table("Dog", f"{VIDEO_IDS[1]}_0_10"),
}
UNAV_DATABASE = {
    video_id: {"subset": subset, "duration": 10, "annotations": []}
    for video_id, subset in zip(VIDEO_IDS, ("train", "test"))
}
UNAV_JSON = json.dumps({"database": UNAV_DATABASE}).encode()
MOTION = make_features("feats/r2plus1d_18/*.npy")
FEATS = (
    MOTION | make_features("feats/vggish/*.npy") | make_features("feats/res152/*.npy", size=3 * CHUNK_BYTES)
)
CLIP = make_features("CLIP/features/*.npy", "CLIP/segment_pseudo_labels/*.npy", size=CHUNK_BYTES)
CLAP = make_features("CLAP/features/*.npy", "CLAP/segment_pseudo_labels/*.npy")
LLP = TABLES | FEATS | CLIP | CLAP
UNAV = {"annotations/unav100_annotations.json": UNAV_JSON} | make_features(
    *(f"av_features/*_{stream}.npy" for stream in ("vggish", "rgb", "flow"))
)


def make_unav_archive(directory):
    suffix = f"_{directory.rpartition('_')[2]}.npy"
    return make_tar({f"{directory}/{Path(name).name}": UNAV[name] for name in UNAV if name.endswith(suffix)})


def make_hdf5(name, row_count=2):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file["avadataset"] = [list(name.encode())] * row_count
    return buffer.getvalue()


def make_lfav_archive(pack, directory, prefix):
    return pack({prefix + Path(name).name: LFAV[name] for name in LFAV if name.startswith(directory)})


LFAV = {
    file.path: make_label_table("dog", VIDEO_IDS[file.name.startswith("test")])
    for file in RELEASES["lfav"].annotations
}
LFAV |= make_features(*(archive.patterns[0] for archive in RELEASES["lfav"].archives))
AVE = {file.name: make_hdf5(file.name) for file in (*RELEASES["ave"].annotations, *RELEASES["ave"].archives)}
AVE["Annotations.txt"] = "".join(f"Bark&{video_id}&good&0&10\n" for video_id in VIDEO_IDS).encode()
UWAV = {
    model: make_features(
        f"feats_{model}/segment_feats/*.npy", f"feats_{model}/event_feats/all_event_feats.npy"
    )
    for model in ("CLAP", "CLIP")
}
PUBLISHED = TABLES | {
    **AVE,
    **{file.name: LFAV[file.path] for file in RELEASES["lfav"].annotations},
    # LFAV's authors do not say how their archives are packed.
    "lfav_vggish.zip": make_lfav_archive(make_zip, "audio-feat-vggish", "vggish/"),
    "lfav_res18.zip": make_lfav_archive(make_zip, "visual-feat-res18", ""),
    "lfav_r2plus1d_18.zip": make_lfav_archive(make_tar, "visual-feat-r2plus1d", "home/feats/"),
    **{f"UnAV_{model}.zip": make_zip(files) for model, files in UWAV.items()},
    "feats.zip": make_zip(
        FEATS | {f"__MACOSX/feats/vggish/._{VIDEO_IDS[0]}.npy": b"", "feats/notes.txt": b""}
    ),
    "CLIP.zip": make_zip(CLIP),
    "CLAP.zip": make_zip(CLAP),
    "unav100_annotations.json": UNAV_JSON,
    **{
        file.name: make_unav_archive(file.name.removesuffix(".tar.gz"))
        for file in RELEASES["unav100"].archives[:3]
    },
}


@pytest.fixture(autouse=True)
def hosts(monkeypatch):
    """Shrink the releases to two videos, and send every request to the loopback server."""
    for name, release in RELEASES.items():
        annotations = tuple(
            replace(file, size=len(PUBLISHED[file.name]), sha256=compute_sha256(PUBLISHED[file.name]))
            for file in release.annotations
        )
        pinned_archives = tuple(
            replace(file, sha256=file.sha256 and compute_sha256(PUBLISHED[file.name]))
            for file in release.archives
        )
        small_release = replace(
            release, video_count=len(VIDEO_IDS), annotations=annotations, archives=pinned_archives
        )
        monkeypatch.setitem(RELEASES, name, small_release)
    with serve_hosts(monkeypatch, PUBLISHED) as server:
        yield server


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def source_dir(tmp_path):
    return write_files(tmp_path / "manual downloads", PUBLISHED)


@pytest.fixture
def run_prepare(root, capsys):
    def run_prepare(*arguments, status=0):
        exit_status = main(["prepare", *map(str, arguments), "--data-root", str(root)])
        messages = capsys.readouterr().err
        assert exit_status == status, messages
        return messages

    return run_prepare


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def hash_files(directory):
    """Return the SHA-256 of each file by relative path, which keeps a failed comparison short."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {
        path.relative_to(directory).as_posix(): compute_sha256(path.read_bytes())
        for path in paths
        if path.name not in (".unpacked.json", ".prepare.lock")
    }


def assert_files_equal(directory, files):
    assert hash_files(directory) == {name: compute_sha256(content) for name, content in files.items()}


def write_config(tmp_path, dataset):
    path = tmp_path / "config.py"
    groups = "".join(f"{key} = dict()\n" for key in ("model", "randomness"))
    groups += "train_cfg = dict(max_epochs=1)\n"
    path.write_text(f"dataset = {dataset!r}\n{groups}")
    return path


@pytest.mark.parametrize(
    ("dataset", "files", "terms"),
    [("llp", LLP, "GPL-3.0"), ("unav100", UNAV, "CC BY"), ("lfav", LFAV, "CC BY-NC")],
)
def test_prepare_downloads_published_layout_once(run_prepare, root, hosts, dataset, files, terms):
    messages = run_prepare(dataset)
    assert_files_equal(root, files)
    assert "2 of 2 videos" in messages
    assert messages.index(terms) < messages.index("B to download") < messages.index("Unpacked")
    hosts.requests.clear()
    run_prepare(dataset)
    assert not hosts.requests


def test_prepare_installs_ave_files_unchanged(run_prepare, root, hosts):
    assert "no licence" in run_prepare("ave")
    assert_files_equal(root, AVE)
    hosts.requests.clear()
    run_prepare("ave", "--config", "han_ave")
    assert not hosts.requests
    assert "no feature set 'uwav'" in run_prepare("ave", "--features", "uwav", status=1)


def test_prepare_copies_local_hdf5_unless_truncated(run_prepare, root, source_dir):
    write_files(source_dir, {"visual_feature.h5": AVE["visual_feature.h5"][:-9]})
    assert "truncated" in run_prepare("ave", "--from", source_dir, status=1)
    assert not (root / "visual_feature.h5").exists()
    run_prepare("ave", "--from", write_files(source_dir, AVE))
    assert_files_equal(root, AVE)
    assert_files_equal(source_dir, PUBLISHED)


def test_prepare_verifies_pinned_archive_checksums(run_prepare, root, hosts, source_dir):
    command = ("unav100", "--features", "uwav")
    other = make_zip(UWAV["CLAP"] | {"notes.txt": b""})
    hosts.files["UnAV_CLAP.zip"] = other  # The Hub reports the checksum of this file.
    assert "SHA-256" in run_prepare(*command, status=1)
    assert "SHA-256" in run_prepare(
        *command, "--from", write_files(source_dir, {"UnAV_CLAP.zip": other}), status=1
    )
    assert not (root / "feats_CLAP").exists()
    hosts.files["UnAV_CLAP.zip"] = PUBLISHED["UnAV_CLAP.zip"]
    run_prepare(*command)
    assert_files_equal(
        root, {"annotations/unav100_annotations.json": UNAV_JSON} | UWAV["CLAP"] | UWAV["CLIP"]
    )


def test_prepare_annotations_only_uses_default_root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["prepare", "llp", "--annotations-only"]) == 0
    assert_files_equal(tmp_path / "data/llp", TABLES)


def test_prepare_config_selects_features(run_prepare, root):
    run_prepare("llp", "--config", "han_llp")
    assert_files_equal(root, TABLES | FEATS)


def test_prepare_keeps_shared_archive_if_host_ignores_ranges(run_prepare, root, hosts):
    hosts.supports_ranges = False
    run_prepare("llp", "--features", "clip_clap")
    assert_files_equal(root, TABLES | MOTION | CLIP | CLAP | {"downloads/feats.zip": PUBLISHED["feats.zip"]})
    hosts.requests.clear()
    run_prepare("llp")
    assert_files_equal(root, LLP)
    assert not hosts.requests


def test_prepare_skips_features_unpacked_by_user(run_prepare, root, hosts):
    write_files(root, FEATS)
    run_prepare("llp")
    assert_files_equal(root, LLP)
    assert "feats.zip" not in hosts.offsets


def test_prepare_restores_deleted_file_and_removes_partial_write(run_prepare, root):
    run_prepare("unav100")
    (root / f"av_features/{VIDEO_IDS[0]}_rgb.npy").rename(root / "av_features/.rgb.npy.1.partial")
    run_prepare("unav100")
    assert_files_equal(root, UNAV)


def test_prepare_downloads_incomplete_archive_once(run_prepare, root, hosts, source_dir):
    name = f"av_features/{VIDEO_IDS[0]}_rgb.npy"
    hosts.files[RGB] = make_tar({name: UNAV[name]})
    assert "1 of 2 videos" in run_prepare("unav100")
    hosts.requests.clear()
    run_prepare("unav100")
    run_prepare("unav100", "--from", source_dir)
    assert_files_equal(root, UNAV)
    assert not hosts.requests


@pytest.mark.parametrize("name", ["feats.zip", "CLIP.zip"])
def test_prepare_resumes_dropped_connections(run_prepare, root, hosts, name):
    hosts.drop_after_bytes[name] = CHUNK_BYTES
    assert f"Cannot get {name}" in run_prepare("llp", status=1)
    assert hosts.offsets[name][-4:] == [0, CHUNK_BYTES, 2 * CHUNK_BYTES, 3 * CHUNK_BYTES]
    hosts.offsets.clear()
    run_prepare("llp")
    assert_files_equal(root, LLP)
    assert min(filter(None, hosts.offsets[name])) == 4 * CHUNK_BYTES


@pytest.mark.parametrize(
    ("name", "cause", "page_url", "failed_files"),
    [("feats.zip", "Too many users", FEATS_ID, FEATS), ("CLIP.zip", "quota", "valor_features", CLIP)],
)
def test_prepare_reports_quota_page(run_prepare, root, hosts, tmp_path, name, cause, page_url, failed_files):
    hosts.substitutes[name] = QUOTA_PAGE
    error = run_prepare("llp", status=1).partition("error: ")[2]
    assert all(text in error for text in (name, cause, page_url, "--from DIR"))
    assert_files_equal(root, {path: content for path, content in LLP.items() if path not in failed_files})
    run_prepare("llp", "--from", write_files(tmp_path / "browser", {name: PUBLISHED[name]}))
    assert_files_equal(root, LLP)


def test_prepare_removes_stale_partial_downloads(run_prepare, root, source_dir):
    write_files(root, {"downloads/CLAP.zip12345678.gdown.part": PUBLISHED["CLAP.zip"]})
    write_files(root, {"downloads/feats.zip12345678.gdown.part": b"PK"})
    run_prepare("llp", "--features", "standard", "--from", source_dir)
    run_prepare("llp")
    assert_files_equal(root, LLP)


@pytest.mark.parametrize("name", ["AVVP_train.csv", "CLAP.zip"])
def test_prepare_discards_download_with_wrong_checksum(run_prepare, root, hosts, name):
    hosts.substitutes[name] = PUBLISHED[name][::-1]
    assert f"Cannot get {name}: the download has the SHA-256" in run_prepare("llp", status=1)
    assert not list(root.rglob(f"{name}*"))


def test_prepare_reports_files_missing_from_host(run_prepare, hosts):
    hosts.files["renamed.tar.gz"] = hosts.files.pop(RGB)
    del hosts.files["CLIP.zip"], hosts.files["AVVP_train.csv"]
    assert "renamed.tar.gz" in run_prepare("unav100", status=1)
    error = run_prepare("llp", status=1)
    assert "Cannot get CLIP.zip" in error
    assert "Cannot get AVVP_train.csv: 404" in error


def test_prepare_reports_network_failure(run_prepare, root, monkeypatch):
    def fail(*args, **options):
        raise socket.gaierror("Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    for dataset in RELEASES:
        assert "--from DIR" in run_prepare(dataset, status=1)
    assert_files_equal(root, {})


@pytest.mark.parametrize(("dataset", "files"), [("llp", LLP), ("unav100", UNAV)])
def test_prepare_from_uses_no_network_and_keeps_source(run_prepare, root, hosts, source_dir, dataset, files):
    run_prepare(dataset, "--from", source_dir.parent)
    assert_files_equal(root, files)
    assert_files_equal(source_dir, PUBLISHED)
    assert not hosts.requests


def test_prepare_from_reports_missing_file(run_prepare, hosts, source_dir):
    (source_dir / "CLAP.zip").unlink()
    assert f"Cannot get CLAP.zip: it is not in {source_dir}" in run_prepare(
        "llp", "--from", source_dir, status=1
    )
    assert not hosts.requests


def make_zip_with_symlink():
    link = zipfile.ZipInfo("CLAP/features/link.npy")
    link.external_attr = stat.S_IFLNK << 16
    return make_zip(CLAP | {link: b"elsewhere"})


def flip_byte(archive, content):
    return archive.replace(content, bytes([content[0] ^ 1]) + content[1:])


BAD_FILES = {
    "page": ("CLAP.zip", QUOTA_PAGE, "web page"),
    "table page": ("AVVP_train.csv", QUOTA_PAGE, "web page"),
    "edited table": ("AVVP_train.csv", b"edited", "checksum"),
    "empty": ("CLAP.zip", b"", "damaged"),
    "short zip": ("CLAP.zip", PUBLISHED["CLAP.zip"][:-50], "damaged"),
    "corrupt zip": ("CLAP.zip", flip_byte(make_zip(CLAP), next(iter(CLAP.values()))), "damaged"),
    "unknown format": ("CLAP.zip", b"Rar!\x1a\x07\x00" + bytes(range(256)) * 4, "unsupported format"),
    "other layout": ("CLAP.zip", make_zip({"other/a.npy": b""}), "it contains other/a.npy"),
    "parent": ("CLAP.zip", make_zip(CLAP | {"../features/a.npy": b""}), "outside the archive"),
    "backslash": ("CLAP.zip", make_zip(CLAP | {"..\\features\\a.npy": b""}), "outside the archive"),
    "zip link": ("CLAP.zip", make_zip_with_symlink(), "link"),
    "absolute": (VGGISH, make_tar({"/a_vggish.npy": b""}), "outside the archive"),
    "tar link": (VGGISH, make_tar({"a_vggish.npy": "elsewhere"}), "link"),
    "short tar": (VGGISH, PUBLISHED[VGGISH][:-50], "damaged"),
    "corrupt tar": (VGGISH, flip_byte(PUBLISHED[VGGISH], UNAV[list(UNAV)[1]]), "damaged"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_prepare_rejects_invalid_local_file(run_prepare, root, source_dir, case):
    name, content, cause = BAD_FILES[case]
    write_files(source_dir, {name: content})
    error = run_prepare("unav100" if name == VGGISH else "llp", "--from", source_dir, status=1).partition(
        "error: "
    )[2]
    assert str(source_dir / name) in error
    assert cause in error.replace(str(source_dir), "")
    assert not list(root.glob({"CLAP.zip": "CLAP", VGGISH: "av_features/*vggish*"}.get(name, name)))
    assert (source_dir / name).read_bytes() == content


@pytest.mark.parametrize("name", ["AVVP_train.csv", f"feats/vggish/{VIDEO_IDS[0]}.npy"])
def test_prepare_never_overwrites_differing_file(run_prepare, root, name):
    write_files(root, {name: b"mine"})
    error = run_prepare("llp", status=1)
    assert str(root / name) in error
    assert "differ" in error
    assert (root / name).read_bytes() == b"mine"
    (root / name).unlink()
    run_prepare("llp")
    assert_files_equal(root, LLP)


def test_prepare_checks_space_before_downloading_and_before_unpacking(
    run_prepare, root, source_dir, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=CHUNK_BYTES))
    assert "larger disk" in run_prepare("llp", status=1)
    assert not root.exists()
    # The unpacked size of a tar archive is known only once it is read.
    with tarfile.open(source_dir / RGB, "w:gz") as archive:
        info = tarfile.TarInfo(f"{VIDEO_IDS[0]}_rgb.npy")
        info.size = 2 * CHUNK_BYTES
        archive.addfile(info, io.BytesIO(bytes(info.size)))
    assert f"Unpacking {source_dir / RGB} needs" in run_prepare("unav100", "--from", source_dir, status=1)
    assert_files_equal(root, {name: content for name, content in UNAV.items() if "_rgb" not in name})


@pytest.mark.parametrize(("answer", "flags", "status"), [("n", [], 1), ("y", [], 0), ("n", ["--yes"], 0)])
def test_prepare_prompts_on_terminal(run_prepare, root, monkeypatch, answer, flags, status):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr("builtins.input", lambda: answer)
    assert ("Continue?" in run_prepare("unav100", *flags, status=status)) == (not flags)
    assert root.exists() == (status == 0)


def test_prepare_rejects_concurrent_writer(run_prepare, root):
    with lock_directory(root, "prepare"):
        assert "Another `avvp prepare`" in run_prepare("unav100", status=1)


def test_prepare_rejects_invalid_arguments(run_prepare, root, tmp_path, hosts):
    unav = write_config(tmp_path, {"type": "UnAV100"})
    assert "UnAV100, not llp" in run_prepare("llp", "--config", unav, status=1)
    assert "only one of them" in run_prepare("llp", "--config", unav, "--features", "standard", status=1)
    assert "Choose among standard, uwav, or omit --features" in run_prepare(
        "unav100", "--features", "clip_clap", status=1
    )
    assert "not a directory" in run_prepare("llp", "--from", unav, status=1)
    root.touch()
    assert "is a file" in run_prepare("llp", status=1)
    assert not hosts.requests


def test_prepare_config_selects_teacher_features_and_class_tables(root, source_dir, monkeypatch):
    uwav = {}
    for model in ("CLAP", "CLIP"):
        files = make_features("segment_feats/*.npy") | {"event_feats/all_event_feats.npy": model.encode()}
        (source_dir / f"LLP_{model}.zip").write_bytes(make_zip(files))
        uwav |= {f"feats_{model}/{name}": content for name, content in files.items()}
    assert (
        main(["prepare", "llp", "--data-root", str(root), "--config", "uwav_llp", "--from", str(source_dir)])
        == 0
    )
    assert_files_equal(root, TABLES | FEATS | uwav)

    glove = replace(RELEASES["llp"].optional_files[0], sha256=compute_sha256(b"vectors"))
    monkeypatch.setitem(RELEASES, "llp", replace(RELEASES["llp"], optional_files=(glove,)))
    (source_dir / glove.name).write_bytes(b"vectors")
    assert (
        main(["prepare", "llp", "--data-root", str(root), "--config", "leap_llp", "--from", str(source_dir)])
        == 0
    )
    labels = {name: content for name, content in (CLIP | CLAP).items() if "pseudo" in name}
    assert_files_equal(root, TABLES | FEATS | uwav | labels | {glove.name: b"vectors"})


def add_unlisted_videos(files, pattern, count=3):
    """Put videos that no split lists before `files`, as LLP's `r2plus1d_18` has some."""
    return {
        pattern.replace("*", f"unlisted{index:03}"): bytes([index]) * 100 for index in range(count)
    } | files


@pytest.mark.parametrize(
    ("dataset", "files", "pattern"),
    [
        ("llp", LLP, "feats/r2plus1d_18/*.npy"),
        ("unav100", UNAV, "av_features/*_rgb.npy"),
        ("lfav", LFAV, "audio-feat-vggish-align/*.npy"),
    ],
)
@pytest.mark.parametrize("has_annotations", [True, False])
def test_prepare_checks_video_ids_instead_of_file_counts(
    run_prepare, root, dataset, files, pattern, has_annotations
):
    files = add_unlisted_videos(files, pattern)
    write_files(root, {name: files[name] for name in files if has_annotations or name.endswith(".npy")})
    (root / pattern.replace("*", VIDEO_IDS[1])).unlink()
    run_prepare(dataset)
    assert_files_equal(root, files)


def test_prepare_checks_ave_row_counts(run_prepare, root):
    write_files(root, AVE | {"visual_feature.h5": make_hdf5("incomplete", row_count=1)})
    assert "the annotations list 2 videos" in run_prepare("ave", status=1)


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_prepare_resumes_interrupted_unpack(run_prepare, root, hosts, monkeypatch, supports_ranges):
    motion = add_unlisted_videos(MOTION, "feats/r2plus1d_18/*.npy")
    hosts.files["feats.zip"], hosts.supports_ranges = make_zip(motion | FEATS), supports_ranges
    read_bytes = archives.Member.read_bytes

    def interrupt_at_last_video(member):
        if member.name == f"feats/r2plus1d_18/{VIDEO_IDS[1]}.npy":
            raise KeyboardInterrupt
        return read_bytes(member)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(archives.Member, "read_bytes", interrupt_at_last_video)
        prepare_dataset("llp", root, features=["clip_clap"])
    assert len(list(root.glob("feats/r2plus1d_18/*"))) == 4
    hosts.offsets.clear()
    run_prepare("llp", "--features", "clip_clap")
    kept_archive = {} if supports_ranges else {"downloads/feats.zip": hosts.files["feats.zip"]}
    assert_files_equal(root, TABLES | motion | CLIP | CLAP | kept_archive)
    assert hosts.offsets.get("feats.zip", []) == [0] * supports_ranges  # only the request for its size


@pytest.mark.parametrize(("file_count", "is_downloaded"), [(1, False), (2, True)])
def test_prepare_migrates_version_1_receipt(run_prepare, root, hosts, file_count, is_downloaded):
    write_files(root, UNAV | {".unpacked.json": json.dumps({"av_features/*_rgb.npy": file_count}).encode()})
    (root / f"av_features/{VIDEO_IDS[1]}_rgb.npy").unlink()
    run_prepare("unav100")
    assert (RGB in hosts.offsets) == is_downloaded


@pytest.fixture
def motion_files(hosts, monkeypatch):
    """Serve a compressed `feats.zip` whose 202 shuffled `r2plus1d_18` members take three range requests."""
    monkeypatch.setattr(remote_zip, "_MAX_RANGE_BYTES", 90_000)
    names = [f"feats/r2plus1d_18/unlisted{index:03}.npy" for index in range(200)]
    files = list((MOTION | {name: random.Random(name).randbytes(1000) for name in names}).items())
    random.Random(0).shuffle(files)
    hosts.files["feats.zip"] = make_zip(dict(files) | FEATS, zipfile.ZIP_DEFLATED)
    return dict(files)


def test_prepare_reads_required_members_in_coalesced_ranges(run_prepare, root, hosts, motion_files):
    run_prepare("llp", "--features", "clip_clap")
    assert_files_equal(root, TABLES | motion_files | CLIP | CLAP)
    ranges = hosts.ranges["feats.zip"]
    assert len(ranges) == 2 * 2 + 3  # a probe and the central directory, to plan and again to download
    assert sum(end - start for start, end in ranges) < len(hosts.files["feats.zip"]) / 8


@pytest.mark.parametrize(
    ("failure", "cause"), [("transient", None), ("quota", "download quota"), ("corruption", "Bad CRC-32")]
)
def test_prepare_retries_and_resumes_range_requests(run_prepare, root, hosts, motion_files, failure, cause):
    def inject_failure(name, start, end):
        hosts.drop_after_bytes.clear()
        hosts.substitutes.clear()
        if name != "feats.zip" or not 0 < start < 90_000:  # All but the second range of members.
            return
        if failure == "quota":
            hosts.substitutes[name] = QUOTA_PAGE
        elif failure == "corruption":
            hosts.substitutes[name] = flip_byte(hosts.files[name], list(motion_files.values())[100])
        elif hosts.ranges[name].count((start, end)) < 3:
            hosts.drop_after_bytes[name] = 1000

    hosts.on_range = inject_failure
    messages = run_prepare("llp", "--features", "clip_clap", status=int(cause is not None))
    if cause:
        assert cause in messages
        hosts.on_range = lambda name, start, end: None
        hosts.ranges.clear()
        run_prepare("llp", "--features", "clip_clap")
        assert min(start for start, end in hosts.ranges["feats.zip"] if end > 2) > 80_000
    assert_files_equal(root, TABLES | motion_files | CLIP | CLAP)


@pytest.mark.parametrize("supports_ranges", [True, False])
@pytest.mark.parametrize("feature_set", ["standard", "clip_clap"])
def test_prepare_requires_peak_disk_usage(
    run_prepare, root, hosts, monkeypatch, supports_ranges, feature_set
):
    def measure_usage():
        paths = [path for path in root.rglob("*") if path.is_file() and not path.name.startswith(".")]
        usages.append(sum(math.ceil(path.stat().st_size / 4096) * 4096 for path in paths))

    def write_and_measure(extraction):
        write_extraction(extraction)
        measure_usage()

    # An archive that cannot be listed is estimated from the published shapes.
    for name, patterns in ((archive.name, archive.patterns) for archive in RELEASES["llp"].archives[:3]):
        sizes = {
            pattern: 128 + 4 * math.prod(LLP_SHAPES.get(pattern.removesuffix("/*.npy"), (10, 25)))
            for pattern in patterns
        }
        hosts.files[name] = make_zip(
            {
                path: content
                for pattern in patterns
                for path, content in make_features(pattern, size=sizes[pattern]).items()
            }
        )
    hosts.supports_ranges = supports_ranges
    usages, required_bytes, write_extraction = [], [], archives.Extraction.write_files
    monkeypatch.setattr(archives.Extraction, "write_files", write_and_measure)
    monkeypatch.setattr(tasks, "require_space", lambda root, size, operation: required_bytes.append(size))
    run_prepare("llp", "--features", feature_set)
    assert required_bytes == [max(usages)]


@pytest.mark.parametrize(("failure_count", "status", "listing_count"), [(0, 0, 1), (2, 0, 3), (9, 1, 4)])
def test_prepare_lists_drive_directory_once_with_retries(
    run_prepare, root, hosts, failure_count, status, listing_count
):
    write_files(root, {"annotations/unav100_annotations.json": UNAV_JSON})
    hosts.listing_failures = failure_count
    run_prepare("unav100", status=status)
    assert sum("embeddedfolderview" in path for path, _ in hosts.requests) == listing_count


@pytest.mark.parametrize("arguments", [("unav100",), ("llp", "--features", "clip_clap")])
def test_prepare_sends_cookies_only_to_drive(run_prepare, root, hosts, tmp_path, arguments):
    hosts.drive_cookie = "SID=secret"
    assert "--cookies FILE" in run_prepare(*arguments, status=1)
    content = b"# Netscape HTTP Cookie File\n" + b"".join(
        domain + b"\tTRUE\t/\tTRUE\t0\tSID\tsecret\n"
        for domain in (b".google.com", b".githubusercontent.com")
    )
    write_files(tmp_path / "browser", {"cookies.txt": content})
    shutil.rmtree(root, ignore_errors=True)
    run_prepare(*arguments, "--cookies", tmp_path / "browser/cookies.txt")
    assert_files_equal(root, UNAV if "unav100" in arguments else TABLES | MOTION | CLIP | CLAP)
    assert all("id=" in path for path, cookie in hosts.requests if cookie)
    assert_files_equal(tmp_path / "browser", {"cookies.txt": content})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b'[{"SID": "secret"}]', "invalid format"),
        (b"# Netscape HTTP Cookie File\nSID\tsecret\n", "invalid format"),
        (b"# Netscape HTTP Cookie File\n.google.com\tTRUE\t/\tTRUE\t1\tSID\tsecret\n", "no unexpired cookie"),
    ],
)
def test_prepare_rejects_invalid_cookies(run_prepare, hosts, content, cause):
    if content:
        Path("cookies.txt").write_bytes(content)
    error = run_prepare("llp", "--cookies", "cookies.txt", status=1)
    assert cause in error
    assert "secret" not in error
    assert not hosts.requests


TEACHER_CONFIG = """
_base_ = ["avvp_zoo::han_llp.py"]
stages = dict(
    teacher=dict(type="Train", config="tencats_llp", options={"model.width": 16, "train_cfg.max_epochs": 1}),
    labels=dict(type="Label", checkpoint="@teacher"),
)
dataset = dict(pseudo_labels="@labels")
model = dict(losses=dict(segment=dict(type="PseudoLabelBCE")))
"""


@pytest.mark.parametrize(
    "base_config", ['_base_ = ["avvp_zoo::tencats_llp.py"]\n', TEACHER_CONFIG], ids=["model", "stage"]
)
def test_prepare_config_caches_text_embeddings_for_offline_run(
    avvp, root, hosts, tmp_path, tiny_weights, monkeypatch, base_config
):
    write_llp(root)
    shutil.rmtree(root / "prompts")
    annotations = tuple(
        replace(file, sha256=compute_sha256((root / file.path).read_bytes()))
        for file in RELEASES["llp"].annotations
        if (root / file.path).exists()
    )
    monkeypatch.setitem(RELEASES, "llp", replace(RELEASES["llp"], annotations=annotations))
    monkeypatch.setenv("AVVP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    Path("config.py").write_text(base_config + 'text_encoders = dict(visual=dict(model="Tiny"))\n')
    prepare_command = ("prepare", "llp", "--config", "config.py", "--data-root", root)
    with monkeypatch.context() as patch:
        patch.delenv("AVVP_WEIGHTS")
        avvp(*prepare_command, fails=["are complete, but the text encoders", "AVVP_WEIGHTS"])
    avvp(*prepare_command)
    monkeypatch.delenv("AVVP_WEIGHTS")
    avvp("train", "config.py", "--data-root", root, *QUICK_TRAINING_ARGS, "model.width=16")
    assert not hosts.requests


@pytest.mark.parametrize(
    ("config", "expected_encoders"),
    [
        ("han_llp", set()),
        ("uwav_llp", set()),
        ("evipls_llp", set()),
        ("leap_llp", set()),
        ("lsld_llp", {"laion/clap-htsat-unfused", "ViT-B-16-quickgelu"}),
    ],
)
def test_prefetch_finds_stage_encoders_from_annotations_alone(root, monkeypatch, config, expected_encoders):
    encoders = set()
    monkeypatch.setattr(TextRequest, "embed", lambda request: encoders.add(request.encoder_config["model"]))
    prefetch_text_encoders(load_settings(config, {"data_root": str(write_files(root, TABLES))}))
    assert encoders == expected_encoders
