"""The page at GET /, in headless Chromium, used as a person would: by keys and clicks, and never by script."""

import os
import shutil
import subprocess
import sys

from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys

from tests.support.servers import eventually


def chromium(downloads):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or shutil.which("chromium-browser") or ""
    quiet = "disable-background-networking disable-component-update disable-sync disable-quic no-first-run"
    flags = ["headless", "disable-gpu", "window-size=1000,1100", *quiet.split()]
    for flag in [*flags, *(["no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(f"--{flag}")
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    # With a driver named, Selenium neither downloads one nor reports its use.
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


class Page:
    def __init__(self, browser, url):
        self.browser = browser
        browser.get(url)

    def until(self, condition):
        def holds():
            try:
                return condition()
            except StaleElementReferenceException:
                return False

        return eventually(holds, 30)

    def all(self, selector):
        """Those that a person can see."""
        return [one for one in self.browser.find_elements("css selector", selector) if one.is_displayed()]

    def one(self, selector):
        return self.until(lambda: self.all(selector))[0]

    def texts(self, selector):
        return [one.get_property("textContent") for one in self.all(selector)]

    def shows(self, selector, text):
        return self.until(lambda: any(text in one for one in self.texts(selector)))

    def value(self, name):
        return self.one(f"[name={name}]").get_property("value")

    def press(self, *keys, holding=None):
        """Keys go to whatever has the focus."""
        actions = ActionChains(self.browser, duration=0)
        if holding:
            actions.key_down(holding).send_keys(*keys).key_up(holding).perform()
        else:
            actions.send_keys(*keys).perform()

    def type(self, **fields):
        for name, text in fields.items():
            field = self.one(f"[name={name}]")
            field.click()
            self.press("a", holding=Keys.CONTROL)
            self.press(Keys.DELETE, text)

    def choose_file(self, path):
        self.one("[name=file]").send_keys(str(path))  # the driver's way through the system's dialog

    def choose(self, name):
        self.one("#model").click()
        self.one(f"#model [value='{name}']").click()
        self.until(lambda: self.one("#title").text.endswith(name))
        return self

    def open_tab(self, name):
        self.until(lambda: [one for one in self.all("#modes button") if one.text == name])[0].click()

    def wait_for_answer(self):
        self.until(lambda: self.one("#send").is_enabled())

    def send(self, **fields):
        self.type(**fields)
        self.one("#send").click()
        self.wait_for_answer()

    def answers_of_its_lines(self, folder):
        commands = [["bash", "-c", *self.texts("#curl")], [sys.executable, "-c", *self.texts("#boto3")]]
        return [subprocess.run(one, cwd=folder, capture_output=True, text=True, check=True).stdout for one in commands]
