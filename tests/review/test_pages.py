"""The review pages, driven in Chromium and in Firefox."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from extraction.clips import write_clip
from review.page_driver import Page
from review.sample_events import CLASSES, MARKUP
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from avvp_zoo.errors import AVVPError
from avvp_zoo.inference.result import Event, ParsedVideo
from avvp_zoo.inference.reviews import read_review
from avvp_zoo.reports.prediction_files import save_video
from avvp_zoo.review import server
from avvp_zoo.review.store import load_table

BROWSERS = {
    "chromium": (webdriver.Chrome, webdriver.ChromeOptions, webdriver.ChromeService, "chromedriver"),
    "firefox": (webdriver.Firefox, webdriver.FirefoxOptions, webdriver.FirefoxService, "geckodriver"),
}


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request):
    driver_class, make_options, service, driver = BROWSERS[request.param]
    program = shutil.which(f"{request.param}-esr") or shutil.which(request.param)
    if not program or not shutil.which(driver):
        pytest.skip(f"needs {request.param} and {driver} on PATH")
    options = make_options()
    options.binary_location = program
    options.add_argument("--headless")
    if request.param == "chromium":
        options.add_argument("--disable-background-networking")
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            options.add_argument("--no-sandbox")  # Chromium's sandbox cannot run as root.
    with driver_class(options=options, service=service(shutil.which(driver))) as driver_session:
        driver_session.set_window_size(1280, 900)
        yield driver_session


@pytest.fixture
def page(browser, server_url):
    yield Page(browser, server_url)
    browser.get("about:blank")


@pytest.fixture
def phone_page(page):
    if page.browser.name != "chrome":
        pytest.skip("only Chromium emulates a phone")
    metrics = {"width": 360, "height": 720, "deviceScaleFactor": 1, "mobile": True}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    yield page
    page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_static_pages_are_read_only_and_escape_names(page, videos):
    for name in ("index", videos[0].name):
        page.open_page(name, served=False)
        text = page.find_element("body").text
        assert not page.run_script("document.querySelector('img, b')")
        assert MARKUP in text
        assert "avvp review" in text
    assert page.browser.title == videos[0].path.name
    page.find_element(".visual .event").click()
    page.press_keys(Keys.DELETE)
    assert page.run_script("[video.currentTime, state.events.length]") == [7, 3]


def test_page_mouse_edits_persist_across_reload(page, videos):
    page.open_page(name := videos[0].name)
    for move in [("Rain", 5, 7), ("Dog", 1.95, 3), ("Dog", 5, 7), ("Rain", 6.05, 5)]:
        page.drag_on_track(*move)
    edited = ["Dog audio 0-3", "Dog audio 5-7", "Rain audio 5-8"]
    assert page.read_saved_events(name) == edited
    page.drag_on_track("Dog", 6, 4)
    assert page.read_saved_events(name) == ["Dog audio 0-5", "Rain audio 5-8"]
    page.find_element("#undo").click()
    assert page.read_saved_events(name) == edited
    page.open_page(name)
    assert page.find_element(".audio .event").text == "✎"
    assert page.find_element(".visual .event").text == "0.70"
    page.find_element("#reset").click()
    page.browser.switch_to.alert.dismiss()
    assert len(read_review(Path("out"), name).events) == 4
    page.find_element("#reset").click()
    page.browser.switch_to.alert.accept()
    assert page.read_saved_events(name) == ["Dog audio 0-2", "Rain audio 4-6"]


def test_page_does_not_merge_events_during_edit(page, videos):
    events = [
        Event("Dog", "audio", 1, 3, 0.9),
        Event("Dog", "audio", 4, 5, 0.9),
        Event("Dog", "visual", 0, 4, 0.9),
    ]
    save_video(replace(videos[2], events=events), "out")
    page.open_page("c")
    page.find_element(".audio .event").click()
    page.press_keys(*[Keys.RIGHT] * 5)
    assert page.read_saved_events("c") == ["Dog audio 4-5", "Dog audio 6-8", "Dog visual 0-4"]
    page.fill_form(modality="seen", onset="2", label="Clapping" + Keys.ENTER)
    expected_events = ["Clapping visual 2-8", "Dog audio 4-5", "Dog visual 0-4"]
    assert page.read_saved_events("c") == expected_events
    page.fill_form(label="Cancelled" + Keys.ESCAPE)
    assert page.find_element("[name=label]").get_property("value") == "Clapping"
    assert page.read_saved_events("c") == expected_events
    page.open_page("cam/b")
    assert page.find_element("datalist [value=Clapping]")


def test_page_form_and_keyboard_edit_events(page, videos):
    save_video(replace(videos[2], events=[]), "out")
    page.open_page("c")
    page.fill_form(label="dog", modality="both", onset="0:01", offset="0:03" + Keys.ENTER)
    page.fill_form(label="Cat", modality="heard", onset="5", offset="6")
    ActionChains(page.browser).double_click(page.find_element("#apply")).perform()
    assert page.read_saved_events("c") == ["Cat audio 5-6", "Dog audio 1-3", "Dog visual 1-3"]
    page.find_element(".visual .event").click()
    page.press_keys(Keys.RIGHT, modifier=Keys.SHIFT)
    page.run_script("video.currentTime = 6.5")
    page.press_keys("[")
    assert page.read_saved_events("c") == ["Cat audio 5-6", "Dog audio 6-9", "Dog visual 6-9"]
    page.find_element("#undo").click()
    page.run_script("video.muted = true")
    page.press_keys(" ")
    page.wait_until("!video.paused")
    assert page.read_saved_events("c") == ["Cat audio 5-6", "Dog audio 1-4", "Dog visual 1-4"]


def test_page_handles_timestamps_and_off_screen_events_in_long_video(page, videos):
    classes = [f"class {index}" for index in range(50)]
    events = [Event(classes[t % 50], "audio", t, t + 5, 0.8) for t in range(0, 3595)]
    save_video(replace(videos[2], seconds=3600.0, classes=classes, events=events), "out")
    page.open_page("c")
    assert 0 < page.run_script("bars.length") < 150
    page.fill_form(label="Cat", onset="12:30")
    page.run_script("video.currentTime = 4")
    page.wait_until("!video.seeking")
    page.fill_form(offset="12:45" + Keys.ENTER)
    assert "Cat audio 750-765" in page.read_saved_events("c")
    page.run_script(
        "document.activeElement.blur(); selectEvent(state.events.find(event => event.label === 'Cat')); "
        "setView(0)"
    )
    page.press_keys(Keys.RIGHT)
    assert "Cat audio 750-765" in page.read_saved_events("c")


def test_page_next_button_applies_index_filter(page, videos):
    save_video(replace(videos[1], events=[Event("Rain", "visual", 0, 1, 1)]), "out")
    page.browser.get(page.server_url)
    page.wait_until("document.querySelectorAll('canvas[data-drawn]').length === 3")
    page.fill_form(search="in/cam")
    assert page.find_element("#count").text.startswith("1 of 3")
    page.fill_form(search=Keys.BACKSPACE, label="Rain", modality="Heard")
    page.find_element("tbody tr:not([hidden]) a").click()
    page.wait_until("document.querySelector('video')?.readyState")
    page.press_keys("r", "n")
    page.wait_until("document.title === 'c.webm'")
    assert read_review(Path("out"), videos[0].name).reviewed


def test_page_shows_new_prediction_and_unchecked_scope(page, videos):
    save_video(replace(videos[2], modalities=("audio",)), "out")
    page.open_page("c")
    page.press_keys("r")
    page.read_saved_events("c")
    events = [Event("Cat", "audio", 0, 1, 0.8), Event("Dog", "audio", 7, 9, 0.8)]
    save_video(replace(videos[2], classes=[*CLASSES, "Cat"], events=events), "out")
    page.open_page("c")
    assert "did not cover Cat, what is seen" in page.find_element("#unchecked").text
    assert page.find_element("#prediction-changed").is_displayed()
    assert page.find_element(".row:has([title=Dog]) .prediction-line")
    assert not page.find_element("#reviewed").is_selected()
    page.press_keys("r")
    assert page.read_saved_events("c") == ["Cat audio 0-1", "Rain audio 4-6"]


def test_page_recovers_corrections_from_local_storage(page, videos):
    page.open_page("c", served=False)
    record = {"name": "c", "events": [["Dog", "visual", 2, 5, None]], "reviewed": True}
    page.browser.execute_script(
        "localStorage.setItem(...arguments)", f"avvp:{videos[2].id}", json.dumps(record)
    )
    page.open_page("c", served=False)
    text = page.run_script("localStorage.clear(); fetch($('#recovery a').href).then(reply => reply.text())")
    Path("recovered.tsv").write_text(text)
    load_table(Path("out"), Path("recovered.tsv"))
    review = read_review(Path("out"), "c")
    assert review.reviewed
    assert review.events == [Event("Dog", "visual", 2, 5, None)]


def test_page_plays_preview_of_unsupported_format(page, tmp_path):
    path = write_clip(tmp_path / "old.avi", 4, "mpeg4", "mp2", frame_rate=5)
    save_video(ParsedVideo(path, 4.0, CLASSES, ("audio", "visual"), [], [], {}), "out")
    for served in (True, False):
        page.open_page("old", served)
        assert page.run_script("[video.videoWidth, Math.round(video.duration)]") == [48, 4]


@pytest.mark.parametrize("selectors", [["#reviewed", "#next"], ["#open-index"]])
def test_page_applies_typed_correction_before_leaving(page, selectors):
    page.open_page("c")
    page.find_element(".audio .event").click()
    page.fill_form(offset="0:09")
    for selector in selectors:
        page.find_element(selector).click()
    page.wait_until("document.title !== 'c.webm'")
    review = read_review(Path("out"), "c")
    assert review.events == [Event("Rain", "audio", 4, 9, None)]
    assert review.reviewed == ("#reviewed" in selectors)


def test_page_applies_typed_correction_before_selection_changes(page, videos):
    page.open_page(name := videos[0].name)
    page.find_element(".audio .event").click()
    page.fill_form(offset="3")
    assert page.get_text("#saved") == "Not applied"
    assert not page.run_script("dispatchEvent(new Event('beforeunload', {cancelable: true}))")
    page.find_element(".audio .row:has([title=Rain]) .event").click()
    assert page.read_saved_events(name) == ["Dog audio 0-3", "Rain audio 4-6"]
    page.fill_form(offset="8")
    page.drag_on_track("Rain", 5, 6)
    assert page.read_saved_events(name) == ["Dog audio 0-3", "Rain audio 5-9"]
    page.fill_form(onset="4")
    page.find_element("#new").click()
    page.fill_form(label="Cat", onset="1", offset="2")
    page.find_element("#reviewed").click()
    assert page.read_saved_events(name) == ["Cat audio 1-2", "Dog audio 0-3", "Rain audio 4-9"]


def test_page_blocks_actions_until_invalid_draft_is_discarded(page):
    page.open_page("c")
    for values, message in [({"offset": "0:05"}, "Give the event a class"), ({"label": "Dog"}, "Press Add")]:
        page.fill_form(**values)
        for selector in ("#reviewed", "#next"):
            page.find_element(selector).click()
            assert message in page.get_text("#status")
        assert not page.find_element("#reviewed").is_selected()
        page.find_element("#undo").click()
    assert read_review(Path("out"), "c") is None
    page.find_element("#reviewed").click()
    assert page.read_saved_events("c") == ["Rain audio 4-6"]


def test_page_reload_during_keyboard_move_does_not_merge_events(page, videos):
    events = [Event("Dog", "audio", 1, 3, 0.9), Event("Dog", "audio", 4, 6, 0.9)]
    save_video(replace(videos[2], events=events), "out")
    page.open_page("c")
    page.press_keys("j", Keys.RIGHT, Keys.RIGHT)
    page.read_saved_events("c")
    page.open_page("c")
    page.drag_on_track("Rain", 1, 2)
    page.press_keys("j", "j", "j", "k")
    assert page.read_saved_events("c") == ["Dog audio 3-5", "Dog audio 4-6", "Rain audio 1-2"]
    page.press_keys(Keys.LEFT, Keys.ESCAPE)
    assert page.read_saved_events("c") == ["Dog audio 2-6", "Rain audio 1-2"]
    page.press_keys("z", modifier=Keys.CONTROL)
    assert page.read_saved_events("c") == ["Dog audio 2-4", "Dog audio 4-6", "Rain audio 1-2"]


def test_page_rejects_ambiguous_times_and_reports_rounding(page):
    page.open_page("c")
    for onset, offset, message in [
        ("0.45", "0.50", "0:45"),
        ("1", "1,30", "1:30"),
        ("0.5", "0.3", "must end"),
    ]:
        page.fill_form(label="Dog", onset=onset, offset=offset + Keys.ENTER)
        assert message in page.get_text("#status")
    assert read_review(Path("out"), "c") is None
    page.fill_form(onset="1.5", offset="2.5" + Keys.ENTER)
    assert page.get_text("#status") == "Rounded to whole seconds: 0:01 to 0:03."
    assert page.read_saved_events("c") == ["Dog audio 1-3", "Rain audio 4-6"]


def test_page_typed_event_does_not_replace_dragged_event(page):
    page.open_page("c")
    page.drag_on_track("Rain", 1, 2)
    page.fill_form(label="Dog", onset="7", offset="8" + Keys.ENTER)
    assert page.read_saved_events("c") == ["Dog audio 7-8", "Rain audio 1-2", "Rain audio 4-6"]


def test_page_ctrl_z_undoes_added_event(page):
    page.open_page("c")
    page.fill_form(label="Dog", onset="7", offset="8")
    page.find_element("#apply").click()
    page.press_keys("z", modifier=Keys.CONTROL)
    assert page.read_saved_events("c") == ["Rain audio 4-6"]
    page.press_keys("y", modifier=Keys.CONTROL)
    assert page.read_saved_events("c") == ["Dog audio 7-8", "Rain audio 4-6"]


def test_page_space_activates_focused_control(page):
    page.open_page("c")
    for selector, is_reviewed in [("#reviewed", True), ("#undo", False)]:
        page.find_element(selector).send_keys(" ")
        page.read_saved_events("c")
        assert read_review(Path("out"), "c").reviewed == is_reviewed
    assert page.run_script("video.paused")


def test_page_shows_new_class_banner_until_ticked(page, videos):
    page.open_page("c")
    page.press_keys("r")
    page.read_saved_events("c")
    save_video(
        replace(videos[2], classes=[*CLASSES, "Cat"], events=[Event("Cat", "audio", 0, 1, 0.8)]), "out"
    )
    page.open_page("c")
    page.drag_on_track("Rain", 5, 6)
    page.read_saved_events("c")
    page.open_page("c")
    assert "did not cover Cat" in page.get_text("#unchecked")
    page.find_element("#reviewed").click()
    assert page.get_text("#unchecked") == page.get_text("#prediction-changed") == ""
    assert page.read_saved_events("c") == ["Cat audio 0-1", "Rain audio 5-7"]
    page.open_page("c")
    page.find_element("#reviewed").click()
    assert page.get_text("#unchecked") == ""


def test_page_has_rows_for_classes_without_events(page, videos):
    page.open_page("c")
    page.drag_on_track("Dog", 1, 3, "visual")
    assert page.read_saved_events("c") == ["Dog visual 1-3", "Rain audio 4-6"]
    save_video(replace(videos[1], classes=[*CLASSES, *(f"class{index}" for index in range(30))]), "out")
    page.open_page("cam/b")
    assert page.run_script("document.querySelectorAll('section .track').length") == 2
    page.find_element(".audio .row-picker [value=class7]").click()
    page.drag_on_track("class7", 1, 3)
    page.drag_on_track("Rain", 7, 8, "visual")
    assert page.read_saved_events("cam/b") == ["Rain audio 4-6", "Rain visual 7-8", "class7 audio 1-3"]


def test_page_touch_drag_adds_moves_and_resizes_events(phone_page):
    phone_page.open_page("c")
    for move in [("Dog", 1, 3), ("Rain", 5, 7), ("Rain", 6.1, 4.1)]:
        phone_page.drag_on_track(*move, pointer="touch")
    assert phone_page.read_saved_events("c") == ["Dog audio 1-3", "Rain audio 4-8"]


def test_page_header_leaves_most_of_phone_screen_to_timelines(phone_page):
    phone_page.open_page("c")
    phone_page.fill_form(label="Cat" + Keys.ENTER)
    assert phone_page.find_element("header").size["height"] < 260
    assert phone_page.run_script("document.documentElement.scrollWidth") == 360


def test_index_filters_by_exclusive_modality(page, videos):
    audio_rain, visual_rain = (Event("Rain", modality, 0, 1, 1) for modality in ("audio", "visual"))
    all_events = [[audio_rain], [visual_rain], [audio_rain, visual_rain, Event("Dog", "visual", 0, 1, 1)]]
    for video, events in zip(videos, all_events):
        save_video(replace(video, events=events), "out")
    page.browser.get(page.server_url)
    for values, expected_indices in [
        ({"modality": "Heard only"}, [0]),
        ({"modality": "Both heard and seen"}, [2]),
        ({"modality": "Seen only"}, [1, 2]),
        ({"search": "rain"}, [1]),
        ({"search": Keys.BACKSPACE, "label": "Dog"}, [2]),
        ({"label": "Rain", "modality": "Heard"}, [0, 2]),
    ]:
        page.fill_form(**values)
        links = page.browser.find_elements("css selector", "tbody tr:not([hidden]) a")
        assert [link.text for link in links] == [videos[index].name for index in expected_indices]


def test_unsaved_edit_from_restarted_server_replaces_review_once(page, review_server, videos):
    page.open_page(name := videos[0].name)
    page.drag_on_track("Dog", 7, 8)
    page.read_saved_events(name)
    previous_content = Path(f"out/reviews/{name}.json").read_bytes()
    old_token, review_server.token = review_server.token, "restarted"
    page.drag_on_track("Rain", 1, 2)
    page.press_keys("r")
    page.wait_until("pendingEdit?.reviewed && !savePromise")
    assert "was restarted" in page.get_text("#unsaved")
    table_path = page.download_unsaved_edit()
    save_video(replace(videos[0], classes=[*CLASSES, "Cat"]), "out")
    load_table(Path("out"), table_path)
    review = read_review(Path("out"), name)
    assert set(review.events) == {
        *videos[0].events,
        Event("Dog", "audio", 7, 8, None),
        Event("Rain", "audio", 1, 2, None),
    }
    assert (review.reviewed, review.classes) == (True, CLASSES)
    assert Path(f"out/reviews/{name}-1.json.bak").read_bytes() == previous_content

    review_server.token = old_token
    page.open_page(name)
    page.drag_on_track("Rain", 8, 9)
    page.read_saved_events(name)
    load_table(Path("out"), table_path)
    assert Event("Rain", "audio", 8, 9, None) in read_review(Path("out"), name).events


def test_page_limits_retries_only_when_server_is_unreachable(page, monkeypatch):
    page.open_page("c")
    page.run_script(
        "window.setTimeout = callback => callback(); window.realFetch = fetch; window.attemptCount = 0; "
        "window.fetch = () => Promise.reject(attemptCount++); 0"
    )
    page.press_keys("r")
    page.wait_until("attemptCount === MAX_CONNECTION_ATTEMPTS && !savePromise")
    assert page.get_text("#saved") == "Not saved"

    errors = [AVVPError("No space left on device")] * 6
    save_edit = server.save_edit

    def save_after_errors(*args):
        if errors:
            raise errors.pop()
        return save_edit(*args)

    monkeypatch.setattr(server, "save_edit", save_after_errors)
    page.run_script("window.fetch = realFetch; 0")
    page.find_element("#retry").click()
    assert page.read_saved_events("c") == ["Rain audio 4-6"]
    assert page.get_text("#unsaved") == ""


def test_pages_report_damaged_review(page):
    Path("out/reviews").mkdir()
    Path("out/reviews/c.json").write_text("{")
    page.browser.get(page.server_url)
    assert page.get_text(".damaged .state") == "Damaged review file"
    page.open_page("c")
    assert "c.json is not a valid review file" in page.get_text("#damaged")


@pytest.mark.parametrize(
    ("seconds", "status", "dragged", "shifted", "typed"),
    [
        (0.5, "Rounded to segments of 0.5 s: 0:00.5 to 0:01.", "3.5-4", "5-6.5", "0.5-1"),
        (2, "Rounded to segments of 2 s: 0:00 to 0:02.", "4-6", "8-10", "0-2"),
    ],
)
def test_page_edits_snap_to_predicted_segments(page, videos, seconds, status, dragged, shifted, typed):
    save_video(replace(videos[2], segment_seconds=seconds, modalities=("audio",)), "out")
    page.open_page("c")
    assert page.run_script("[fields.modality.length, $('section.visual').hidden]") == [1, True]
    page.drag_on_track("Dog", 3.4, 3.9)
    page.find_element(".row:has([title=Rain]) .event").click()
    page.press_keys(Keys.RIGHT, ".", "m")
    page.press_keys(Keys.RIGHT if seconds == 2 else "m", Keys.ESCAPE)
    page.fill_form(label="Dog", onset="0.7", offset="0.9" + Keys.ENTER)
    assert page.get_text("#status") == status
    assert page.read_saved_events("c") == [
        f"Dog audio {typed}",
        f"Dog audio {dragged}",
        f"Rain audio {shifted}",
    ]
    onset, offset = dragged.split("-")
    page.find_element("#reviewed").click()
    page.read_saved_events("c")
    assert f"c\t{onset}\t{offset}\tDog\taudio" in Path("out/reviewed.tsv").read_text("utf-8")
