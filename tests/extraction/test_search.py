"""`avvp search`, on synthetic features and on those of tiny networks."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from extraction.clips import RAW_EXTRACTOR_ARGS, make_tone, write_clip

import avvp_zoo
from avvp_zoo.data.features.extractor_config import write_extractor_config
from avvp_zoo.extraction.choices import resolve_extractor_config
from avvp_zoo.text.embedding import TextRequest, get_text_tower_config
from avvp_zoo.text.templates import build_zero_shot_prompts
from avvp_zoo.utils.writing import write_json


@pytest.fixture
def root(tmp_path, tiny_weights):
    """A dog is in the audio of `a` from 2 to 5 s, and in the last second of `cam/b`'s video."""
    root, extractor_config = (
        tmp_path / "root",
        resolve_extractor_config(["clap", "hf:tiny/whisper"], "clip:Tiny"),
    )
    write_extractor_config(root, extractor_config, {"audio": [16, 8], "visual": [12]})
    rng = np.random.default_rng(0)
    event_slices = {"audio": {"a": np.s_[2:5]}, "visual": {"cam/b": np.s_[29:]}}
    for modality, width in {"audio": 24, "visual": 12}.items():
        request = TextRequest(
            build_zero_shot_prompts(modality, ["a dog"]),
            get_text_tower_config(extractor_config, modality),
            None,
            None,
        )
        dog = request.embed().mean(0)
        background = rng.standard_normal(width)
        for name in ("a", "cam/b", "cam/c"):
            features = background + rng.normal(0, 0.05, (30, width))
            features[event_slices[modality].get(name, np.s_[:0]), : len(dog)] = dog
            features += rng.normal(0, 0.01, features.shape)
            (root / "features" / modality / "cam").mkdir(parents=True, exist_ok=True)
            np.save(root / f"features/{modality}/{name}.npy", features.astype(np.float32))
    return root


def test_search_by_text_returns_full_spans_in_both_modalities(avvp, root):
    moments = avvp_zoo.search(root, "a dog", top=4)
    assert [moment[:4] for moment in moments[:2]] == [("cam/b", "visual", 29, 30), ("a", "audio", 2, 5)]
    assert len(moments) == 4
    assert moments[1].score > 4 > 1 > moments[2].score
    lines = avvp("search", root, "a", "dog", "--top", 1, "--modality", "audio").out.splitlines()
    assert [line.split()[:4] for line in lines[1:]] == [["a", "audio", "2.0", "5.0"]]


def test_search_skips_missing_stream(root):
    write_json(root / "features/sources/a.json", {"video": "/x/a.mp4", "modalities": ["visual"]})
    write_json(root / "features/sources/cam/b.json", {"video": "/x/b.mp4", "seconds": 29.5})
    moments = avvp_zoo.search(root, "a dog", top=100)
    assert ("a", "audio") not in {moment[:2] for moment in moments}
    assert (moments[0].offset, moments[0].path) == (29.5, Path("/x/b.mp4"))


@pytest.mark.parametrize("records_modalities", [True, False])
def test_search_scores_ignore_videos_without_modality(root, tmp_path, records_modalities):
    expected = avvp_zoo.search(root, "a dog", modality="audio")
    record = {"video": str(write_clip(tmp_path / "mute.mp4", 1, audio=None))}
    np.save(root / "features/audio/cam/mute.npy", np.ones((300, 24), np.float32))
    modalities = {"modalities": ["visual"]} if records_modalities else {}
    write_json(root / "features/sources/cam/mute.json", record | modalities)
    assert avvp_zoo.search(root, "a dog", modality="audio") == expected


def test_search_by_example_needs_no_videos_or_text_encoder(avvp, tiny_weights, tmp_path):
    def make_frame_renderer(*by_second):
        return lambda time: np.full((16, 16, 3), by_second[int(time)], np.uint8)

    grey, red, blue = (90, 90, 90), (220, 30, 30), (30, 30, 220)
    write_clip(tmp_path / "in/a.mp4", 4, make_frame=make_frame_renderer(grey, blue, grey, grey))
    write_clip(tmp_path / "in/b.mp4", 4, make_frame=make_frame_renderer(grey, grey, red, grey))
    avvp("extract", "in", "--out", "root", "--audio", "hf:tiny/whisper", "--visual", "clip:Tiny")
    shutil.rmtree("in")
    example = write_clip(tmp_path / "red.mp4", 1, audio=None, make_frame=make_frame_renderer(red))
    assert avvp_zoo.search("root", like=example)[0][:4] == ("b", "visual", 2, 3)
    avvp("search", "root", "dog", "--modality", "audio", fails=["has no matching text encoder", "--like"])
    avvp("search", "root", "--like", example, "--modality", "audio", fails="has no audio track")


def test_search_by_example_ignores_surrounding_silence(avvp, tiny_weights, tmp_path):
    def write_beep(name, seconds, beep_second):
        def render_waveform(times):
            return make_tone(times % 1) * (times.astype(int) == beep_second)

        return write_clip(
            tmp_path / name, seconds, video=None, audio="pcm_s16le", make_waveform=render_waveform
        )

    avvp("extract", write_beep("a.wav", 4, beep_second=2), "--out", "root", "--visual", "clip:Tiny")
    assert avvp_zoo.search("root", like=write_beep("example.wav", 4, beep_second=1))[0][:4] == (
        "a",
        "audio",
        2,
        3,
    )


def test_search_rejects_invalid_input(avvp, root, videos):
    avvp("search", root, fails="nothing to search for")
    avvp("search", root, "dog", "--top", 0, fails="--top")
    avvp("search", "elsewhere", "dog", fails="recipe.json is missing")
    avvp("search", root, "--like", "absent.mp4", fails="Cannot read absent.mp4")
    np.save(root / "features/audio/a.npy", np.zeros((3, 5), np.float32))
    avvp("search", root, "a dog", fails="a.npy has shape (3, 5)")
    (root / "features/audio/a.npy").write_bytes((root / "features/audio/cam/b.npy").read_bytes()[:-7])
    avvp("search", root, "a dog", fails="a.npy is truncated")
    avvp("extract", videos, "--out", "raw", *RAW_EXTRACTOR_ARGS)
    avvp("search", "raw", "--like", videos / "a.mp4", fails="can be compared")
