"""Driving a review page through Selenium."""

from pathlib import Path
from urllib.parse import quote, unquote

from review.sample_events import MARKUP
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.pointer_input import PointerInput
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from avvp_zoo.inference.reviews import read_review


class Page:
    def __init__(self, browser, server_url):
        self.browser = browser
        self.server_url = server_url

    def run_script(self, code):
        """Run `code` in the page's global scope, which Firefox hides from a driver's scripts."""
        script = """
            window.result = null;
            document.head?.append(Object.assign(document.createElement("script"), {text: arguments[0]}));
            return window.result"""
        *statements, last = code.split("; ")
        return self.browser.execute_script(script, "; ".join([*statements, f"window.result = {last}"]))

    def wait_until(self, condition):
        return WebDriverWait(self.browser, 10, 0.02).until(lambda _: self.run_script(f"Boolean({condition})"))

    def open_page(self, name, served=True):
        page = f"{name}.html"
        self.browser.get(self.server_url + quote(page) if served else Path("out", page).resolve().as_uri())
        self.wait_until("!document.querySelector('video') || video.readyState")
        self.run_script("window.errors = []; addEventListener('error', error => errors.push(error.message))")

    def find_element(self, selector):
        return self.browser.find_element("css selector", selector)

    def press_keys(self, *keys, modifier=None):
        actions = ActionChains(self.browser, duration=0)
        (actions.key_down(modifier) if modifier else actions).send_keys(*keys)
        (actions.key_up(modifier) if modifier else actions).perform()

    def drag_on_track(self, label, start_time, stop_time, modality="audio", pointer="mouse"):
        track = self.find_element(f".{modality} .row:has([title={label}]) .track")
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'end'})", track)
        first, last = (round(track.size["width"] * (time / 10 - 0.5)) for time in (start_time, stop_time))
        actions = ActionChains(self.browser, duration=0, devices=[PointerInput(pointer, pointer)])
        actions.move_to_element_with_offset(track, first, 0).click_and_hold()
        actions.move_to_element_with_offset(track, (first + last) // 2, 0)
        actions.move_to_element_with_offset(track, last, 0).release().perform()

    def get_text(self, selector):
        return self.find_element(selector).text

    def download_unsaved_edit(self):
        self.wait_until("!$('#unsaved').hidden")
        Path("unsaved.tsv").write_text(
            unquote(self.find_element("#unsaved a").get_attribute("href").partition(",")[2]), "utf-8"
        )
        return Path("unsaved.tsv")

    def fill_form(self, **values):
        for name, value in values.items():
            field = self.find_element(f"[name={name}]")
            if field.tag_name == "select":
                Select(field).select_by_visible_text(value)
            else:
                field.send_keys(Keys.CONTROL, "a")
                field.send_keys(value)

    def read_saved_events(self, name):
        """Return the review's events, once the page shows Saved."""
        self.wait_until("document.querySelector('#saved').textContent === 'Saved'")
        assert self.run_script("errors") == []
        events = [event for event in read_review(Path("out"), name).events if event.label != MARKUP]
        return sorted(f"{event.label} {event.modality} {event.onset:g}-{event.offset:g}" for event in events)
