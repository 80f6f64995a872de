"""The page at GET /. Every control is driven by key presses and clicks, as a value set by script hides a dead field."""

import json
import shutil

import pytest
from selenium.webdriver import ActionChains, Keys

from tests.support import every_task, loras, models
from tests.support.browser import Page, chromium
from tests.support.media import file_of, in_base64, picture
from tests.support.servers import Server, eventually
from tests.support.services import close_to
from tests.vision.cases import llava

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium and its driver"),
]

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>it's</b>"
LARGE = 2**53 + 1
KEY = "clé-ключ-х"
GREEDY = {"max_tokens": 5, "temperature": 0}
# A script's answer stops part way for as long as a test holds the gate.
GATE = """
    import os, time
    def wait():
        while os.path.exists(os.environ["GATE"]): time.sleep(0.01)
"""
ECHO = f"""{GATE}
    def load_fn(model_dir): pass
    def predict_fn(data, model):
        if str(data["inputs"]).startswith("fail"): raise ValueError(data["inputs"])
        return data
    def pieces(first, *rest):
        yield first
        wait()
        for piece in rest:
            if piece == "fail": raise RuntimeError(piece)
            yield piece
    def postprocess_fn(data, accept, context):
        given = data.get("parameters", {{}})
        if "pieces" in given: return pieces(*given["pieces"]), given["type"]
        wait()
        if "header" in given: return [context.get_request_header(0, given["header"]), accept]
        if data["inputs"] == "bytes": return bytes(range(256)), "application/octet-stream"
        return given.get("answer", [{{"label": data["inputs"], "score": 0.25}}])
"""
HELD_CHAT = f"""{GATE}
    CHAT_HOOKS = True
    def held(events):
        for index, event in enumerate(events):
            if index == 2: time.sleep(0.06)  # which ends the worker's turn, so that it sends what it has
            if index == 3: wait()
            yield event
    def postprocess_fn(prediction, accept):
        return prediction if isinstance(prediction, list) else (held(prediction), "text/event-stream")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("page")


@pytest.fixture(scope="module")
def server(folder):
    models.with_script(folder / "echo", ECHO)
    llava(folder / "looks")
    models.with_script(models.tiny_writer("LlamaForCausalLM", folder / "chat"), HELD_CHAT)
    tasks = {"names": "token-classification", "pictures": "zero-shot-image-classification", "ranks": "text-ranking"}
    for name, task in tasks.items():
        every_task.CASES[task].save(folder / name)
    loras.train(folder / "names", folder / "names/adapters/animals", labels=["cat", "dog"], task_type="TOKEN_CLS")
    names = ["echo", "chat", "looks", "names", "pictures", "ranks,task=text-ranking"]
    sources = [f"{name.split(',')[0]}={folder / name}" for name in names]
    flags = "--engine", "torch", "--workers", 1
    with Server(*sources, *flags, GATE=folder / "gate", MMS_MAX_REQUEST_SIZE=2**20) as server:
        yield server


@pytest.fixture(scope="module")
def browser(folder):
    with chromium(downloads=folder) as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    yield Page(browser, server.url)
    assert not [entry for entry in browser.get_log("browser") if entry["source"] != "network"]


@pytest.fixture
def gate(folder):
    (gate := folder / "gate").touch()
    yield gate
    gate.unlink(missing_ok=True)


def reply_to(server, chat, **options):
    answer = server.client.post("/models/chat/invoke", json={"messages": chat, **GREEDY, **options})
    return answer.json()["choices"][0]["message"]


def user(text):
    return {"role": "user", "content": text}


def sent_in(page):
    """The body in the curl line."""
    return json.loads(page.texts("#curl")[0].partition("--data-raw ")[2][1:-1].replace("'\\''", "'"))


# Typing, and what is drawn


def test_the_keyboard_alone_replaces_the_example_and_sends(page):
    page.one("[name=text]")
    page.press("Two", Keys.ENTER, "linez", Keys.BACKSPACE, "s")
    page.press(Keys.ENTER, holding=Keys.CONTROL)
    page.shows(".bar span", "Two\nlines")
    assert page.value("text") == "Two\nlines"
    page.press("!", Keys.TAB, Keys.TAB, Keys.TAB, Keys.ENTER)  # past the parameters and the headers, to Send
    page.shows(".bar span", "Two\nlines!")


def test_scores_are_bars_and_text_stays_text(page, server, tmp_path):
    page.send(text=MARKUP)
    assert page.texts(".bar span") == [MARKUP, "0.250"]
    assert page.one(".fill").size["width"] == pytest.approx(page.one(".track").size["width"] / 4, abs=1)
    assert " ms · queue " in page.one("#time").text
    assert list(map(json.loads, page.answers_of_its_lines(tmp_path))) == [[{"label": MARKUP, "score": 0.25}]] * 2
    page.send(text=f"fail {MARKUP}")
    assert page.texts(".error") == [f"400: fail {MARKUP}"]
    assert (page.browser.find_elements("css selector", "img, b"), page.browser.title.endswith("echo")) == ([], True)
    fetched = page.browser.execute_script("return performance.getEntriesByType('resource').map(one => one.name)")
    assert fetched and all(url.startswith(f"{server.url}/") for url in fetched)


@pytest.mark.parametrize(
    "answer",
    [
        {"text": "Hi", "toxic": True},
        [{"label": "spam", "score": 0.5, "why": "links"}],
        {"id": LARGE, "2": 1.0, "1": [-LARGE, {}], "say": 'a "b", {c}: \\'},
        [{"label": LARGE, "score": 0.5}],
        [],
    ],
    ids=["text", "score", "numbers", "label", "nothing"],
)
def test_all_of_a_hooks_answer_is_shown_as_it_was_written(page, answer):
    page.send(parameters=json.dumps({"answer": answer}))
    assert page.texts("#answer pre") == [json.dumps(answer, indent=2)]
    assert str(LARGE - 1) not in page.one("body").text


def test_bytes_and_the_raw_answer_can_be_saved(page, folder):
    page.send(text="bytes")
    page.one("#answer a").click()
    assert eventually(lambda: [file for file in folder.glob("answer*") if file.read_bytes() == bytes(range(256))])
    page.send(text="Hi")
    page.one("summary").click()
    assert page.texts("#raw") == ['[{"label":"Hi","score":0.25}]']
    assert "x-request-id: " in page.one("#head").text
    page.one("#save").click()
    assert json.loads(eventually(lambda: list(folder.glob("answer.json")))[0].read_text())[0]["label"] == "Hi"


def test_entities_are_marked_where_they_stand(page, server):
    text = "🐝🐝 Ada lives in Oslo, far from the sea."
    page.choose("names").send(text=text)
    call = {"inputs": text, "parameters": {"aggregation_strategy": "simple"}}
    entities = server.client.post("/models/names/invoke", json=call).json()
    assert page.texts("mark") == [text[one["start"] : one["end"]] for one in entities] != []
    assert [mark.get_attribute("data-label") for mark in page.all("mark")] == [one["entity_group"] for one in entities]
    assert page.texts("#answer p") == [text]


def test_texts_are_ranked_and_one_that_was_cut_is_named(page, server):
    texts = ["Ada.", "a b c d e f g h i j k l m"]
    page.choose("ranks").send(query="Who?", texts="\n".join(texts))
    ranks = server.client.post("/models/ranks/invoke", json={"inputs": {"query": "Who?", "texts": texts}}).json()
    assert page.texts(".bar span:first-child") == [texts[one["index"]] for one in ranks]
    assert page.texts("#answer .remark") == []
    page.send(texts="Ada.\n" + "." * 140, parameters='{"truncation_side": "left"}')
    assert page.texts("#answer .remark") == [
        "A text was too long, and the model read only a part of it. The inputs that were cut, counted from 0: 1"
    ]


# Streams


@pytest.mark.parametrize(
    ("content_type", "pieces", "first", "whole"),
    [
        ("application/jsonlines", [{"n": LARGE}, {"n": 2}], f'{{"n":{LARGE}}}\n', '{"n":2}\n'),
        ("application/json", [{"n": 1}, {"n": 2}], '{"n":1}\n', '{"n":2}\n'),
        ("text/plain", ["One ", "two"], "One ", "two"),
        ("text/event-stream", [{"token": "a"}, {"error": 0.5}, "data: b"], '{"token":"a"}\n', '{"error":0.5}\nb\n'),
    ],
    ids=["lines", "untyped", "text", "events"],
)
def test_a_stream_is_shown_as_it_arrives(page, gate, content_type, pieces, first, whole):
    page.type(parameters=json.dumps({"pieces": pieces, "type": content_type}))
    page.one("#send").click()
    page.until(lambda: page.texts("#answer") == [first])
    gate.unlink()
    page.wait_for_answer()
    assert page.texts("#answer") == [first + whole]


@pytest.mark.parametrize("content_type", ["text/plain", "text/event-stream"])
def test_a_stream_that_fails_keeps_its_start_and_says_so(page, gate, content_type):
    page.type(parameters=json.dumps({"pieces": ["One\n", "fail"], "type": content_type}))
    page.one("#send").click()
    page.shows("#answer", "One")
    gate.unlink()
    assert "log" in page.one("#answer .error").text
    assert page.texts("#answer p")[0] == "One\n"


def test_generated_text_streams_stops_and_can_come_whole(page, server, gate):
    call = {"inputs": "Once", "parameters": {"max_new_tokens": 5, "do_sample": False}}
    whole = server.client.post("/models/chat/invoke", json=call).json()[0]["generated_text"]
    page.choose("chat").open_tab("Text")
    page.type(text="Once", parameters=json.dumps(call["parameters"]))
    page.one("#send").click()
    page.one("#answer p")
    page.one("#stop").click()
    page.shows("#answer .remark", "Stopped.")
    assert whole.startswith("Once" + page.texts("#answer p")[0])
    gate.unlink()
    page.send()
    assert "Once" + page.texts("#answer p")[0] == whole
    assert 'raise "max_new_tokens"' in page.one("#answer .remark").text
    page.one("[name=stream]").click()
    page.send()
    assert page.texts("#answer") == [whole]


# Edits, tabs and models


@pytest.mark.parametrize("field", ["text", "parameters", "headers"])
def test_an_edit_takes_the_answer_away(page, field):
    page.send(text="Hi")
    assert page.all(".bar")
    page.one(f"[name={field}]").send_keys(" ")
    assert not page.all("#result")


def test_an_answer_that_is_under_way_is_not_shown_beside_an_edit(page, gate):
    page.one("#send").click()
    page.type(text="Later")
    gate.unlink()
    page.wait_for_answer()
    assert not page.all("#result")
    page.send()
    assert page.texts(".bar span")[0] == "Later"


def test_an_error_stays_readable_while_the_request_is_mended(page):
    page.send(parameters='"truncation": true')
    assert "must be a JSON object, with braces" in page.one(".error").text
    assert not page.all("#curl")
    page.type(parameters="{}")
    assert (page.texts("#outcome"), len(page.all(".error, #curl"))) == (["Error, before your edit"], 2)


def test_each_tab_and_model_keeps_what_was_typed_and_answered(page):
    page.send(text="Kept", parameters=f'{{"seed": {LARGE}}}')
    page.open_tab("Text")
    page.open_tab("JSON")
    assert json.loads(page.value("json")) == {"inputs": "Kept", "parameters": {"seed": LARGE}}
    assert not page.all("#result")
    page.send(json='{"inputs": "Own"}')
    page.open_tab("Text")
    page.choose("names").choose("echo")
    assert (page.value("text"), page.texts(".bar span")[0]) == ("Kept", "Kept")
    page.open_tab("JSON")
    assert (page.value("json"), page.texts(".bar span")[0]) == ('{"inputs": "Own"}', "Own")


def test_no_model_answers_under_the_name_of_another(page):
    page.one("#send")
    page.browser.set_network_conditions(latency=500, throughput=2**30)
    try:
        page.one("#model").send_keys(Keys.DOWN)
        assert not page.all("#send") or page.one("#title").text.endswith("chat")
        page.press(Keys.END, Keys.UP, Keys.UP)
    finally:
        page.browser.delete_network_conditions()
    page.send(text="Ada")
    assert (page.one("#model").get_property("value"), page.texts("#answer p")) == ("names", ["Ada"])
    assert "/models/names/invocations" in page.one("#curl").text


# Headers and files


def test_headers_reach_the_hook_from_the_page_and_from_its_lines(page, tmp_path):
    name = "X-Amzn-SageMaker-Custom-Attributes"
    page.send(headers=f"{name}: tenant='a:b'\n\naccept: text/csv", parameters=json.dumps({"header": name}))
    answers = [*page.texts("#answer pre"), *page.answers_of_its_lines(tmp_path)]
    assert list(map(json.loads, answers)) == [["tenant='a:b'", "text/csv"]] * 3
    page.open_tab("JSON")
    assert page.value("headers").startswith(name)


@pytest.mark.parametrize(
    ("line", "message"),
    [("tenant=blue", "a name, a colon and a value"), ("Cookie: a=b", "does not let a page set the header Cookie")],
)
def test_a_header_that_cannot_be_sent_is_refused(page, line, message):
    page.send(headers=line)
    assert message in page.one(".error").text


def test_an_adapter_is_chosen_from_a_list(page, server, folder, tmp_path):
    def ask(**parameters):
        return server.client.post("/models/names/invoke", json={"inputs": "Ada", "parameters": parameters}).json()

    page.choose("names").one("#adapter").click()
    page.one("#adapter [value=animals]").click()
    page.send(text="Ada", parameters='{"ignore_labels": []}')
    expected = ask(adapter_id="animals", ignore_labels=[])
    assert {one["entity"] for one in expected} <= {"cat", "dog"} and expected != ask(ignore_labels=[])
    assert json.loads(page.browser.find_element("id", "raw").get_property("textContent")) == close_to(expected)
    assert list(map(json.loads, page.answers_of_its_lines(tmp_path))) == [close_to(expected)] * 2
    assert not page.choose("echo").all("#adapter")


def test_a_file_goes_with_its_parameters(page, server, tmp_path):
    (file := tmp_path / "it's.png").write_bytes(file_of(picture()))
    parameters = {"candidate_labels": ["thé", "rain, heavy"]}
    page.choose("pictures").choose_file(file)
    page.open_tab("JSON")
    page.open_tab("File")
    page.send(parameters=json.dumps(parameters, ensure_ascii=False))
    call = {"inputs": every_task.IMAGE, "parameters": parameters}
    expected = server.client.post("/models/pictures/invoke", json=call).json()
    assert page.texts(".bar span:first-child") == [one["label"] for one in expected]
    assert page.one("#answer img").get_property("naturalWidth") == 48
    assert list(map(json.loads, page.answers_of_its_lines(tmp_path))) == [close_to(expected)] * 2


def test_boxes_and_masks_are_drawn(page, tmp_path):
    (file := tmp_path / "a.png").write_bytes(file_of(picture(size=(200, 100))))
    found = {"label": "cat", "box": {"xmin": 20, "ymin": 10, "xmax": 120, "ymax": 60}}
    found["mask"] = in_base64(picture(size=(1, 1)))
    page.open_tab("File")
    page.choose_file(file)
    page.send(parameters=json.dumps({"answer": [found]}))
    assert page.one(".box").size == {"width": 100, "height": 50}
    assert page.one("figure img").get_property("naturalWidth") == 1


def test_a_wrong_file_is_told_what_would_do(page, tmp_path):
    page.choose("pictures").send()
    assert page.texts(".error") == ["Choose a file first."]
    unreadable = "Send a whole JPEG, PNG or WebP file."
    for name, content, message in [
        *((name, b"Not a picture, by any means.", unreadable) for name in ("a.txt", "a.json", "a.pdf", "a.wav", "a")),
        ("empty.png", b"", "empty.png is empty."),
        ("large.png", bytes(2**23), "MMS_MAX_REQUEST_SIZE"),
    ]:
        (tmp_path / name).write_bytes(content)
        page.choose_file(tmp_path / name)
        page.send()
        assert message in page.one(".error").text


def test_a_script_gets_json_lines_from_a_file(page, tmp_path):
    (file := tmp_path / "calls.jsonl").write_text('{"inputs": "a"}\n{"inputs": "b"}\n')
    page.open_tab("File")
    page.choose_file(file)
    page.send()
    assert [json.loads(line)[0]["label"] for line in page.texts("#answer")[0].splitlines()] == ["a", "b"]


# Chat


@pytest.fixture
def chat(page):
    page.choose("chat").type(parameters=json.dumps(GREEDY))
    return page


def test_a_chat_keeps_its_turns_and_marks_one_that_was_cut(chat, server, tmp_path):
    chat.send(text="Hello")
    chat.open_tab("Text")
    chat.open_tab("Chat")
    chat.type(text="And")
    chat.press(Keys.ENTER, holding=Keys.SHIFT)
    chat.press("then?", Keys.ENTER)
    chat.wait_for_answer()
    chat.press(Keys.ENTER)  # an empty message is not sent
    turns = [user("Hello"), reply_to(server, [user("Hello")]), user("And\nthen?")]
    assert chat.texts(".turn") == [one["content"] for one in [*turns, reply_to(server, turns)]]
    assert chat.texts(".remark") == ['Cut off at the length limit. For more, raise "max_tokens" in the parameters.'] * 2
    assert "first token after" in chat.one("#time").text
    assert sent_in(chat)["messages"] == turns
    assert all(printed.endswith("data: [DONE]\n\n") for printed in chat.answers_of_its_lines(tmp_path))
    chat.type(text="Draft")
    chat.one("#reset").click()
    assert (chat.texts(".turn"), sent_in(chat)["messages"]) == ([], [user("Draft")])


def test_a_draft_outlives_the_reply_that_it_was_typed_during(chat, gate):
    chat.type(text="Hello")
    chat.one("#send").click()
    chat.until(lambda: any(chat.texts(".assistant")))
    chat.press("Next", Keys.ENTER)
    gate.unlink()
    chat.wait_for_answer()
    assert (chat.value("text"), chat.texts(".user")) == ("Next", ["Hello"])


def test_a_stopped_turn_stays_however_often_stop_is_clicked(chat, server, gate):
    start = reply_to(server, [user("Hello")], max_tokens=3)
    chat.type(text="Hello" + Keys.ENTER)
    chat.until(lambda: chat.texts(".assistant") == [start["content"]])
    ActionChains(chat.browser).click(chat.one("#stop")).pause(0.2).click().perform()
    assert chat.texts("#transcript > *") == ["Hello", start["content"], "Stopped."]
    gate.unlink()
    chat.send(text="Go on")
    turns = [user("Hello"), start, user("Go on")]
    assert chat.texts(".turn") == [one["content"] for one in [*turns, reply_to(server, turns)]]


def test_a_new_chat_ends_the_reply_in_progress(chat, gate):
    chat.type(text="Hello" + Keys.ENTER)
    chat.until(lambda: any(chat.texts(".assistant")))
    chat.one("#reset").click()
    chat.wait_for_answer()
    chat.press("Again")
    assert (chat.all("#transcript > *, #result"), sent_in(chat)["messages"]) == ([], [user("Again")])


def test_a_refused_message_returns_to_its_field(chat, server):
    chat.send(text="Hello", parameters='{"max_tokens": 0}')
    assert chat.one(".error").text.startswith('400: The field "max_tokens" must be')
    assert (chat.value("text"), chat.texts(".turn")) == ("Hello", [])
    chat.send(parameters=json.dumps(GREEDY | {"stream": False}))
    assert chat.texts(".turn") == ["Hello", reply_to(server, [user("Hello")])["content"]]


def test_the_transcript_follows_a_reply_unless_its_reader_has_scrolled_up(chat, folder):
    def hidden():
        box = chat.one("#transcript")
        top, whole, seen = map(box.get_property, ("scrollTop", "scrollHeight", "clientHeight"))
        return top, whole - top - seen

    for _ in range(4):
        chat.send(text="More")
    above, below = hidden()
    assert above > 0 and below < 2
    (folder / "gate").touch()
    try:
        chat.type(text="More" + Keys.ENTER)
        chat.until(lambda: chat.texts(".assistant")[-1])
        chat.one("#transcript").send_keys(Keys.HOME)
        chat.until(lambda: hidden()[0] == 0)
    finally:
        (folder / "gate").unlink()
    chat.wait_for_answer()
    assert hidden()[0] == 0


def test_a_picture_goes_with_one_message(page, server, tmp_path, folder):
    (tmp_path / "notes.txt").write_text("Not a picture, by any means.")
    (tmp_path / "a.png").write_bytes(file_of(picture(size=(400, 400))))
    page.choose("looks").choose_file(tmp_path / "notes.txt")
    page.send(text="What?", parameters=json.dumps(GREEDY))
    assert page.one(".error").text.startswith("notes.txt is not a picture.")
    page.one("#remove").click()
    assert page.value("file") == ""
    page.choose_file(tmp_path / "a.png")
    page.send()
    page.send(text="And?")
    assert page.texts(".user") == ["What?", "And?"]
    assert [one.get_property("naturalWidth") for one in page.all(".turn img")] == [400]
    page.one("#save-body").click()
    sent = json.loads(eventually(lambda: list(folder.glob("body.json")))[0].read_text())
    assert [type(one["content"]) for one in sent["messages"]] == [list, str, str]
    reply = server.client.post("/models/looks/v1/chat/completions", json=sent | {"stream": False}).json()
    assert page.texts(".assistant")[1] == reply["choices"][0]["message"]["content"]
    assert page.one("#curl").text.endswith("--data-binary '@body.json'")


# A server with a key, whose models come and go


@pytest.fixture(scope="module")
def locked(folder):
    store = folder / "store"
    for name in ("one", "two"):
        models.with_script(store / name, f"def load_fn(model_dir): pass\ndef predict_fn(data, model): return '{name}'")
    with Server(None, "--multi-model", "--model-store", store, "--workers", 1, SAGEMAKER_HF_API_KEY=KEY) as server:
        assert [server.client.get(path).status_code for path in ("/", "/page/main.js", "/info")] == [200, 200, 401]
        server.client.headers["Authorization"] = f"Bearer {KEY}"
        server.client.post("/models", json={"model_name": "one", "url": "one"}).raise_for_status()
        yield server


def test_the_page_asks_for_the_key_and_does_not_show_it(browser, locked):
    assert "access-control-allow-origin" not in locked.client.get("/", headers={"Origin": "https://a.example"}).headers
    page = Page(browser, locked.url)
    page.one("#key")
    assert page.one("#status").text.startswith("This server needs its key.")
    page.press("鍵", Keys.ENTER)
    page.shows("#status", "That is not this server's key. Enter the value that SAGEMAKER_HF_API_KEY had")
    page.press(KEY)
    page.one("#unlock button").click()
    page.send(text="Hi")
    assert page.texts("#answer") == ["one"]
    assert "Bearer $SAGEMAKER_HF_API_KEY" in page.one("#curl").text
    assert KEY not in page.one("body").text
    page.one("#info").click()
    first, second = page.until(lambda: len(browser.window_handles) == 2 and browser.window_handles)
    browser.switch_to.window(second)
    try:
        page.shows("pre", '"name": "one"')
    finally:
        browser.close()
        browser.switch_to.window(first)


def test_a_model_that_is_gone_does_not_leave_another_to_answer(browser, locked):
    locked.client.post("/models", json={"model_name": "two", "url": "two"}).raise_for_status()
    page = Page(browser, locked.url)
    page.one("#key").send_keys(KEY, Keys.ENTER)
    page.send(text="Hi")
    locked.client.delete("/models/two").raise_for_status()
    page.one("#model").send_keys(Keys.DOWN)
    page.shows("#status", "There is no model 'two'")
    assert (page.one("#model").get_property("value"), page.all("#send, #result")) == ("two", [])
    page.choose("one")
    assert page.value("text") == "Hi"
