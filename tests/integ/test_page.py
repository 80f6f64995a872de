"""The page at GET /, in headless Chromium."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from selenium import webdriver
from selenium.webdriver.support.select import Select

from tests.support import every_task, models
from tests.support.media import file_of, picture
from tests.support.servers import Server, eventually
from tests.support.services import close_to

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium and its driver"),
]

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>it's</b>"
ECHO = """
    def load_fn(model_dir): pass
    def predict_fn(data, model):
        if data["inputs"].startswith("fail"): raise ValueError(data["inputs"])
        return [{"label": data["inputs"], "score": 0.25}]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    models.with_script(folder / "echo", ECHO)
    models.tiny_writer("LlamaForCausalLM", folder / "chat")
    for name, task in [("names", "token-classification"), ("pictures", "zero-shot-image-classification")]:
        every_task.CASES[task].save(folder / name)
    with Server(*(folder / name for name in ("echo", "chat", "names", "pictures")), "--engine", "torch") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or shutil.which("chromium-browser") or ""
    quiet = "disable-background-networking disable-component-update disable-sync disable-quic no-first-run"
    for flag in ["headless", "disable-gpu", *quiet.split(), *(["no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(f"--{flag}")
    # With a driver named, Selenium neither downloads one nor reports its use.
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser


class Page:
    def __init__(self, browser, url):
        self.browser = browser
        browser.get(url)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def one(self, selector):
        return eventually(lambda: [one for one in self.all(selector) if one.is_displayed()], 20)[0]

    def texts(self, selector):
        return [one.get_property("textContent") for one in self.all(selector)]

    def choose(self, name):
        Select(self.one("#model")).select_by_value(name)
        eventually(lambda: self.one("#title").text.endswith(name), 20)
        return self

    def send(self, **fields):
        for name, text in fields.items():  # not typed, as the driver cannot type an emoji
            self.browser.execute_script("arguments[0].value = arguments[1]", self.one(f"[name={name}]"), text)
        self.one("#send").click()
        eventually(lambda: self.one("#send").is_enabled(), 30)

    def answers_of_its_lines(self, folder):
        commands = [["bash", "-c", *self.texts("#curl")], [sys.executable, "-c", *self.texts("#boto3")]]
        return [subprocess.run(one, cwd=folder, capture_output=True, text=True, check=True).stdout for one in commands]


@pytest.fixture
def page(browser, server):
    return Page(browser, server.url)


def test_scores_are_bars_and_text_stays_text(page, server, tmp_path):
    page.send(text=MARKUP)
    assert page.texts(".bar span") == [MARKUP, "0.250"]
    assert page.one(".fill").size["width"] == pytest.approx(page.one(".track").size["width"] / 4, abs=1)
    assert " ms · queue " in page.one("#time").text
    assert list(map(json.loads, page.answers_of_its_lines(tmp_path))) == [[{"label": MARKUP, "score": 0.25}]] * 2
    page.send(text=f"fail {MARKUP}")
    assert page.texts(".error") == [f"400: fail {MARKUP}"]
    assert (page.all("img, b"), page.browser.title.endswith("echo")) == ([], True)
    fetched = page.browser.execute_script("return performance.getEntriesByType('resource').map(one => one.name)")
    assert fetched and all(url.startswith(f"{server.url}/") for url in fetched)
    assert not [entry for entry in page.browser.get_log("browser") if entry["source"] != "network"]


def test_entities_are_marked_where_they_stand(page, server):
    text = "🐝🐝 Ada lives in Oslo, far from the sea."
    page.choose("names").send(text=text)
    call = {"inputs": text, "parameters": {"aggregation_strategy": "simple"}}
    entities = server.client.post("/models/names/invoke", json=call).json()
    assert page.texts("mark") == [text[one["start"] : one["end"]] for one in entities] != []
    assert [mark.get_attribute("data-label") for mark in page.all("mark")] == [one["entity_group"] for one in entities]
    assert page.texts("#answer p") == [text]


def test_a_chat_streams_and_keeps_its_turns(page, server, tmp_path):
    options, chat = {"max_tokens": 5, "temperature": 0}, []
    page.choose("chat")
    for text in ("Hello", "And then?"):
        page.send(text=text, parameters=json.dumps(options))
        chat.append({"role": "user", "content": text})
        reply = server.client.post("/models/chat/invoke", json={"messages": chat, **options})
        chat.append(reply.json()["choices"][0]["message"])
    assert page.texts(".turn") == [message["content"] for message in chat]
    assert "first token after" in page.one("#time").text
    assert all(printed.endswith("data: [DONE]\n\n") for printed in page.answers_of_its_lines(tmp_path))


def test_a_file_goes_with_its_parameters(page, server, tmp_path):
    (file := tmp_path / "it's.png").write_bytes(file_of(picture()))
    parameters = {"candidate_labels": ["thé", "rain, heavy"]}
    page.choose("pictures").one("[name=file]").send_keys(str(file))
    page.send(parameters=json.dumps(parameters))
    call = {"inputs": every_task.IMAGE, "parameters": parameters}
    expected = server.client.post("/models/pictures/invoke", json=call).json()
    assert page.texts(".bar span:first-child") == [one["label"] for one in expected]
    assert page.one("#answer img").get_property("naturalWidth") == 48
    assert list(map(json.loads, page.answers_of_its_lines(tmp_path))) == [close_to(expected)] * 2


def test_the_page_asks_for_the_key_and_does_not_show_it(browser, tmp_path):
    with Server(models.with_script(tmp_path, ECHO), "--workers", 1, SAGEMAKER_HF_API_KEY="sesame") as server:
        assert [server.client.get(path).status_code for path in ("/", "/health", "/info")] == [200, 200, 401]
        assert (
            "access-control-allow-origin" not in server.client.get("/", headers={"Origin": "https://a.example"}).headers
        )
        page = Page(browser, server.url)
        page.one("#key").send_keys("sesame\n")
        page.send(text="Hi")
        assert page.texts(".bar span") == ["Hi", "0.250"]
        assert "Bearer $SAGEMAKER_HF_API_KEY" in page.one("#curl").text
        assert "sesame" not in page.one("body").text
