//! The dashboard, in a real browser. The screenshots go to `target/screenshots`.

mod driver;

use breaker_tests::*;
use driver::{Browser, ENTER};
use serde_json::json;

const PAGE: &str = "http://127.0.0.1:9464/";
const REGISTRY: &str = "192.0.2.10:80";
const DATABASE: &str = "192.0.2.12:5432";
const TOKEN: &str = "0123456789abcdef";
const CONFIG: &str = r#"
[circuit_breaker]
enabled = true
failure_threshold = 3
reset_timeout = 12
[upstreams.pypi]
listen = "127.0.0.1:4000"
endpoints = ["http://pypi.example.com"]
fallback = ["http://mirror.example.com"]
[upstreams.postgres]
endpoints = ["db.example.com:5432"]
[admin]
token_file = "token"
"#;

#[test]
fn it_shows_a_trip_a_force_and_a_recovery_and_works_by_keyboard() {
    let lab = Lab::new();
    lab.write(
        "hosts",
        "127.0.0.1 localhost\n192.0.2.10 pypi.example.com\n192.0.2.11 mirror.example.com\n192.0.2.12 db.example.com\n",
    );
    lab.write("token", TOKEN);
    let _servers = [REGISTRY, "192.0.2.11:80", DATABASE].map(Server::start);
    let agent = lab.agent(CONFIG);
    let browser = Browser::open(&lab, PAGE);
    browser.await_text("#mode", &["Enforcing"]);
    browser.await_text("#circuits tr", &["http://pypi.example.com", "closed"]);

    browser.tab_to("Token");
    browser.press(&format!("{TOKEN}{ENTER}"));
    lab.fail(REGISTRY, 3);
    browser.await_text("#circuits tr", &[REGISTRY, "open", "3 failures in a row"]);
    browser.await_text("#circuits tr", &["http://mirror.example.com", "fallback, in use"]);
    browser.await_text("#events tr", &[REGISTRY, "open"]);
    let countdown = || {
        browser
            .evaluate(
                "parseInt(document.querySelector('.address .open').parentNode.cells[3].innerText)",
            )
            .as_u64()
            .unwrap()
    };
    let first = countdown();
    until("it counts down, and the chart shows refusals", || {
        lab.dial(REGISTRY) == Dial::Refused
            && countdown() < first
            && browser.evaluate("[...document.querySelectorAll('#refusals .stopped')].some((bar) => bar.offsetHeight > 0)") == true
    });
    let background = || browser.evaluate("getComputedStyle(document.body).backgroundColor");
    let light = background();
    browser.screenshot("tripped-light");
    browser.set_scheme("dark");
    assert_ne!(background(), light);
    browser.screenshot("tripped-dark");

    browser.tab_to("Force open postgres");
    browser.press(ENTER);
    browser.await_text("#circuits tr", &["db.example.com:5432", "open, forced"]);
    assert_eq!(lab.dial(DATABASE), Dial::Refused);
    assert_eq!(browser.focused(), "Force open postgres", "the focus follows a row that moves");
    browser.screenshot("forced");
    browser.tab_to("Pause");
    browser.press(ENTER);
    browser.await_text("#mode", &["Paused"]);
    assert_eq!(lab.dial(DATABASE), Dial::Connected);
    browser.press(ENTER);
    browser.await_text("#mode", &["Enforcing"]);
    browser.tab_to("Reset postgres");
    browser.press(ENTER);
    browser.await_text("#circuits tr", &["db.example.com:5432", "● closed"]);

    lab.heal(REGISTRY);
    until("the trial passes", || lab.dial(REGISTRY) == Dial::Connected);
    browser.await_text("#summary", &["0 of 6 tripped"]);
    let timeline = browser.evaluate("document.querySelectorAll('.timeline')[3].ariaLabel");
    assert!(
        timeline
            .as_str()
            .is_some_and(|words| words.contains("then open") && words.contains("then closed")),
        "{timeline}"
    );
    assert_eq!(browser.errors(), json!([]));

    drop(agent);
    browser.await_text("#unreachable", &["The agent is unreachable"]);
    browser.screenshot("unreachable");
    let _agent = lab.agent(CONFIG);
    until("it is back", || {
        browser.evaluate("document.querySelector('#unreachable').hidden") == true
    });
}

#[test]
fn markup_stays_text_and_control_needs_the_right_token() {
    const NAME: &str = "a<img src=x onerror=alert(1)><b>";
    let lab = Lab::new();
    lab.write("token", TOKEN);
    let config = format!("[upstreams.'{NAME}']\nendpoints = ['{DATABASE}']\n");
    let agent = lab.agent(&config);
    agent.cli(&["force", "open", NAME]);
    agent.rewrite("'<b>' = [");
    let browser = Browser::open(&lab, PAGE);
    browser.await_text("#circuits tr", &[NAME]);
    browser.await_text("#events tr", &[NAME]);
    browser.await_text("#config-error", &["the last good one runs on"]);
    browser.await_text("#mode", &["Observing"]);
    assert_eq!(browser.evaluate("document.querySelectorAll('img, b').length"), 0);
    assert_eq!(
        browser
            .evaluate("[...document.querySelectorAll('button')].some((e) => e.checkVisibility())"),
        false
    );
    browser.screenshot("markup");

    agent.reload(&format!("{config}[admin]\ntoken_file = 'token'"));
    browser.tab_to("Token");
    browser.press(&format!("wrong{ENTER}{ENTER}"));
    browser.await_text("#message", &["That token is wrong"]);
    assert_eq!(agent.status()["paused"], false);
}
