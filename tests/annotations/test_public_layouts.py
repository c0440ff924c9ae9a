"""Tables in the layouts of public datasets give the right result, or an error that names the cause."""

import json
from pathlib import Path

import pytest
from extraction.clips import write_clip

import avvp_zoo
from avvp_zoo import AVVPError
from avvp_zoo.data.datasets.class_list import parse_class_list

TRUTH = "file,label,start,end\npark,Dog,0,4\nyard,Cat,5,9\n"
HEADER = "filename,onset,offset,event_labels,modality"
PREDICTED = f"{HEADER}\npark,0,4,Dog,both\nyard,5,9,Cat,both\n"
CANDIDATES = (
    "video-id,t-start,t-end,label,score,modality\npark,0,4,Dog,0.9,both\npark,3,9,Cat,0.004,both\n"
    "yard,5,9,Cat,0.8,both\n"
)
DATABASE = {
    "park": {"subset": "test", "duration": 10, "annotations": [{"label": "Dog", "segment": [0, 4]}]},
    "yard": {"subset": "test", "duration": 10, "annotations": [{"label": "Cat", "segment": [5, 9]}]},
    "lane": {"subset": "training", "annotations": [{"label": "Car, old", "segment": [1, 2], "label_id": 0}]},
    "hall": {"subset": "validation", "annotations": []},
}


def write_file(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


@pytest.fixture
def run_score(avvp):
    def run(predicted, truth, *options, command="score", **expected):
        predicted_path, truth_path = (
            write_file(f"{stem}.json", json.dumps(content))
            if isinstance(content, dict)
            else write_file(f"{stem}.csv", content)
            for stem, content in {"predicted": predicted, "truth": truth}.items()
        )
        return avvp(command, predicted_path, "--labels", truth_path, "--json", *options, **expected)

    return run


def get_mean(result):
    return json.loads(result.out)["mean"]


def init_root(sheet, names=("park", "yard"), **options):
    Path("media").mkdir(exist_ok=True)
    for name in names:
        write_file(f"media/{name}.mp4", name)
    return avvp_zoo.init_data_root("media", "root", sheet, **options)


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (("0", "1"), "never use: '0', '1'"),
        (("Dog", "7"), "never use: '7'"),
        (("Dgo", "Cat"), "'Dgo' for 'Dog'"),
        (("Dogs", "Cat"), "'Dogs' for 'Dog'"),
        (("/m/0bt9lr", "/m/01yrx"), "--classes"),
    ],
)
@pytest.mark.parametrize("command", ["score", "errors"])
def test_score_rejects_misspelt_and_numeric_classes(run_score, classes, message, command):
    predicted = PREDICTED.replace("Dog", classes[0]).replace("Cat", classes[1])
    run_score(predicted, TRUTH, command=command, fails=message)


def test_score_names_unlabelled_classes_and_counts_them_as_false(run_score):
    result = run_score(PREDICTED.replace("Cat", "Car"), TRUTH)
    assert get_mean(result) == 50
    assert "never use: 'Car'" in result.err
    plural = PREDICTED.replace("Cat", "Cats")
    assert get_mean(run_score(plural, TRUTH, "--classes", "Dog,Cat,Cats")) == 50
    run_score(plural, TRUTH, "--classes", "Dog,Cat", fails="line 3: unknown class 'Cats'")
    run_score(plural, TRUTH, "--classes", "Dog,Cats", fails="'Cat', which is not in --classes")


def test_score_splits_predicted_label_list(run_score):
    predicted = f'{HEADER}\npark,0,4,"Dog,Cat",both\n'
    assert get_mean(run_score(predicted, "file,label,start,end\npark,Dog,0,4\npark,Cat,0,4\n")) == 100


def test_score_requires_threshold_for_candidates(run_score):
    run_score(CANDIDATES, TRUTH, fails=["1 of the 3 events", "--min-score"])
    assert get_mean(run_score(CANDIDATES, TRUTH, "--min-score", 0.8)) == 100
    assert get_mean(run_score(CANDIDATES, TRUTH, "--min-score", 0)) == pytest.approx(75)
    summary = json.loads(run_score(CANDIDATES, TRUTH, "--min-score", 0.5, command="errors").out)
    assert summary["scores"]["mean"] == 100
    run_score(PREDICTED, TRUTH, "--min-score", 0.5, fails="needs a column named score")
    run_score(CANDIDATES.replace("score", "det_score"), TRUTH, fails="rename it to score")


def test_score_counts_every_row_that_predict_wrote(run_score):
    predicted = f"{HEADER},score\npark,0,4,Dog,both,0.02\nyard,5,9,Cat,both,0.9\nyard,0,1,Cats,both,0.9\n"
    assert get_mean(run_score(predicted, TRUTH)) == pytest.approx(75)
    run_score(predicted + "park,1,6,Dog,both,0.01\n", TRUTH, fails="--min-score")


def test_min_score_changes_f_scores_but_not_map(roots):
    dataset = avvp_zoo.open_dataset("unav100", roots["UnAV100"])
    names = dataset.videos("test").names
    events = dataset.events("test")
    results = {name: [] for name in names}
    for video, label, onset, offset in zip(events.video, events.label, events.onset, events.offset):
        event = {"label": dataset.classes[label], "segment": [onset, offset], "score": 0.9 if video else 0.01}
        results[names[video]].append(event)
    write_file("results.json", json.dumps({"results": results}))
    assert avvp_zoo.score("results.json", dataset)["mean"] == 100
    scores = avvp_zoo.score("results.json", dataset, min_score=0.5)
    assert scores["mAP"] == 100
    assert scores["mean"] == pytest.approx(100 - 100 / len(names))
    assert avvp_zoo.diagnose("results.json", dataset, min_score=0.5)["scores"]["mean"] == scores["mean"]


@pytest.mark.parametrize(
    "truth",
    [
        "annotation_id,video_id,start_timestamp,stop_timestamp,start_sample,class\n"
        "p_0,park,00:00:00.000,00:00:04.000,0,Dog\ny_0,yard,00:00:05.000,00:00:09.000,120000,Cat\n",
        "segment_id\tstart_time_seconds\tend_time_seconds\tlabel\tpresent\npark\t0\t4\tDog\tPRESENT\n"
        "park\t0\t4\tCat\tNOT_PRESENT\nyard\t5\t9\tCat\tPRESENT\n",
        "file,label,start,end,notes,annotator,lat,verified\npark,Dog,0,4,far,A,51.2,yes\nyard,Cat,5,9,,B,50,yes\n",
        {"version": "1", "database": DATABASE},
    ],
    ids=["epic_sounds", "audioset_strong", "irrelevant_columns", "activitynet"],
)
def test_score_reads_public_label_layouts(run_score, truth):
    assert get_mean(run_score(PREDICTED, truth)) == 100
    assert get_mean(run_score(PREDICTED.replace("0,4", "6,9").replace("5,9", "0,2"), truth)) == 0


@pytest.mark.parametrize(
    ("header", "cells", "description"),
    [
        ("start_frame,end_frame", ("0,100", "125,225"), "'end_frame' holds end times"),
        ("Anfang,Ende", ("0,4", "5,9"), "'Anfang' holds event times"),
        ("interval", ("0-4", "5-9"), "holds event times"),
        ("track", ("audio", "video"), "holds modalities"),
        ("partition", ("train", "test"), "assigns the videos to splits"),
        ("confidence", ("0.9", "0.01"), "holds confidences"),
        ("status", ("ok", "rejected"), "marks rows that are not events"),
        ("is_valid", ("TRUE", "FALSE"), "marks rows that are not events"),
        ("exclude", ("", "x"), "marks rows that are not events"),
        ("secondary_labels", ("", "Dog"), "holds more labels"),
    ],
)
def test_unused_column_that_could_change_result_is_an_error(run_score, header, cells, description):
    truth = f"file,label,{header}\npark,Dog,{cells[0]}\nyard,Cat,{cells[1]}\n"
    run_score(PREDICTED, truth, fails=[description, f"--column ignore={header}"])
    assert get_mean(run_score(PREDICTED, truth, "--column", f"ignore={header}")) == 100
    with pytest.raises(AVVPError, match=description):
        init_root("truth.csv")
    assert init_root("truth.csv", columns={"ignore": header}).classes == ["Cat", "Dog"]


def test_metadata_columns_are_not_event_times():
    sheet = (
        "file,label,total_time,num_frames,width,height\npark,Dog,10,250,480,640\nyard,Cat,12,300,720,1280\n"
    )
    assert init_root(write_file("sheet.csv", sheet)).classes == ["Cat", "Dog"]


def test_corrected_prediction_table_is_read_as_labels(run_score):
    table = f"{HEADER},score\npark,0,4,Dog,audio,0.3\nyard,5,9,Cat,audio,\n"
    assert get_mean(run_score(PREDICTED, table)) == 100


def test_score_reports_line_of_empty_filename(run_score):
    run_score(f"{HEADER}\n,0,4,Dog,both\n", TRUTH, fails="line 2: the filename or the class is empty")


def test_unused_file_column_is_an_error(run_score):
    truth = TRUTH.replace("file", "take_id")
    run_score(PREDICTED, truth, fails="--column file=take_id")
    assert get_mean(run_score(PREDICTED, truth, "--column", "file=take_id")) == 100


def test_data_root_tables_skip_absent_rows_and_reject_relevant_columns():
    write_file("classes.txt", "Dog\nCat\n")
    write_file("test.csv", "filename,event_labels,present\npark,Dog,1\npark,Cat,0\n")
    write_file("eval_visual.csv", "filename,onset,offset,event_labels\n")
    events = "filename,onset,offset,event_labels,present\npark,0,4,Dog,yes\npark,0,4,Cat,no\n"
    write_file("eval_audio.csv", events)
    write_file("found.csv", "filename,onset,offset,event_labels\npark,0,4,Dog\n")
    assert avvp_zoo.score("found.csv", "custom", ".")["mean"] == 100
    for text, message in {
        events.replace("present", "keep"): "'keep' marks rows",
        events.replace(",no", ",UNCERTAIN"): "line 3: the column 'present' has 'UNCERTAIN'",
    }.items():
        write_file("eval_audio.csv", text)
        with pytest.raises(AVVPError, match=message):
            avvp_zoo.score("found.csv", "custom", ".")


def test_score_reads_activitynet_results_and_selects_split(run_score):
    results = {name: [video["annotations"][0] | {"score": 0.9}] for name, video in list(DATABASE.items())[:2]}
    assert get_mean(run_score({"results": results}, TRUTH)) == 100
    assert get_mean(run_score({"results": results}, {"database": DATABASE}, "--column", "split=")) == 75
    false_alarm = {"results": results | {"hall": results["park"]}}
    assert get_mean(run_score(false_alarm, {"database": DATABASE})) == 100
    assert get_mean(run_score(false_alarm, {"database": DATABASE}, "--split", "val")) == 0
    run_score({"results": {"park": [{"label": "Dog"}]}}, TRUTH, fails="not ActivityNet-style JSON")


def test_init_reads_activitynet_labels_with_their_splits():
    write_file("truth.json", json.dumps({"database": DATABASE}))
    root = init_root("truth.json", DATABASE)
    assert root.classes == ["Car, old", "Cat", "Dog"]
    assert root.splits == {"park": "test", "yard": "test", "lane": "train", "hall": "val"}
    root = init_root(write_file("moved.csv", "file,label,split\npark,Dog,train\n"))
    assert root.splits == {"park": "test"}
    assert "videos never change splits" in str(root)


def test_clip_windows_are_not_read_as_events(avvp, run_score):
    segments = (
        "# Segments csv\n# num_ytids=2, num_positive_labels=3\n# YTID, start_seconds, end_seconds, "
        'positive_labels\npark, 30.000, 40.000, "Dog,Cat"\nyard, 120.000, 130.000, "Cat"\n'
    )
    run_score(PREDICTED, segments, fails="--column start= --column end=")
    assert init_root("truth.csv", columns={"start": "", "end": ""}).labels.tolist() == [[1, 1], [1, 0]]
    write_clip(Path("clips/park.wav").absolute(), 2, video=None, audio="pcm_s16le")
    sheet = write_file("cuts.csv", "file,label,start,end\npark,Dog,30,32\n")
    avvp("init", "clips", "--labels", sheet, "--out", "other", fails="cuts from a longer video")


@pytest.mark.parametrize(
    ("cells", "classes", "warning"),
    [
        (["mule, hinny calling", "tram, streetcar"], ["mule, hinny calling", "tram, streetcar"], "one class"),
        (["dog barking, rain", "rain"], ["dog barking", "rain"], None),
        (["dog barking, rain", "dog barking"], ["dog barking", "rain"], None),
        (["dog, rain", "cat"], ["cat", "dog", "rain"], "two classes: 'dog, rain'"),
    ],
)
def test_init_infers_commas_in_lower_case_names(caplog, cells, classes, warning):
    sheet = write_file("sheet.csv", f'file,label\npark,"{cells[0]}"\nyard,"{cells[1]}"\n')
    assert init_root(sheet).classes == classes
    assert warning in caplog.text if warning else "read as" not in caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.csv", 'Dog\n"Chicken, rooster"\n'),
        ("classes.csv", 'index,mid,display_name\n0,/m/0,Dog\n1,/m/1,"Chicken, rooster"\n'),
        ("classes.CSV", "id;class\n0;Dog\n1;Chicken, rooster\n"),
        ("classes.tsv", "Dog\nChicken, rooster\n"),
        ("coco.names", "Dog\nChicken, rooster\n"),
    ],
)
def test_parse_class_list_reads_tables(name, text):
    assert parse_class_list(write_file(name, text)).names == ["Dog", "Chicken, rooster"]


def test_parse_class_list_rejects_unreadable_files():
    for name, message in {
        "missing.csv": "Cannot read",
        write_file("classes.json", '["Dog"]'): r"\.txt file",
        write_file("row.csv", "Dog,Rain\n"): "several columns",
    }.items():
        with pytest.raises(AVVPError, match=message):
            parse_class_list(name)


@pytest.mark.parametrize("name", ["park.audacity.txt", "park.mp4.audacity.txt", "park_Audacity_labels.txt"])
def test_init_matches_audacity_file_with_tool_suffix(name):
    assert init_root(write_file(name, "1.0\t2.0\tDog\n")).splits == {"park": "train"}
