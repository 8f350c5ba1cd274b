//! Headless Chromium, through the few WebDriver commands that the tests use.

use std::{fs, path::Path, process::Stdio};

use base64::{Engine, prelude::BASE64_STANDARD};
use breaker_tests::{Http, Lab, Process, until, variable};
use serde_json::{Value, json};

const DRIVER: &str = "127.0.0.1:9515";
pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";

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
        browser.devtools(
            "Emulation.setDeviceMetricsOverride",
            json!({"width": 1360, "height": 860, "deviceScaleFactor": 1, "mobile": false}),
        );
        browser.command("url", json!({"url": url}));
        browser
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

    pub fn screenshot(&self, name: &str) {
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
