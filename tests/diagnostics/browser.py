"""Headless Chromium, driven through the DevTools protocol on a pair of pipes."""

import base64
import contextlib
import itertools
import json
import os
import shutil
import subprocess
import tempfile

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])),
    None,
)
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]
KEYS = {"Tab": 9, "Enter": 13, " ": 32, "End": 35, "Home": 36}
KEYS |= {"ArrowUp": 38, "ArrowDown": 40}
TYPED = {"Enter": "\r", " ": " "}


@contextlib.contextmanager
def browser(width=1280, height=1000):
    # Chromium reads from descriptor 3 and writes to 4.
    shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
        subprocess.Popen(
            [*shell, CHROMIUM, *FLAGS, f"--user-data-dir={profile}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as process,
    ):
        try:
            yield Tab(process, width, height)
        finally:
            process.terminate()


class Tab:
    def __init__(self, process, width, height):
        self.process, self.numbers = process, itertools.count(1)
        self.unread, self.session = b"", {}
        #: What went to the console as an error, and every address that was fetched.
        self.errors, self.requests = [], []
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.resize(width, height)

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1}
        self.call("Emulation.setDeviceMetricsOverride", mobile=False, **size)

    def call(self, method, **params):
        number = next(self.numbers)
        request = {"id": number, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while (message := self._read()).get("id") != number:
            self._note(message.get("method"), message.get("params"))
        assert "error" not in message, message
        return message["result"]

    def evaluate(self, script):
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def mouse(self, x, y, *events):
        for event in ("mouseMoved", *events):
            buttons = (
                {} if event == "mouseMoved" else {"button": "left", "clickCount": 1}
            )
            self.call("Input.dispatchMouseEvent", type=event, x=x, y=y, **buttons)

    def press(self, *keys):
        """Keys by their names in `KEYS`, each perhaps after ``Shift+``."""
        for name in keys:
            shift, _, key = name.rpartition("+")
            event = {"key": key, "windowsVirtualKeyCode": KEYS[key]}
            event |= {"modifiers": 8 * bool(shift), "text": TYPED.get(key, "")}
            for kind in ("keyDown", "keyUp"):
                self.call("Input.dispatchKeyEvent", type=kind, **event)

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def _read(self):
        while b"\0" not in self.unread:
            more = self.process.stdout.read1(1 << 20)
            assert more, "Chromium has exited"
            self.unread += more
        message, _, self.unread = self.unread.partition(b"\0")
        return json.loads(message)

    def _note(self, event, details):
        if event == "Network.requestWillBeSent":
            self.requests.append(details["request"]["url"])
        elif (
            event == "Runtime.exceptionThrown"
            or (event == "Runtime.consoleAPICalled" and details["type"] == "error")
            or (event == "Log.entryAdded" and details["entry"]["level"] == "error")
        ):
            self.errors.append(details)
