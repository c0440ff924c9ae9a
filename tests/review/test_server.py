"""The review server's access control, and the storage of reviews in the prediction directory."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import requests
from review.sample_events import CLASSES

import avvp_zoo
from avvp_zoo.inference.reviews import read_reviews
from avvp_zoo.reports.prediction_files import PredictionRenderer, save_video
from avvp_zoo.review.store import load_table, update_table


def put_review(server_url, name, spans=((1, 3),), label="Dog", headers=None, **changes):
    events = [
        {"label": label, "modality": "audio", "onset": onset, "offset": offset, "confidence": None}
        for onset, offset in spans
    ]
    edit = {"events": events, "reviewed": True, "classes": CLASSES, "modalities": ["audio", "visual"]}
    edit |= {"prediction": "", "revision": 0, "editor": "one", **changes}
    return requests.put(f"{server_url}review", params={"name": name}, json=edit, headers=headers, timeout=9)


def read_table_rows(directory="out"):
    return [
        line.split("\t")[:5] for line in Path(directory, "reviewed.tsv").read_text("utf-8").splitlines()[1:]
    ]


def test_server_rejects_foreign_origin_host_and_token(server_url, videos):
    root = server_url.rsplit("/", 2)[0]
    assert requests.get(server_url).ok
    assert put_review(server_url, "c").ok
    for response in [
        requests.get(f"{root}/"),
        requests.get(f"{root}/wrong/c.html"),
        requests.get(server_url, headers={"Host": "example.org"}),
        put_review(server_url, "cam/b", headers={"Origin": "http://example.org"}),
    ]:
        assert response.status_code == 403
    assert list(read_reviews(Path("out"))) == ["c"]
    assert (
        requests.get(f"{server_url}c.json").status_code
        == put_review(server_url, "../out/c").status_code
        == 404
    )
    assert put_review(server_url, "c", spans=[(11, 12)]).status_code == 400


def test_server_serves_ranges_of_matching_recording_only(server_url, videos):
    def fetch_media():
        return requests.get(f"{server_url}media", params={"name": "c"}, headers={"Range": "bytes=4-9"})

    assert fetch_media().status_code == 206
    assert fetch_media().content == videos[2].path.read_bytes()[4:10]
    videos[2].path.write_text("another file")
    assert fetch_media().status_code == 404


def test_server_keeps_review_on_stale_edit_and_full_disk(server_url, monkeypatch):
    assert put_review(server_url, "c").json() == {"revision": 1}
    assert put_review(server_url, "c", [(5, 6)], editor="two").status_code == 409

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert "Free some space" in put_review(server_url, "c", [(7, 8)], revision=1).text
    assert read_table_rows() == [["c", "1", "3", "Dog", "audio"]]
    assert read_reviews(Path("out"))["c"].revision == 1


def test_reviews_survive_server_kill_and_directory_move(videos, tmp_path):
    command = [sys.executable, "-m", "avvp_zoo", "review", "out", "--no-browser", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert put_review(
                re.search(r"http\S+", server.stdout.readline())[0], "cam/b", label="Chicken, rooster"
            ).ok
        finally:
            server.kill()
    for directory in ("in", "out"):
        shutil.move(directory, Path("elsewhere", directory))
    Path("elsewhere/in/cam/b.webm").rename("elsewhere/in/renamed.webm")
    root = avvp_zoo.init_data_root("elsewhere/in", "root", "elsewhere/out")
    assert root.splits == {"renamed": "train"}
    assert root.classes == ["Chicken, rooster"]
    assert "Chicken, rooster" in Path("elsewhere/out/index.html").read_text("utf-8")


def test_load_table_round_trips_without_replacing_reviews(server_url, videos):
    put_review(server_url, "c")
    put_review(server_url, "cam/b", [])
    saved_rows = read_table_rows()
    for video in videos:
        save_video(video, "other")
    shutil.copy("out/reviewed.tsv", "other")
    load_table(Path("other"), Path("other/reviewed.tsv"))
    update_table(Path("other"))
    assert read_table_rows("other") == saved_rows
    put_review(server_url, "c", [(5, 6)], revision=1)
    load_table(Path("out"), Path("other/reviewed.tsv"))
    assert read_table_rows()[0][:3] == ["c", "5", "6"]


def test_init_skips_unconfirmed_and_incomplete_reviews(avvp, server_url, videos):
    command = ("init", "in", "--labels", "out", "--out", "root")
    avvp(*command, fails="has no finished review")
    put_review(server_url, "c")
    put_review(server_url, "cam/b", reviewed=False)
    before = Path("out/reviews/c.json").read_bytes()
    assert "cam/b are skipped, because they are not marked" in avvp(*command).err
    for video in videos:
        save_video(replace(video, classes=[*CLASSES, "Cat"]), "out")
    assert Path("out/reviews/c.json").read_bytes() == before
    assert json.loads(before)["classes"] == CLASSES
    put_review(server_url, videos[0].name, label="Cat", classes=[*CLASSES, "Cat"])
    assert "c are skipped, because they did not check Cat" in avvp(*command).err


@pytest.mark.parametrize("source", ["out", "out/reviewed.tsv", "copy.tsv"])
def test_init_resolves_duplicate_file_name_in_reviewed_table(server_url, videos, source):
    put_review(server_url, "c")
    shutil.copy("out/reviewed.tsv", "copy.tsv")
    Path("in/cam/c.webm").write_text("another recording")
    assert avvp_zoo.init_data_root("in", "root", source).splits == {"c": "train"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"}", b""),
        (b"Rain", b"\xff"),
        (b'"Dog"', b"null"),
        (b'"Dog"', rb'"\ud800"'),
        (b'"onset": 1', b'"onset": "1"'),
        (b'"confidence": null', b'"confidence": NaN'),
        (b'"revision": 1', b'"revision": null'),
        (b'"format_version": ', b'"format_version": 9'),
    ],
)
def test_damaged_review_affects_only_its_video(server_url, old, new):
    put_review(server_url, "cam/b")
    path = Path("out/reviews/cam/b.json")
    path.write_bytes(damaged_content := path.read_bytes().replace(old, new))
    for page in ("", "c.html", "cam/b.html"):
        assert requests.get(server_url + page).ok
    assert put_review(server_url, "c").ok
    assert [row[0] for row in read_table_rows()] == ["c"]
    with pytest.raises(avvp_zoo.AVVPError, match=r"b\.json"):
        avvp_zoo.init_data_root("in", "root", "out")
    assert put_review(server_url, "cam/b").ok
    assert Path("out/reviews/cam/b-1.json.bak").read_bytes() == damaged_content


def test_damaged_review_survives_prediction_and_is_restored_from_table(server_url, videos, caplog):
    put_review(server_url, "c")
    put_review(server_url, "cam/b")
    expected_rows = read_table_rows()
    Path("out/reviews/c.json").write_text("")
    renderer = PredictionRenderer("out")
    renderer.begin_batch(["c"])
    renderer.write_video(videos[2], None)
    renderer.write_summary(videos, [])
    update_table(Path("out"))
    assert "c.json is not a valid review file" in caplog.text
    (backup_path,) = Path("out").glob("reviewed-*.tsv")
    load_table(Path("out"), backup_path)
    update_table(Path("out"))
    assert read_table_rows() == expected_rows
