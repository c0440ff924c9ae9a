"""`avvp prepare audioset20`, on tiny synthetic sources behind a loopback server."""

import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from data.download_hosts import compute_sha256, make_zip, serve_hosts

from avvp_zoo import open_dataset
from avvp_zoo.data.downloads import audioset
from avvp_zoo.structures import Grid

ARCHIVE = "74631509d84101529609c325c410319fccb526e8.zip"
CHUNK_BYTES = 512 * 1024  # gdown keeps only complete chunks of a dropped transfer
ROOT = Path("data/audioset20")


def find_name(bucket):
    """Return an ID that starts with the table's prefix `Y`, in the given bucket of the split."""
    names = (f"Y-{index:09}" for index in range(10_000))
    return next(name for name in names if zlib.crc32(name.encode()) % 100 == bucket)


TRAIN, VAL, LAST_VAL, TEST, SHORT, BRIEF, UNLABELLED = map(find_name, [59, 60, 74, 75, 1, 2, 3])
EVENTS = [
    (TRAIN, 0.0, 1.05, "Male speech, man speaking"),  # 0.09 s of segment 1
    (TRAIN, 0.0, 10.0, "Speech"),
    (VAL, 0.8, 2.1, "Dog"),
    (VAL, 2.9, 3.1, "Dog"),
    (VAL, 9.0, 10.0, "Dog"),
    (LAST_VAL, 0.0, 0.5, "Bell"),
    (TEST, 5.0, 5.5, "Walk, footsteps"),
    (SHORT, 0.0, 5.0, "Dog"),
    (BRIEF, 0.2, 0.27, "Dog"),  # Overlaps are not added up.
    (BRIEF, 0.5, 0.57, "Dog"),
    ("no_features", 0.0, 5.0, "Dog"),
]
TABLE = "filename\tonset\toffset\tevent_label\n" + "".join(
    f"Y{name}.wav\t{onset}\t{offset}\t{label}\n" for name, onset, offset, label in EVENTS
)
FEATURES = {
    name: np.random.default_rng(seed).integers(256, size=(9 if name == SHORT else 10, 128), dtype=np.uint8)
    for seed, name in enumerate([TRAIN, VAL, LAST_VAL, TEST, SHORT, BRIEF, UNLABELLED])
}


def encode_field(number, *values):
    payload = b"".join(values)
    high, low = divmod(len(payload), 128)
    return bytes([number << 3 | 2, *([low | 0x80, high] if high else [low])]) + payload


def encode_record(name):
    def encode_entry(key, *value):
        return encode_field(1, encode_field(1, key), encode_field(2, *value))

    context = [
        encode_entry(b"labels", encode_field(3, encode_field(1, b"\x01\x02"))),
        encode_entry(b"video_id", encode_field(1, encode_field(1, name.encode()))),
    ]
    rows = [encode_field(1, encode_field(1, encode_field(1, row.tobytes()))) for row in FEATURES[name]]
    message = encode_field(1, *context) + encode_field(2, encode_entry(b"audio_embedding", *rows))
    return struct.pack("<QI", len(message), 0) + message + bytes(4)


SHARDS = [b"".join(map(encode_record, names)) for names in (list(FEATURES)[:3], list(FEATURES)[3:])]
MEMBERS = {
    "repo/mgc/tests/data/eval/ya.tfrecord": SHARDS[1],
    "repo/mgc/tests/data/eval/YA.tfrecord": SHARDS[0],
    "repo/mgc/tests/data/bal_train/YA.tfrecord": bytes(2 * CHUNK_BYTES),
}


@pytest.fixture(autouse=True)
def hosts(monkeypatch):
    table = replace(audioset.EVENT_TABLE, size=len(TABLE), sha256=compute_sha256(TABLE.encode()))
    monkeypatch.setattr(audioset, "EVENT_TABLE", table)
    monkeypatch.setattr(audioset, "SHARDS_SHA256", compute_sha256(b"".join(SHARDS)))
    with serve_hosts(monkeypatch, {table.name: TABLE.encode(), ARCHIVE: make_zip(MEMBERS)}) as server:
        yield server


def read_files(root):
    return {path: path.read_bytes() for path in root.rglob("[!.]*") if path.is_file()}


def list_events(dataset, split):
    events, names = dataset.events(split), dataset.videos(split).names
    columns = zip(events.video, events.label, events.onset, events.offset)
    return sorted((names[video], dataset.classes[label], *times) for video, label, *times in columns)


def test_prepare_writes_splits_features_and_times(avvp):
    assert "CC BY 4.0" in avvp("prepare", "audioset20").err
    dataset = open_dataset("custom", ROOT)
    assert (dataset.grid, dataset.modalities) == (Grid(0.96), ("audio",))
    names = [dataset.videos(split).names for split in ("train", "val", "test")]
    assert names == [[TRAIN], sorted([VAL, LAST_VAL]), [TEST]]
    assert np.flatnonzero(dataset.videos("train").labels).tolist() == [dataset.classes.index("Man_speaking")]
    assert len(dataset.training_events()) == 0
    assert list_events(dataset, "val") == sorted(
        [(VAL, "Dog", 0, 3.84), (VAL, "Dog", 8.64, 9.6), (LAST_VAL, "Bell", 0, 0.96)]
    )
    assert list_events(dataset, "test") == [(TEST, "Footsteps", 4.8, 5.76)]
    paths = list(ROOT.glob("features/audio/*.npy"))
    assert len(paths) == 4
    for path in paths:
        np.testing.assert_allclose(np.load(path), FEATURES[path.stem] / 255 * 4 - 2, atol=1e-6)
    assert not (ROOT / "downloads").exists()


def test_training_times_need_a_separate_root(avvp):
    avvp("prepare", "audioset20", "--training-times")
    assert list_events(open_dataset("custom", ROOT), "train") == [(TRAIN, "Man_speaking", 0, 0.96)]
    files = read_files(ROOT)
    avvp("prepare", "audioset20", fails="Choose another --data-root")
    assert read_files(ROOT) == files


def test_prepare_downloads_only_for_incomplete_root(avvp, hosts):
    avvp("prepare", "audioset20")
    files = read_files(ROOT)
    hosts.requests.clear()
    avvp("prepare", "audioset20")
    assert not hosts.requests
    (ROOT / f"features/audio/{TEST}.npy").unlink()
    avvp("prepare", "audioset20")
    assert read_files(ROOT) == files


@pytest.mark.parametrize("name", ["classes.txt", "train.csv", "features/audio/grid.json"])
def test_prepare_keeps_other_data(avvp, name):
    (ROOT / name).parent.mkdir(parents=True)
    (ROOT / name).write_text('{"format_version": 1, "hop": 1, "first_center": 0.5}')
    files = read_files(ROOT)
    avvp("prepare", "audioset20", fails=name)
    assert {
        path: content for path, content in read_files(ROOT).items() if "downloads" not in path.parts
    } == files


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_prepare_continues_interrupted_download(avvp, hosts, supports_ranges):
    hosts.supports_ranges, hosts.drop_after_bytes = False, {ARCHIVE: CHUNK_BYTES + 1}
    avvp("prepare", "audioset20", fails="run the command again")
    assert not (ROOT / "classes.txt").exists()
    hosts.supports_ranges, hosts.drop_after_bytes, hosts.offsets = supports_ranges, {}, {}
    avvp("prepare", "audioset20")
    assert list(hosts.offsets) == [ARCHIVE]
    assert hosts.offsets[ARCHIVE][-1] == (CHUNK_BYTES if supports_ranges else 0)
    assert open_dataset("custom", ROOT).videos("test").names == [TEST]


@pytest.mark.parametrize("name", [ARCHIVE, "dropped_val.tsv"])
def test_prepare_rejects_changed_source(avvp, hosts, name):
    changed_shard = {"repo/mgc/tests/data/eval/YA.tfrecord": encode_record(TRAIN)}
    hosts.substitutes[name] = make_zip(MEMBERS | changed_shard) if name == ARCHIVE else TABLE[:-1].encode()
    avvp("prepare", "audioset20", fails="SHA-256")
    assert not (ROOT / "features").exists()


def test_prepare_from_uses_no_network_and_keeps_source(avvp, hosts):
    source_dir = Path("manual downloads")
    source_dir.mkdir()
    (source_dir / "dropped_val.tsv").write_text(TABLE)
    avvp("prepare", "audioset20", "--from", source_dir, fails=f"archive/{ARCHIVE}")
    (source_dir / f"music-genre-classification-audioset-{ARCHIVE}").write_bytes(make_zip(MEMBERS))
    avvp("prepare", "audioset20", "--from", source_dir)
    assert open_dataset("custom", ROOT).videos("test").names == [TEST]
    assert (len(read_files(source_dir)), hosts.requests) == (2, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("audioset20 --annotations-only", "--annotations-only does not apply"),
        ("audioset20 --config han_llp", "reads the dataset LLP"),
        ("llp --training-times", "only to audioset20"),
    ],
)
def test_prepare_rejects_inapplicable_option(avvp, arguments, message):
    avvp("prepare", *arguments.split(), fails=message)
