//! What is no longer true is not shown as if it were.

use breaker_tests::*;
use nix::sys::signal::Signal;

use crate::{
    CONFIG, DATABASE, PAGE,
    controls::{confirm, unlocked},
    driver::{Browser, ENTER},
    lab,
};

#[test]
fn while_the_agent_drains_it_is_not_said_to_refuse() {
    let (_servers, lab) = lab();
    let agent = lab.agent_with(CONFIG, Launch::Usual, |it| _ = it.args(["--shutdown-delay", "60"]));
    agent.cli(&["force", "open", "postgres"]);
    let browser = Browser::open(&lab, PAGE);
    browser.await_text("#down li", &["Connections are refused"]);
    agent.process.signal(Signal::SIGTERM);
    browser.await_text("#mode", &["Not guarding"]);
    browser.await_text("#down li", &["Nothing is stopped"]);
    browser.await_text("#problems", &["the agent is stopping"]);
    assert_eq!(lab.dial(DATABASE), Dial::Connected);
}

#[test]
fn the_answer_to_a_pause_goes_with_the_pause() {
    let (_servers, lab) = lab();
    let agent = lab.agent(CONFIG);
    let browser = unlocked(&lab);
    browser.tab_to("Pause…");
    browser.press(ENTER);
    confirm(&browser, "Pause everything");
    browser.await_text("header", &["Paused", "nothing is refused"]);
    agent.cli(&["resume"]);
    browser.await_text("#mode", &["Enforcing"]);
    assert_eq!(browser.text("#message"), "");
}

#[test]
fn a_half_open_card_says_that_the_next_request_gets_through_and_keeps_its_beginning() {
    let (lab, server) = (Lab::new(), Server::start("192.0.2.10:80"));
    let agent = lab.agent(&Lab::proxied(&[&server.url], "", ""));
    let browser = Browser::open(&lab, PAGE);
    server.answer(500);
    assert_eq!([(); 4].map(|()| proxy_get("/").status), [500, 500, 500, 503]);
    let since = agent.status()["down"][0]["since"].take();
    let trial = ["half-open", "lets the next request through", "127.0.0.1 (proxy)"];
    browser.await_text("#down li", &trial);
    agent.cli(&["force", "open", "web"]);
    browser.await_text("#down li", &["The proxy answers 503", "127.0.0.1 (proxy)"]);
    assert_eq!(agent.status()["down"][0]["since"], since);
}

#[test]
fn banners_stay_in_view_and_a_tab_that_has_slept_marks_what_it_shows_as_old() {
    const IN_VIEW: &str =
        "(scrollTo(0, 9999), ((box) => scrollY > 0 && box.top >= 0 && box.top < innerHeight / 2)
        (document.querySelector('#banners').getBoundingClientRect()))";
    let (_servers, lab) = lab();
    let agent = lab.agent(CONFIG);
    agent.rewrite("[broken");
    let browser = Browser::open(&lab, PAGE);
    browser.await_text("#config-error", &[]);
    for width in [1360, 360] {
        browser.resize(width, 500);
        assert_eq!(browser.evaluate(IN_VIEW), true, "at {width} pixels");
    }
    browser.check("banner-phone");

    browser.evaluate("Object.defineProperty(document, 'hidden', {value: true}) && null");
    agent.cli(&["force", "open", "postgres"]);
    until("the title changes", || browser.evaluate("document.title") == "(1 down) breaker-agent");
    // The clock jumps as it does over a sleep, and the page is looked at before any answer can come.
    let woken = "(Date.now = ((now) => () => now() + 60000)(Date.now), document.dispatchEvent(new Event('visibilitychange')),
        ['#mode', '#old'].map((it) => document.querySelector(it).innerText).join())";
    assert_contains!(browser.evaluate(woken), "Unknown,What follows is from");
    browser.await_text("#mode", &["Enforcing"]);

    agent.process.signal(Signal::SIGSTOP);
    browser.await_text("#unreachable", &["frozen agent refuses nothing"]);
    assert_eq!(browser.evaluate("document.title"), "(unreachable) breaker-agent");
}

#[test]
fn the_timeline_keeps_an_outage_whose_events_have_been_pushed_out() {
    let lab = Lab::new();
    let crowd: Vec<_> = (1_000..1_600).map(|port| format!("192.0.2.10:{port}")).collect();
    let tables = format!("[upstreams.zoo]\nendpoints = {crowd:?}");
    let agent = lab.agent(&Lab::direct(&[DATABASE], "", &tables));
    for target in ["web", "zoo"] {
        agent.cli(&["force", "open", target]);
        agent.cli(&["reset", target]);
    }
    assert!(!agent.cli(&["events"]).contains(DATABASE));
    let browser = Browser::open(&lab, PAGE);
    browser.await_text("#circuits .endpoint", &[DATABASE]);
    let label = browser.evaluate("document.querySelector('.band').ariaLabel");
    assert_contains!(label, "then open for");
}
