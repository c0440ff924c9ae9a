"""Extraction and prediction on segments of any length, and on one modality."""

import json
from pathlib import Path

import numpy as np
import pytest
from extraction.clips import RAW_EXTRACTOR_ARGS, write_clip

import avvp_zoo
from avvp_zoo.cli import main
from avvp_zoo.data.features.extractor_config import replace_segment_seconds
from avvp_zoo.data.features.time_grid import StreamGrid, read_stream_grid
from avvp_zoo.data.tables import EVENT_COLUMNS, write_table
from avvp_zoo.errors import AVVPError
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.extraction.choices import resolve_extractor_config
from avvp_zoo.extraction.chunk_layout import SoundWindows
from avvp_zoo.extraction.extractors import Extractor
from avvp_zoo.extraction.jpeg_frames import JPEGFrameSpec
from avvp_zoo.extraction.media import Media
from avvp_zoo.extraction.pipeline import Runtime, extract_features
from avvp_zoo.extraction.sampling import Picture, Sound, compute_frame_offsets
from avvp_zoo.extraction.uncropped_frames import UncroppedPicture
from avvp_zoo.inference.events import fill_gaps, list_events
from avvp_zoo.inference.records import read_record
from avvp_zoo.structures import Grid

LABELS = {"audio": "beep", "visual": "red"}


def write_scene(path, seconds, spans, shade=0, **options):
    """Write a video with a tone in the `audio` spans, and red frames in the `visual` spans."""

    def is_within(times, modality):
        return sum((start <= times) & (times < stop) for start, stop in spans.get(modality, [])) > 0

    def render_frame(time):
        color = (220, 30, 30) if is_within(time, "visual") else (90, 90, 90)
        return np.full((16, 16, 3), np.add(color, shade), np.uint8)

    def render_waveform(times):
        return 0.3 * np.sin((6000 + 20 * shade) * times) * is_within(times, "audio")

    options = {"audio": "flac", **options}
    return write_clip(path, seconds, make_frame=render_frame, make_waveform=render_waveform, **options)


def extract_rows(path, extractor, segment_seconds):
    media = Media.probe(path, 100, segment_seconds=segment_seconds)
    (video,) = extract_features([media], [extractor], Runtime.from_options("cpu", "fp32"))
    return video.features[extractor.modality][0].read(0, video.media.segments)


class Power(Extractor):
    """A user-defined extractor that relies on the shape of its chunks."""

    modality = "audio"

    def __init__(self, seconds=1):
        super().__init__()
        self.reads = Sound(8000, seconds)

    def forward(self, batch):
        return batch.reshape(len(batch) * self.reads.seconds, 8000).square().mean(1, keepdim=True) / 0.045


class Redness(Extractor):
    modality = "visual"

    def __init__(self, spec_type):
        super().__init__()
        self.reads = spec_type((4, 4), compute_frame_offsets(8))

    def forward(self, batch):
        return (batch[..., 0] > 150).float().flatten(1).mean(1, keepdim=True)


@pytest.mark.parametrize("segment_seconds, row_count", [(0.3, 40), (0.5, 24), (1.5, 8), (2, 6)])
@pytest.mark.parametrize(
    "extractor", [Power(), Power(5), *map(Redness, [Picture, UncroppedPicture, JPEGFrameSpec])]
)
def test_user_defined_extractors_stay_aligned(tmp_path, extractor, segment_seconds, row_count):
    path = write_scene(tmp_path / "v.mp4", 12, {"audio": [(6, 9)], "visual": [(6, 9)]})
    extractor.adapt_to_segments(segment_seconds)
    rows = extract_rows(path, extractor, segment_seconds)[:, 0]
    assert len(rows) == row_count
    assert rows.sum() * segment_seconds == pytest.approx(3, abs=0.2)
    centers = (np.arange(row_count) + 0.5) * segment_seconds
    expected_center = 23 / 3 if segment_seconds == 2 else 7.5
    assert np.average(centers, weights=rows) == pytest.approx(expected_center, abs=0.15)


def test_sound_windows_do_not_drift(tmp_path):
    path = write_clip(
        tmp_path / "ramp.wav", 20, None, "pcm_f32le", 1000, make_waveform=lambda times: times / 20
    )
    windows = [
        chunk for _, chunk in Media.probe(path, 100, None, 1 / 3).decode([SoundWindows(1000, 1, 1 / 3)])
    ]
    assert len(windows) == 60
    np.testing.assert_allclose([20 * chunk[500] for chunk in windows], (np.arange(60) + 0.5) / 3, atol=2e-3)


def test_rows_that_cannot_be_aligned_are_rejected(tmp_path):
    extractor = Power(5)
    extractor.gives_vectors = False
    with pytest.raises(AVVPError, match=r"Power outputs a row every 1 s.*--segment-seconds 1"):
        extractor.adapt_to_segments(0.5)
    extractor = Power()
    extractor.forward = lambda batch: batch.reshape(-1, 4000)
    with pytest.raises(AVVPError, match=r"must return 1 row.* got 2"):
        extract_rows(write_clip(tmp_path / "v.mp4"), extractor, 1)


@pytest.mark.parametrize("segment_seconds, row_count", [(0.5, 8), (0.7, 6), (2, 2), (12, 1)])
@pytest.mark.parametrize("choice", ["clap", "clap-windows", "clap-tokens", "hf:tiny/whisper,window=2"])
def test_audio_networks_output_one_row_per_segment(
    tiny_weights, tmp_path, choice, segment_seconds, row_count
):
    (config,) = replace_segment_seconds(resolve_extractor_config(choice, "none"), segment_seconds)["audio"]
    extractor = Runtime.from_options("cpu", "fp32").load_extractor(config)
    rows = extract_rows(write_scene(tmp_path / "v.mp4", 4, {"audio": [(1.5, 2)]}), extractor, segment_seconds)
    assert len(rows) == row_count
    assert np.isfinite(rows).all()
    if segment_seconds == 0.5:  # The token map has one row per second.
        assert np.array_equal(rows[2], rows[3]) == (choice == "clap-tokens")


def test_feature_set_records_its_grid_and_never_mixes_lengths(avvp, videos):
    command = ("extract", videos, "--out", "root", *RAW_EXTRACTOR_ARGS)
    avvp(*command, "--segment-seconds", "0.5")
    assert np.load("root/features/audio/b.npy").shape == (6, 46, 64)
    assert np.load("root/features/visual/b.npy").shape == (6, 2, 8, 8, 3)
    assert {read_stream_grid(Path("root/features", name)) for name in LABELS} == {StreamGrid(0.5, 0.25)}
    assert json.loads(Path("root/features/recipe.json").read_text())["format_version"] == 2
    assert "3 already done" in avvp(*command, "--segment-seconds", "0.5").out
    avvp(*command, fails=["on segments of 0.5 s", "cannot mix"])
    for value in ("0", "-1", "nan", "inf"):
        avvp(*command, f"--segment-seconds={value}", fails=["--segment-seconds must be"])


def test_extract_writes_one_modality(avvp, tmp_path):
    write_clip(tmp_path / "sounds/a.flac", video=None, audio="flac")
    output = avvp("extract", "sounds", "--out", "both", *RAW_EXTRACTOR_ARGS)
    assert "--visual none" in output.out + output.err
    assert Path("both/features/visual/a.npy").exists()
    avvp("extract", "sounds", "--out", "root", "--audio", "log-mel", "--visual", "none")
    assert not Path("root/features/visual").exists()
    assert Path("root/features/audio/a.npy").read_bytes() == Path("both/features/audio/a.npy").read_bytes()
    avvp("extract", "sounds", "--out", "root", *RAW_EXTRACTOR_ARGS, fails=["cannot mix"])
    avvp("extract", "sounds", "--out", "x", "--audio", "none", "--visual", "none", fails=["both none"])
    avvp("extract", "sounds", "--out", "x", "--audio", "none", "--audio", "clap", fails=["combined"])


def test_merge_gap_and_min_duration_are_seconds():
    decisions = np.zeros((20, 2, 1), bool)
    decisions[[3, 7, 12, 13, 14], 0] = True

    def list_spans(merge_gap, min_duration):
        filled = fill_gaps(decisions, merge_gap, 0.1)
        predictions = Predictions(["v"], ["a"], np.array([20]), filled, filled * 1.0, grid=Grid(0.1))
        return [(event.onset, event.offset) for event in list_events(predictions, 2, min_duration)]

    assert list_spans(0, 0.1) == [(0.3, 0.4), (0.7, 0.8), (1.2, 1.5)]
    assert list_spans(0.3, 0) == [(0.3, 0.8), (1.2, 1.5)]
    assert list_spans(0, 0.3) == [(1.2, 1.5)]


def test_zero_shot_and_search_follow_the_feature_set(avvp, tiny_weights, tmp_path):
    options = {"video": None, "audio": "flac"}
    write_scene(tmp_path / "sounds/a.flac", 4, {"audio": [(1.25, 1.5)]}, **options)
    command = ("predict", "sounds", "--classes", "dog", "--features", "root")
    avvp(*command, "--visual", "none", "--segment-seconds", "0.25")
    assert read_stream_grid(Path("root/features/zero_shot_audio")) == StreamGrid(0.25, 0.125)
    assert np.load("root/features/zero_shot_audio/a.npy").shape == (16, 16)
    assert "1 already done" in avvp(*command).err
    assert read_record(Path("predictions"), "a").segment_seconds == 0.25
    avvp(*command, "--segment-seconds", "1", fails=["cannot mix"])

    avvp("extract", "sounds", "--out", "clap", "--visual", "none", "--segment-seconds", "0.25")
    example = write_scene(tmp_path / "example.flac", 1, {"audio": [(0.25, 0.5)]}, **options)
    assert avvp("search", "clap", "--like", example, "--top", "1").out.split()[-3:-1] == ["1.25", "1.50"]
    avvp("search", "clap", "dog", "--modality", "visual", fails=["no visual features"])


def train_on_scenes(root, segment_seconds, extract_args, modalities=tuple(LABELS), options=()):
    """Train on videos of four segments, in which each class lasts one segment. Return the checkpoint."""
    root.mkdir()
    (root / "classes.txt").write_text("\n".join(LABELS.values()))
    events = {modality: [] for modality in modalities}
    for shade, (split, count) in enumerate({"train": 16, "val": 4, "test": 4}.items()):
        rows = []
        for index in range(count):
            name = f"{split}{index}"
            starts = {"audio": index // 4, "visual": 3 - index // 4}
            spans = {
                modality: [(starts[modality] * segment_seconds, (starts[modality] + 1) * segment_seconds)]
                for modality, bit in zip(LABELS, (1, 2))
                if index & bit and modality in modalities
            }
            write_scene(root / f"videos/{name}.mp4", 4 * segment_seconds, spans, 4 * shade)
            rows.append((name, ",".join(LABELS[modality] for modality in spans)))
            for modality, (span,) in spans.items():
                events[modality] += [(name, *span, LABELS[modality])] * (split != "train")
        write_table(root / f"{split}.csv", ["filename", "event_labels"], rows)
    for modality, rows in events.items():
        write_table(root / f"eval_{modality}.csv", EVENT_COLUMNS, rows)
    assert main(["extract", str(root / "videos"), "--out", str(root), *map(str, extract_args)]) == 0
    options = [
        *("model.fusion=None", "model.losses.modality.type=ModalityBCE", "model.decoder.video_threshold=0.8"),
        *("model.width=16", "model.encoder.audio.channels=[8,16]", "model.encoder.visual.channels=[8,16]"),
        *("train_dataloader.batch_size=4", "train_cfg.max_epochs=20", "optim_wrapper.optimizer.lr=0.01"),
        *options,
    ]
    run_args = ["--data-root", str(root), "--work-dir", str(root / "run"), "--precision", "fp32"]
    assert main(["train", "fc2_custom", *run_args, "--cfg-options", *options]) == 0
    return root / "run/best.pth"


def get_spans(video):
    spans = {modality: [] for modality in video.modalities}
    for event in video.unimodal_events:
        if event.label == LABELS[event.modality]:
            spans[event.modality].append((event.onset, event.offset))
    return spans


@pytest.mark.parametrize("seconds", [0.5, 2])
def test_events_keep_their_times_from_extraction_to_prediction(avvp, tmp_path, seconds):
    checkpoint = train_on_scenes(
        tmp_path / "root", seconds, [*RAW_EXTRACTOR_ARGS, "--segment-seconds", seconds]
    )
    spans = {
        "audio": [(seconds, 2 * seconds), (5 * seconds, 6 * seconds)],
        "visual": [(3 * seconds, 4 * seconds)],
    }
    command = ("predict", write_scene(tmp_path / "new.mp4", 7 * seconds, spans), "--checkpoint", checkpoint)
    avvp(*command, "--clips", "--segment-seconds", seconds)
    video = read_record(Path("predictions"), "new")
    assert (get_spans(video), video.segment_seconds) == (spans, seconds)
    stem = {0.5: "00000.500-00001.000", 2: "00002-00004"}[seconds]
    assert Path(f"predictions/clips/new/{stem}_beep_audio.mp4").exists()
    avvp(*command, "--segment-seconds", "1", fails=[f"trained on segments of {seconds} s"])
    avvp(*command, "--visual", "none", fails=["needs visual features"])


def test_resampled_features_are_predicted_as_in_training(tmp_path):
    root = tmp_path / "root"
    checkpoint = train_on_scenes(root, 2, RAW_EXTRACTOR_ARGS, options=["dataset.segment_seconds=2"])
    dump = Predictions.load(root / "run/test.npz")
    events = dump.select_videos([dump.names.index("test3")]).events()
    video = avvp_zoo.Predictor(checkpoint, precision="fp32")(root / "videos/test3.mp4")
    assert get_spans(video) == {"audio": [(0, 2)], "visual": [(6, 8)]}
    assert sorted(event.confidence for event in video.events) == pytest.approx(sorted(events.score), abs=2e-4)


@pytest.mark.parametrize("modality, absent_modality", [("audio", "visual"), ("visual", "audio")])
def test_one_modality_model_predicts_any_file_with_that_modality(avvp, tmp_path, modality, absent_modality):
    extractors = {"audio": "log-mel", "visual": "frames:size=8,frames=2", absent_modality: "none"}
    extract_args = [f"--{name}={choice}" for name, choice in extractors.items()]
    checkpoint = train_on_scenes(tmp_path / "root", 1, extract_args, [modality])
    spans = {"audio": [(1, 2)], "visual": [(2, 3)]}
    paths = {
        "both": write_scene(tmp_path / "files/both.mp4", 4, spans),
        "audio": write_scene(tmp_path / "files/sound.flac", 4, spans, video=None),
        "visual": write_scene(tmp_path / "files/silent.mp4", 4, spans, audio=None),
    }
    avvp("extract", "files", "--out", "two_modalities", *RAW_EXTRACTOR_ARGS)
    avvp("predict", paths["both"], "--checkpoint", checkpoint, "--features", "one_modality")
    assert not Path("one_modality/features", absent_modality).exists()
    for features in (None, "one_modality", "two_modalities"):
        predictor = avvp_zoo.Predictor(checkpoint, features=features)
        for path in (paths["both"], paths[modality]):
            video = predictor(path)
            assert get_spans(video) == {modality: spans[modality]}
            assert (
                {event.modality for event in video.events} == video.model["extractors"].keys() == {modality}
            )
        with pytest.raises(AVVPError, match=f"no {modality} events to predict"):
            predictor(paths[absent_modality])
    command = ("predict", paths["both"], "--checkpoint", checkpoint)
    avvp(*command, "--modality", absent_modality, fails=[f"no {absent_modality} features"])
    avvp(*command, *RAW_EXTRACTOR_ARGS, fails=[f"trained without {absent_modality} features"])
