"""Headless Chromium, driven over a pipe with the DevTools protocol."""

import base64
import json
import os
import shutil
import subprocess
from contextlib import contextmanager

from support import require

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--hide-scrollbars", "--remote-debugging-pipe"),
)


@contextmanager
def chromium(profile):
    program = require(shutil.which("chromium") or shutil.which("chromium-browser"), "chromium")
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    # Chromium reads commands from descriptor 3 and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *FLAGS, *as_root]
    command += [f"--user-data-dir={profile}", "about:blank"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        browser = Browser(process)
        try:
            yield browser
            browser.call("Browser.close")
            process.wait(60)
        finally:
            process.kill()


class Browser:
    """Shows one page at a time. `errors` and `requests` are that page's."""

    def __init__(self, process):
        self._process, self._unread, self._calls, self._session = process, b"", 0, None
        self._events, self._target = [], None

    def open(self, path, width=1280, theme="light"):
        """A narrow page is shown as on a phone, with a touch screen."""
        self._session = None
        if self._target:
            self.call("Target.closeTarget", targetId=self._target)
        self._target = target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = self.call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        for domain in "Page", "Runtime", "Log", "Network":
            self.call(f"{domain}.enable")
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False
        )
        self.call("Emulation.setTouchEmulationEnabled", enabled=width < 600)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": theme}])
        self._events, self._url = [], path.as_uri()
        self.call("Page.navigate", url=self._url)
        while not self._seen("Page.loadEventFired"):
            self._receive()
        self.next_frame()

    def next_frame(self):
        self.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

    def texts(self, selector):
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(e => e.checkVisibility()).map(e => e.textContent.trim())")

    def point(self, selector, across=0.5, down=0.5, text=None):
        """Where a point of the element is on the screen, after scrolling to it."""
        return self.evaluate(f"""(() => {{
            const found = [...document.querySelectorAll({json.dumps(selector)})]
                .find(e => [null, e.textContent.trim()].includes({json.dumps(text)}));
            found.scrollIntoView({{block: "center"}});
            const box = found.getBoundingClientRect();
            return {{x: box.left + {across} * box.width, y: box.top + {down} * box.height}};
        }})()""")

    def click(self, selector, text=None):
        point = self.point(selector, text=text)
        for kind in "mousePressed", "mouseReleased":
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **point)
        self.next_frame()

    def type(self, selector, text):
        self.click(selector)
        self.evaluate("document.activeElement.select()")
        self.call("Input.insertText", text=text)
        self.next_frame()

    def tap(self, selector):
        for kind, points in ("touchStart", [self.point(selector)]), ("touchEnd", []):
            self.call("Input.dispatchTouchEvent", type=kind, touchPoints=points)
        self.next_frame()

    def hover(self, selector, across, down):
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **self.point(selector, across, down))
        self.next_frame()

    def drag(self, selector, start, end, touch=False):
        """From one point of the element to another, with the mouse or with a finger."""
        first, last = (self.point(selector, *shares) for shares in (start, end))
        path = [
            {axis: first[axis] + (last[axis] - first[axis]) * step / 4 for axis in "xy"} for step in range(5)
        ]
        for place, point in enumerate([*path, last]):
            stage = (place > 0) + (place == len(path))
            if touch:
                kind = ("touchStart", "touchMove", "touchEnd")[stage]
                self.call("Input.dispatchTouchEvent", type=kind, touchPoints=[point][: 2 - stage])
            else:
                kind = ("mousePressed", "mouseMoved", "mouseReleased")[stage]
                self.call("Input.dispatchMouseEvent", type=kind, button="left", buttons=1, **point)
        self.next_frame()

    def evaluate(self, script):
        answer = self.call("Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def screenshot(self):
        size = self.call("Page.getLayoutMetrics")["cssContentSize"]
        shot = self.call("Page.captureScreenshot", captureBeyondViewport=True, clip=size | {"scale": 1})
        return base64.b64decode(shot["data"])

    @property
    def errors(self):
        return [
            *self._seen("Runtime.exceptionThrown"),
            *(call for call in self._seen("Runtime.consoleAPICalled") if call["type"] == "error"),
            *(line for line in self._seen("Log.entryAdded") if line["entry"]["level"] == "error"),
        ]

    @property
    def requests(self):
        """For anything but the page itself and data that it holds."""
        urls = [event["request"]["url"] for event in self._seen("Network.requestWillBeSent")]
        return [url for url in urls if url != self._url and not url.startswith(("data:", "blob:"))]

    def call(self, method, **params):
        self._calls += 1
        session = {"sessionId": self._session} if self._session and not method.startswith("Browser") else {}
        request = {"id": self._calls, "method": method, "params": params, **session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != self._calls:
            pass
        assert "error" not in message, message
        return message["result"]

    def _seen(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1(2**20)
            assert more, "Chromium ended"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        if message.get("sessionId") == self._session:
            self._events.append(message)
        return message
