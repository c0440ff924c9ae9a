"""From video files through FC2 to events, and zero-shot parsing."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from extraction.clips import RAW_EXTRACTOR_ARGS, write_clip
from hypothesis import given
from hypothesis import strategies as st

import avvp_zoo
from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.cli import main
from avvp_zoo.data.tables import EVENT_COLUMNS, read_events, write_table
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.extraction import extract as extract_module
from avvp_zoo.extraction.extract import extract_into
from avvp_zoo.inference import batch
from avvp_zoo.inference.batch import predict_files
from avvp_zoo.inference.windows import iter_windows
from avvp_zoo.reports.prediction_files import PredictionRenderer

CLASSES = ["red", "beep"]
# Without GCMA, and with a per-modality loss, each modality learns its class from any seed.
SMALL_MODEL_OPTIONS = [
    *("model.fusion=None", "model.losses.modality.type=ModalityBCE", "model.decoder.video_threshold=0.8"),
    *("model.width=16", "model.encoder.audio.channels=[8,16]", "model.encoder.visual.channels=[8,16]"),
    *("train_dataloader.batch_size=4", "train_cfg.max_epochs=15", "optim_wrapper.optimizer.lr=0.01"),
]


def write_scene(path, red, beep, seconds=4, shade=0, **options):
    """Write a video that is red in the seconds `red`, and has a tone in the seconds `beep`."""

    def render_frame(time):
        return np.full((16, 16, 3), (220, 30, 30) if int(time) in red else (90, 90, 90), np.uint8) + np.uint8(
            shade
        )

    def render_waveform(times):
        return 0.3 * np.sin(6000 * times) * np.isin(times.astype(int), beep)

    # The AAC encoder in PyAV 19 never returns on some of these sounds.
    return write_clip(
        path, seconds, make_frame=render_frame, make_waveform=render_waveform, **{"audio": "flac", **options}
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A data root made from videos, with a small FC2 trained on it in `run/`."""
    root, events = tmp_path_factory.mktemp("scenes"), {"visual": [], "audio": []}
    (root / "classes.txt").write_text("\n".join(CLASSES))
    for split, count in {"train": 24, "val": 4, "test": 4}.items():
        rows = []
        for index in range(count):
            name, starts = f"{split} {index}", (index % 3, index // 3 % 3)
            is_present = [index % 4 in (0, 1), index % 4 in (1, 2)]
            times = ([start, start + 1] if is_on else [] for start, is_on in zip(starts, is_present))
            # A different shade for each split prevents duplicate videos across splits.
            write_scene(root / f"videos/{name}.mp4", *times, shade={"val": 4, "test": 8}.get(split, 0))
            rows.append((name, ",".join(label for label, is_on in zip(CLASSES, is_present) if is_on)))
            for modality_rows, label, start, is_on in zip(events.values(), CLASSES, starts, is_present):
                modality_rows += [(name, start, start + 2, label)] * (is_on and split != "train")
        write_table(root / f"{split}.csv", ["filename", "event_labels"], rows)
    for modality, rows in events.items():
        write_table(root / f"eval_{modality}.csv", EVENT_COLUMNS, rows)
    assert main(["extract", str(root / "videos"), "--out", str(root), *RAW_EXTRACTOR_ARGS]) == 0
    run_options = ["--data-root", str(root), "--work-dir", str(root / "run"), "--precision", "fp32"]
    assert main(["train", "fc2_custom", *run_options, "--cfg-options", *SMALL_MODEL_OPTIONS]) == 0
    return root


def get_spans(video, label, modality):
    return [
        (event.onset, event.offset)
        for event in video.events
        if (event.label, event.modality) == (label, modality)
    ]


def test_predict_matches_test_command(avvp, trained):
    checkpoint, data = trained / "run/best.pth", ("--data-root", trained)
    avvp("test", "fc2_custom", checkpoint, *data, "--dump", "dump.npz", "--cfg-options", *SMALL_MODEL_OPTIONS)
    output = avvp(
        "predict", *sorted(trained.glob("videos/test*")), "--checkpoint", checkpoint, "--out", "out"
    ).out
    dump = Predictions.load("dump.npz")
    for kind in ("audio", "visual", "audio-visual"):
        events = dump.events([kind])
        columns = zip(events.video, events.label, events.onset, events.offset, events.score)
        expected = {
            (dump.names[video_index], CLASSES[class_index], onset, offset): score
            for video_index, class_index, onset, offset, score in columns
        }
        actual = {
            (name, event["label"], event["onset"], event["offset"]): event["confidence"]
            for name in dump.names
            for event in json.loads(Path(f"out/{name}.json").read_text())["events"]
            if event["modality"] == kind
        }
        assert actual == pytest.approx(expected, abs=2e-4)
    assert avvp_zoo.score("out/events.tsv", "custom", trained) == avvp_zoo.score(
        "dump.npz", "custom", trained
    )
    assert "test 1.mp4 (4." in output
    assert "beep" in output
    assert "No events." in output
    assert Path("out/test 3.png").read_bytes().startswith(b"\x89PNG")
    assert Path("out/test 3.html").exists()


def test_predictor_localizes_events_in_long_video_with_windows(trained, tmp_path):
    predictor, lengths = avvp_zoo.Predictor(trained / "run/best.pth"), []
    predictor.model.model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].mask.shape[1]))
    video = predictor(write_scene(tmp_path / "long.mp4", [5, 6, 7, 19, 20], [13, 14], 20.6))
    assert get_spans(video, "red", "visual") == [(5, 8), (19, video.seconds)]
    assert 20.5 < video.seconds < 20.7
    assert get_spans(video, "beep", "audio") == [(13, 15)]
    assert lengths == [4] * 10


@given(st.integers(1, 200), st.integers(1, 40))
def test_iter_windows_yields_each_segment_once_with_context(segments, length):
    windows = list(iter_windows(segments, length))
    assert [t for start, stop, output_slice in windows for t in range(start, stop)[output_slice]] == list(
        range(segments)
    )
    assert {stop - start for start, stop, _ in windows} == {min(length, segments)}
    assert all(output_slice.start >= length // 4 for _, _, output_slice in windows[1:])


def test_predictor_reports_only_available_modality(trained, tmp_path):
    predictor = avvp_zoo.Predictor(trained / "run/best.pth")
    mute = predictor(write_scene(tmp_path / "mute.mp4", [1, 2], [], audio=None))
    song = predictor(write_scene(tmp_path / "song.wav", [], [1, 2], video=None, audio="pcm_s16le"))
    assert {event.modality for event in mute.events} == {"visual"}
    assert "has no sound" in str(mute)
    assert {event.modality for event in song.events} == {"audio"}
    assert "has no picture" in str(song)


def test_predict_continues_after_corrupt_file(avvp, trained, tmp_path):
    Path("broken.mp4").write_bytes(b"\0" * 999)
    write_scene(tmp_path / "--é x.mp4", [0, 1], [])
    checkpoint = ("--checkpoint", trained / "run/best.pth")
    reasons = ["broken.mp4 is damaged", "Cannot read absent.mp4"]
    avvp("predict", "broken.mp4", "absent.mp4", "--é x.mp4", *checkpoint, fails=reasons)
    assert "--é x\t0\t2\tred\tvisual" in Path("predictions/events.tsv").read_text()


def test_predict_rejects_overwriting_other_files(avvp, trained, tmp_path):
    checkpoint = ("--checkpoint", trained / "run/best.pth")
    first, second = (write_scene(tmp_path / name, [0], []) for name in ("a.mp4", "a.mkv"))
    avvp("predict", first, second, *checkpoint, fails="would get the same name")
    for _ in range(2):
        avvp("predict", first, *checkpoint)
    avvp("predict", second, *checkpoint, fails=["would get the same name", "a.mp4"])
    Path("a.png").write_text("a thumbnail")
    avvp("predict", first, *checkpoint, "--out", ".", fails="a.png was not written by")


def test_predict_skips_finished_videos_and_lists_all(avvp, trained, tmp_path):
    command = ("predict", "--checkpoint", trained / "run/best.pth")
    write_scene(tmp_path / "in/camA/index.mp4", [0, 1], [])
    avvp(*command, "in", "--format", "vtt")
    write_scene(tmp_path / "in/camB/index.mp4", [2, 3], [])
    avvp(*command, "in/camB")
    assert read_events(Path("predictions/events.tsv"), CLASSES)[0] == ["camB/index", "index"]
    assert Path("predictions/camB/index.vtt").exists()
    assert "0 predicted, 2 already done. Open predictions/index-2.html" in avvp(*command, "in").err
    write_scene(tmp_path / "in/camB/index.mp4", [], [], shade=3)
    assert "1 predicted" in avvp(*command, "in").err
    assert "2 predicted" in avvp(*command, "in", "--threshold", 0.4).err


def test_event_table_tracks_renames_deletions_and_models(avvp, trained, tmp_path):
    def read_table_names():
        return read_events(Path("predictions/events.tsv"), CLASSES)[0]

    for shade, name in enumerate("abc"):
        write_scene(tmp_path / f"in/{name}.mp4", [0, 1], [], shade=shade * 3)
    command = ("predict", "--checkpoint", trained / "run/best.pth")
    avvp(*command, "in")
    Path("in/a.mp4").rename("in/renamed.mp4")
    Path("in/b.mp4").unlink()
    avvp(*command, "in")
    assert read_table_names() == ["a", "c"]

    checkpoint = Checkpoint.load(trained / "run/best.pth")
    replace(checkpoint, meta=checkpoint.meta | {"seed": 2}).save("other/best.pth")
    assert "another model" in avvp("predict", "in/c.mp4", "--checkpoint", "other/best.pth").err
    rows = [line.split("\t") for line in Path("predictions/events.tsv").read_text().splitlines()]
    assert rows[0][-1] == "model"
    assert len({row[-1] for row in rows[1:]}) == 2


def test_concurrent_predict_runs_assign_distinct_names(trained, tmp_path):
    predictor = avvp_zoo.Predictor(trained / "run/best.pth")
    first, second = (write_scene(tmp_path / f"{seconds}/v.mp4", [0, 1], [], seconds) for seconds in (3, 4))
    futures = []
    with ThreadPoolExecutor(1) as executor:

        def start_second_run(_):
            futures.append(executor.submit(predict_files, predictor, second, PredictionRenderer("out")))
            with pytest.raises(TimeoutError):
                futures[0].result(timeout=1)

        predict_files(predictor, first, PredictionRenderer("out"), start_second_run)
        assert futures[0].result().done == [second]
    assert sorted(read_events(Path("out/events.tsv"), CLASSES)[0]) == ["4/v", "v"]


def test_predict_saves_features_longer_than_training_limit(avvp, trained, tmp_path, monkeypatch):
    for module in (extract_module, batch):  # Lower the default limit, which only `predict` overrides.
        monkeypatch.setattr(module, extract_into.__name__, partial(extract_into, max_seconds=2))
    video = write_scene(tmp_path / "v.mp4", [0, 1], [])
    avvp("extract", video, "--out", "root", *RAW_EXTRACTOR_ARGS, fails="longer than the limit")
    assert "red" in avvp("predict", video, "--checkpoint", trained / "run/best.pth", "--features", "root").out


def test_predict_matches_with_saved_features(avvp, trained, tmp_path):
    video = write_scene(tmp_path / "v.mp4", [0, 1], [], audio=None)
    command = ("predict", video, "--checkpoint", trained / "run/best.pth")
    assert avvp(*command, "--features", "root", "--out", "a").out == avvp(*command, "--out", "b").out
    assert "0 extracted, 1 already done" in avvp("extract", video, "--out", "root", *RAW_EXTRACTOR_ARGS).out


def test_predictor_applies_threshold_merge_gap_and_min_duration(trained, tmp_path):
    video = write_scene(tmp_path / "v.mp4", [0, 1, 3, 4, 8, 9], [], 12)

    def predict_red_spans(**options):
        return get_spans(avvp_zoo.Predictor(trained / "run/best.pth", **options)(video), "red", "visual")

    assert predict_red_spans() == [(0, 2), (3, 5), (8, 10)]
    assert predict_red_spans(threshold=1e-30) == [(0, 12)]
    assert predict_red_spans(merge_gap=1) == [(0, 5), (8, 10)]
    assert predict_red_spans(merge_gap=1, min_duration=2.5) == [(0, 5)]


def test_predict_rejects_extractors_that_differ_from_checkpoint(avvp, trained):
    command = ("predict", trained / "videos/test 0.mp4", "--checkpoint")
    avvp(
        *command,
        trained / "run/best.pth",
        "--visual",
        "frames:16",
        fails="trained on features from visual: Frames(8, 2)",
    )
    avvp(
        *command,
        trained / "run/best.pth",
        "--classes",
        "dog",
        fails="only the classes that it was trained on",
    )
    checkpoint = Checkpoint.load(trained / "run/best.pth")

    def save_with_extractor_config(extractor_config):
        replace(checkpoint, spec=replace(checkpoint.spec, recipe=extractor_config)).save("edited.pth")
        return "edited.pth"

    avvp(*command, save_with_extractor_config(None), fails="has no feature recipe")
    assert "red" in avvp(*command, save_with_extractor_config(None), *RAW_EXTRACTOR_ARGS).out
    avvp(*command, save_with_extractor_config({"audio": 3}), fails="is damaged")
    dotted = checkpoint.spec.recipe | {"audio": [{"type": "os.getcwd"}]}
    avvp(*command, save_with_extractor_config(dotted), fails="No extractor is registered as 'os.getcwd'")


def test_zero_shot_loads_only_required_weights(avvp, tiny_weights, tmp_path):
    write_clip(tmp_path / "v.mp4")
    write_clip(tmp_path / "mute.mp4", audio=None)
    Path("empty").mkdir()
    options = ("--visual", "clip:Tiny", "--classes", "dog, rain,Dog", "--threshold", "1e-30")
    avvp("predict", "v.mp4", *options)
    stored = json.loads(Path("predictions/v.json").read_text())
    assert stored["format_version"] == 1
    assert stored["classes"] == ["dog", "rain"]
    assert {event["modality"] for event in stored["events"]} == {"audio", "visual", "audio-visual"}

    no_clap = (*options, "--audio", "clap:empty")
    avvp("predict", "v.mp4", *no_clap, fails=["Cannot load the weights", "--modality visual"])
    assert "audio" not in avvp("predict", "v.mp4", *no_clap, "--modality", "visual").out
    assert "has no sound" in avvp("predict", "mute.mp4", *no_clap).out
    avvp("predict", "mute.mp4", *options, "--modality", "audio", fails="has no sound")
    avvp("predict", "v.mp4", "--audio", "log-mel", fails="has no matching text encoder")
    avvp("predict", "v.mp4", "--classes", ",", fails="Got 0 classes")


def test_zero_shot_default_siglip_matches_transformers(tiny_weights, tmp_path):
    import transformers as hf

    video = write_clip(
        tmp_path / "v.mp4", 1, make_frame=lambda time: np.full((16, 16, 3), (200, 90, 20), np.uint8)
    )
    predictor = avvp_zoo.Predictor(classes="dog", features="root", precision="fp32")
    predict_files(predictor, video, PredictionRenderer("out"))
    model = hf.SiglipModel.from_pretrained(tiny_weights / "google/siglip-base-patch16-224")
    with av.open(video) as file:
        image = next(file.decode(video=0)).to_image()
    pixels = hf.SiglipImageProcessor(size={"height": 16, "width": 16})(image, return_tensors="pt")
    expected = model(torch.ones(1, 40, dtype=torch.long), **pixels).image_embeds.detach()
    np.testing.assert_allclose(np.load("root/features/visual/v.npy"), expected, atol=0.02)


def test_pretrained_clip_detects_dog_and_nothing_in_blank_video(shared, tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("timm/vit_base_patch32_clip_224.openai", "open_clip_model.safetensors")
    except Exception as error:
        pytest.skip(f"needs CLIP's weights from the hub ({type(error).__name__})")
    predictor = avvp_zoo.Predictor(modality="visual", visual="clip:ViT-B-32")
    actual = {event.label for event in predictor(shared / "videos/BjCEufrlXm4.mp4").events}
    assert "Dog" in actual
    assert not actual & {"Car", "Helicopter"}
    assert predictor(write_clip(tmp_path / "blank.mp4")).events == []
