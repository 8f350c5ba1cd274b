//! Headless Chromium, through the few WebDriver commands that the tests use.

use std::{fs, path::Path, process::Stdio};

use base64::{Engine, prelude::BASE64_STANDARD};
use breaker_tests::{Http, Lab, Process, until, variable};
use serde_json::{Value, json};

const DRIVER: &str = "127.0.0.1:9515";
pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";

/// The lab ends the browser, which is in its cgroup.
pub struct Browser {
    session: String,
    _driver: Process,
}

#[track_caller]
fn post(path: &str, body: &Value) -> Value {
    let reply = Http::connect(DRIVER).request("POST", path, &[], &body.to_string());
    assert_eq!(reply.status, 200, "{path}: {}", reply.text());
    reply.json()["value"].take()
}

impl Browser {
    pub fn open(lab: &Lab, url: &str) -> Self {
        let mut command = Lab::command_in(&lab.cgroup, "chromedriver");
        command.arg("--port=9515").env("HOME", lab.path("")).env("TMPDIR", lab.path(""));
        let driver = Process::serve(command.stdout(Stdio::null()), DRIVER);
        // A lab always runs as root, where Chromium starts only without its sandbox.
        let flags = "--headless --no-sandbox --disable-gpu --disable-dev-shm-usage --no-first-run \
                     --disable-background-networking --disable-component-update --no-proxy-server";
        let options = json!({"goog:chromeOptions": {"args": flags.split_whitespace().collect::<Vec<_>>()}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let session = post("/session", &json!({"capabilities": {"alwaysMatch": options}}));
        let browser =
            Self { session: session["sessionId"].as_str().unwrap().into(), _driver: driver };
        browser.resize(1360, 900);
        browser.go(url);
        browser
    }

    pub fn go(&self, url: &str) {
        self.command("url", json!({"url": url}));
    }

    /// Slows the link to the agent down to so many kilobits a second.
    pub fn throttle(&self, kilobits: u32) {
        let rate = kilobits * 1_000 / 8;
        let link = json!({"offline": false, "latency": 50, "downloadThroughput": rate, "uploadThroughput": rate});
        self.devtools("Network.enable", json!({}));
        self.devtools("Network.emulateNetworkConditions", link);
    }

    pub fn resize(&self, width: u32, height: u32) {
        let metrics =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", metrics);
    }

    #[track_caller]
    fn command(&self, name: &str, body: Value) -> Value {
        post(&format!("/session/{}/{name}", self.session), &body)
    }

    fn devtools(&self, method: &str, parameters: Value) -> Value {
        self.command("goog/cdp/execute", json!({"cmd": method, "params": parameters}))
    }

    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.command("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// Waits until some visible element that `selector` finds has all of `parts` in its text.
    #[track_caller]
    pub fn await_text(&self, selector: &str, parts: &[&str]) {
        let found = format!(
            "[...document.querySelectorAll({selector:?})].some((e) => e.checkVisibility() && {parts:?}.every((p) => e.innerText.includes(p)))"
        );
        until(&format!("{selector} shows {parts:?}"), || self.evaluate(&found) == true);
    }

    pub fn text(&self, selector: &str) -> String {
        self.evaluate(&format!("document.querySelector({selector:?})?.innerText ?? ''"))
            .as_str()
            .unwrap()
            .into()
    }

    /// Moves the pointer onto the first element that `selector` finds, and returns where that is.
    #[track_caller]
    pub fn point_at(&self, selector: &str) -> Value {
        self.await_text(selector, &[]);
        self.evaluate(&format!(
            "document.querySelector({selector:?}).scrollIntoView({{block: 'nearest'}})"
        ));
        let middle = self.middle_of(selector);
        self.pointer(json!([{"type": "pointerMove", "x": middle[0], "y": middle[1]}]));
        middle
    }

    pub fn middle_of(&self, selector: &str) -> Value {
        let middle = "((box) => [box.x + box.width / 2, box.y + box.height / 2].map(Math.round))";
        self.evaluate(&format!(
            "{middle}(document.querySelector({selector:?}).getBoundingClientRect())"
        ))
    }

    /// Wherever the pointer is.
    pub fn click(&self) {
        self.pointer(
            json!([{"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]),
        );
    }

    #[track_caller]
    pub fn click_on(&self, selector: &str) {
        self.point_at(selector);
        self.click();
    }

    fn pointer(&self, actions: Value) {
        self.command(
            "actions",
            json!({"actions": [{"type": "pointer", "id": "mouse", "actions": actions}]}),
        );
    }

    /// Has axe look at the page as it is now, in light and in dark, and takes a picture of each.
    #[track_caller]
    pub fn check(&self, name: &str) {
        let axe = fs::read_to_string(variable("AXE")).unwrap();
        self.devtools("Runtime.evaluate", json!({"expression": axe}));
        for scheme in ["dark", "light"] {
            self.set_scheme(scheme);
            self.screenshot(&format!("{name}-{scheme}"));
            let found = self.evaluate(
                "axe.run({preload: false}).then((it) => [it.passes.length, it.violations.map((it) => [it.id, it.nodes[0].html, it.nodes[0].failureSummary])])",
            );
            assert!(
                found[0].as_u64() > Some(10) && found[1] == json!([]),
                "{name}, {scheme}: {found:#}"
            );
        }
        let overflowing = "[...document.querySelectorAll('body *:not(thead *, rect)')]
            .filter((e) => e.getBoundingClientRect().right > document.documentElement.clientWidth + 1).map((e) => e.outerHTML.slice(0, 99))";
        assert_eq!(self.evaluate(overflowing), json!([]), "{name} is wider than the window");
    }

    pub fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        self.command("actions", json!({"actions": [{"type": "key", "id": "keys", "actions": strokes.collect::<Vec<_>>()}]}));
    }

    /// What has the keyboard's focus, by the name that a screen reader gives it.
    pub fn focused(&self) -> Value {
        self.evaluate(
            "((e) => e.ariaLabel ?? (e.labels?.[0] ?? e).innerText)(document.activeElement)",
        )
    }

    #[track_caller]
    pub fn tab_to(&self, name: &str) {
        until(&format!("Tab reaches {name:?}"), || {
            self.focused() == name || {
                self.press(TAB);
                false
            }
        });
    }

    pub fn set_scheme(&self, scheme: &str) {
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
    }

    fn screenshot(&self, name: &str) {
        let picture = self.devtools("Page.captureScreenshot", json!({}));
        let path = Path::new(&variable("SCREENSHOTS")).join(name).with_extension("png");
        fs::write(path, BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap())
            .unwrap();
    }

    /// Exceptions, failed loads and breaches of the content security policy, since the last call.
    pub fn errors(&self) -> Value {
        self.command("se/log", json!({"type": "browser"}))
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.screenshot("failure");
            eprintln!("--- the page:\n{}\n{}", self.text("body"), self.errors());
        }
    }
}
