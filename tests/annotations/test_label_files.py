"""Label files in the formats that annotation tools save."""

import json
from pathlib import Path

import pympi
import pytest
from extraction.clips import write_clip

import avvp_zoo


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    media_dir = tmp_path_factory.mktemp("media")
    write_clip(media_dir / "pond.mp4", 12, frame_rate=2)
    write_clip(media_dir / "barn.mp4", 11, frame_rate=2)
    for name in ("pond", "marsh"):
        write_clip(media_dir / f"{name}.wav", 12, video=None, audio="pcm_s16le")
    return media_dir


def read_root_events(root="root"):
    """Return `video class heard|seen|both onset-offset` for each event."""
    audio_rows, visual_rows = (
        {tuple(row.split("\t")) for row in Path(root, f"eval_{modality}.csv").read_text().splitlines()[1:]}
        for modality in ("audio", "visual")
    )
    kinds = {
        "both": audio_rows & visual_rows,
        "heard": audio_rows - visual_rows,
        "seen": visual_rows - audio_rows,
    }
    return {
        f"{name} {label} {kind} {onset}-{offset}"
        for kind, rows in kinds.items()
        for name, onset, offset, label in rows
    }


FROG = {"pond Frog both 1-3"}
SHEETS = {
    "filepath,species,StartTime,EndTime\npond.mp4,Frog,1,3": FROG,
    "Video Name;Category;start_sec;Duration (s)\npond;Frog;1;2": FROG,
    "clip,class,start_ms,End (ms)\npond,Frog,1000,3000": FROG,
    "file,label,start,end\npond,Frog,1,3\nbarn,NA,NA,NA": FROG,
    "file,label,time\npond,Dive,6.4": {"pond Dive both 6-7"},
    "file,label,start,end\nmarsh.wav,Splash,6.4,6.4": {"marsh Splash heard 6-7"},
    'file,label,start,end\npond,"Chicken, rooster",1,3': {"pond Chicken, rooster both 1-3"},
    'file,label,start,end\npond,"Dog, Rain",1,3': {"pond Dog both 1-3", "pond Rain both 1-3"},
    "Time,Media file,Behavior,Status\n1,barn,Walk,START\n2.2,barn,Peck,POINT\n4,barn,Walk,STOP": {
        "barn Walk both 1-4",
        "barn Peck both 2-3",
    },
    "Begin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tSpecies\n1\t3\t900\tFrog\n1\t3\t900\tFrog": {
        "pond Frog heard 1-3"
    },
    "1.0\t3.0\tFrog": FROG,
}


@pytest.mark.parametrize("text", SHEETS, ids=range(len(SHEETS)))
def test_init_reads_sheet_variants(avvp, media, text):
    Path("pond.Table.1.selections.txt").write_text(text)
    avvp("init", media, "--labels", "pond.Table.1.selections.txt", "--out", "root")
    assert read_root_events() == SHEETS[text]


def test_init_reports_and_overrides_columns(avvp, media):
    command = ("init", media, "--labels", "sheet.csv", "--out", "root")
    Path("sheet.csv").write_text("file,Taxon,start,end,Remark\npond,Frog,1,3,wet\n")
    avvp(*command, fails=["it has file, Taxon, start, end, Remark", "--column"])
    notices = avvp(*command, "--column", "label=Taxon", "--classes", "Frog (seen)").err
    assert "'Taxon' as event_labels" in notices
    assert "Not used: 'Remark'" in notices
    assert read_root_events() == {"pond Frog seen 1-3"}
    Path("sheet.csv").write_text("file,label,start,end\npond,Frog,1000,3000\n")
    avvp(*command, fails="pond lasts 12.")


@pytest.mark.parametrize(("time", "options"), [("2026-05-01 12:30", ()), ("12:30", ("--column", "start="))])
def test_init_ignores_recording_time_column(avvp, media, time, options):
    Path("sheet.csv").write_text(f"file,species,Time\npond,Frog,{time}\n")
    assert "Not used: 'Time'" in avvp("init", media, "--labels", "sheet.csv", "--out", "root", *options).err
    assert not Path("root/eval_audio.csv").exists()


def test_init_reads_elan_tiers_and_offsets(avvp, media):
    document = pympi.Eaf()
    document.add_linked_file("file:///lab/recorder.wav", mimetype="audio/x-wav", time_origin="5000")
    document.add_linked_file("file:///lab/pond.mp4", mimetype="video/mp4")
    document.add_linked_file("file:///lab/barn.mp4", mimetype="video/mp4", time_origin="2000")
    document.add_linguistic_type("dependent", "Symbolic_Association", timealignable=False)
    document.add_tier("call")
    document.add_tier("species", "dependent", parent="call")
    document.add_annotation("call", 1000, 3000, "")
    document.add_ref_annotation("species", "call", 2000, "Frog")
    document.to_file("a.eaf")
    avvp("init", media, "--labels", "a.eaf", "--out", "root")
    assert read_root_events() == {"pond Frog both 1-3", "barn Frog both 3-5"}
    document.add_tier("comments")
    document.add_annotation("comments", 4000, 5000, "lens fogged")
    document.to_file("b.eaf")
    avvp("init", media, "--labels", "b.eaf", "--out", "other", fails=["'species', 'comments'", "--tier"])
    avvp("init", media, "--labels", "b.eaf", "--out", "other", "--tier", "species")
    assert read_root_events("other") == read_root_events()


def test_init_reads_label_studio_video_regions(avvp, media):
    keyframes = [{"time": 4, "enabled": True}, {"time": 6, "enabled": False}]
    values = {
        "timelinelabels": {"ranges": [{"start": 25, "end": 72}], "timelinelabels": ["Duck"]},
        "videorectangle": {"sequence": keyframes, "duration": 12, "labels": ["Hen"]},
        "choices": {"start": 1, "end": 3, "choices": ["faint"]},
    }
    result = [{"type": kind, "from_name": "what", "value": value} for kind, value in values.items()]
    task = {"data": {"video": "/data/upload/3/0a1b2c3d-pond.mp4"}, "annotations": [{"result": result}]}
    Path("project.json").write_text(json.dumps([task]))
    avvp("init", media, "--labels", "project.json", "--out", "root")
    assert read_root_events() == {"pond Duck seen 1-3", "pond Hen seen 4-6"}


def test_init_allows_test_only_split(avvp, media):
    Path("sheet.csv").write_text("file,label\npond,Frog\nbarn,Hen\n")
    for fraction in (1, 0.99):
        avvp("init", media, "--labels", "sheet.csv", "--out", fraction, "--val", 0, "--test", fraction)
        assert avvp_zoo.open_dataset("custom", str(fraction)).videos("test").names == ["barn", "pond"]


def test_score_audio_detections_against_label_file(avvp):
    header = "filename\tonset\toffset\tevent_label\n"
    Path("truth.tsv").write_text(header + "a.wav\t0\t4\tDog\nb.wav\t0\t2\tCat\nc.wav\t0\t2\tCat\n")
    Path("found.tsv").write_text(header + "a.wav\t0\t4\tDog\nother.wav\t0\t2\tBird\n")
    result = avvp("score", "found.tsv", "--labels", "truth.tsv", "--json")
    assert json.loads(result.out) == pytest.approx(dict.fromkeys(["segment/A", "event/A", "mean"], 100 / 3))
    assert "only 1 of the 3 videos" in result.err
    assert "missed event" in avvp("errors", "found.tsv", "--labels", "truth.tsv").out


PUBLIC_CASES = {
    "times_ignored.csv": ("videos", {*FROG, "barn Hen both 4-9"}),
    "comma_class.csv": ("videos", {"pond Frog, toad both 1-3", "barn Hen, clucking both 4-9"}),
    "boris.tsv": ("videos", {"barn Walk both 1-3.5", "barn Peck both 6-7"}),
    "raven": ("audio", {"marsh Bittern heard 1.2-2.4"}),
    "audio_as_seen": ("audio", {"marsh Bittern heard 1.5-2.25", "marsh Splash heard 6-7"}),
    "track_suffix": ("audio", {"marsh Bittern heard 1-2"}),
    "paired.csv": ("paired", FROG),
    "elan_origin.eaf": ("videos", FROG),
    "elan_two_cameras.eaf": ("two_cameras", {"left Hen both 2-3", "right Hen both 4-5"}),
    "elan_unaligned.eaf": ("videos", {"pond Frog both 1-5"}),
    "elan_dependent.eaf": ("videos", {*FROG, "pond Duck both 6-8"}),
    "ls_region_choice.json": ("videos", FROG),
    "ls_video.json": ("videos", {"pond Duck seen 1-3"}),
}


@pytest.mark.parametrize("name", PUBLIC_CASES)
def test_init_reads_shared_label_cases(avvp, shared, name):
    media_dir, expected = PUBLIC_CASES[name]
    avvp(
        "init",
        shared / "cases/labels" / media_dir,
        "--labels",
        shared / "cases/labels" / name,
        "--out",
        "root",
    )
    assert read_root_events() == expected


@pytest.mark.parametrize(("timed_count", "uses_timed_scores"), [(19, False), (20, True)])
def test_score_mean_uses_times_from_twenty_timed_videos(avvp, timed_count, uses_timed_scores):
    truth = [f"v{index},Dog,0,4,both" if index < timed_count else f"v{index},Dog,,," for index in range(100)]
    late = [f"v{index},Dog,3,9,both" for index in range(100)]
    for name, rows in {"truth.csv": truth, "late.csv": late}.items():
        Path(name).write_text("\n".join(["filename,event_labels,onset,offset,modality", *rows]))
    scores = json.loads(avvp("score", "late.csv", "--labels", "truth.csv", "--json").out)
    assert scores["video/F"] == 100
    assert scores["mean"] == pytest.approx(10 if uses_timed_scores else 100)
