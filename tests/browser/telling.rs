//! What the page tells.

use std::{fs, net::TcpStream};

use breaker_tests::*;
use serde_json::json;

use crate::{
    CONFIG, DATABASE, PAGE, REGISTRY, TOKEN,
    driver::{Browser, ENTER},
    lab,
};

/// Whether the counts in the headings are those of the rows under them.
const COUNTS_AGREE: &str = "(() => {
    const all = (selector) => document.querySelectorAll(selector).length;
    const text = (selector) => document.querySelector(selector).innerText;
    const tripped = `${all('#circuits td .state:not(.closed)')} of ${all('#circuits td .state')} tripped`;
    return text('#tripped') === tripped && (parseInt(text('#down .summary')) || 0) === all('#down li:not(.over)');
})()";

/// The README's picture is this test's `outage-light`.
#[test]
fn an_outage_comes_first_with_why_since_when_and_who_is_hurt_and_has_a_page_of_its_own() {
    let (_servers, lab) = lab();
    let agent = lab.agent_with(CONFIG, Launch::Root, |_| {});
    let browser = Browser::open(&lab, PAGE);
    browser.await_text("#down", &["Nothing is down"]);
    browser.tab_to("Token");
    browser.press(&format!("{TOKEN}{ENTER}"));
    assert_eq!(lab.dial(REGISTRY), Dial::Connected);

    lab.fail(REGISTRY, 3);
    agent.await_address(REGISTRY, "open");
    let job = lab.guarded.join("build-7.service");
    fs::create_dir(&job).unwrap();
    let curl =
        || run(Lab::command_in(&job, "setpriv").args(["--reuid=65534", "curl", "-s", REGISTRY])).0;
    assert_eq!([curl(), curl()], [7; 2]);
    let facts = [
        "pypi: http://pypi.example.com",
        "3 failures in a row",
        "s ago",
        "Next trial",
        "Connections are refused. The proxy uses http://mirror.example.com",
        "curl (user nobody, build-7.service)",
    ];
    browser.await_text("main > section:first-child li", &facts);
    browser.await_text("#callers tr", &["curl pid", "and 1 more", "connect hook", "2 refused"]);
    browser.await_text("#events tr", &[REGISTRY, "open"]);
    browser.await_text("#stops", &["2 stopped"]);
    assert_eq!(browser.evaluate("document.title"), "(1 down) breaker-agent");
    browser.check("outage");

    browser.click_on("#down a");
    browser.await_text(
        "#target",
        &["pypi:http://pypi.example.com", "enforcing", "2 connections refused"],
    );
    let address = browser.evaluate("location.href");
    browser.go("about:blank");
    browser.go(address.as_str().unwrap());
    browser.await_text("#members tr", &[REGISTRY, "open", "3 failures in a row"]);
    browser.await_text("#outcomes tr", &[REGISTRY, "connect"]);
    browser.await_text("#policy tr", &["failure_threshold", "3", "[circuit_breaker]"]);
    browser.await_text("#policy tr", &["success_threshold", "default"]);
    browser.await_text("#timeline", &["1 succeeded", "3 failed", "2 stopped"]);
    assert_contains!(
        browser.evaluate("document.querySelector('.band').ariaLabel"),
        "then open for"
    );
    browser.check("circuit");
    browser.resize(360, 740);
    browser.check("circuit-phone");

    browser.go(&format!("{PAGE}#/circuit/pypy%"));
    browser.await_text("#target", &["did you mean pypi?"]);
    browser.errors();
    browser.go(&format!("{PAGE}#/"));
    browser.await_text("#down", &["1 down"]);
    browser.check("outage-phone");
    assert_eq!(browser.errors(), json!([]));
    drop(agent);
    browser.await_text("#unreachable", &["The agent is unreachable"]);
    browser.check("unreachable");
}

#[test]
fn each_upstream_has_its_own_mode_and_those_that_are_observed_get_a_verdict() {
    let (_servers, lab) = lab();
    let agent =
        lab.agent(&format!("{CONFIG}[circuit_breaker.overrides.postgres]\nenabled = false"));
    let browser = Browser::open(&lab, PAGE);
    browser.await_text("#mode", &["Partly enforcing"]);
    browser.await_text("#circuits .upstream", &["pypi", "enforcing"]);
    browser.await_text("#circuits .upstream", &["postgres", "observing"]);
    lab.fail(DATABASE, 3);
    agent.await_address(DATABASE, "open");
    assert_eq!(lab.dial(DATABASE), Dial::Hung);
    browser.await_text("#down li", &["postgres", "Nothing is stopped"]);
    browser.await_text(
        "#safety",
        &["It is safe to enforce", "none that would have been stopped succeeded"],
    );
    lab.heal(DATABASE);
    assert_eq!(lab.dial(DATABASE), Dial::Connected);
    browser.await_text(
        "#safety",
        &["It is not safe", "2 calls would have been refused, and 1 of them succeeded"],
    );
    browser.check("observing");
}

#[test]
fn counts_and_rows_agree_at_every_moment_and_the_chart_outlasts_a_reload() {
    let (_servers, lab) = lab();
    let agent = lab.agent(CONFIG);
    let browser = Browser::open(&lab, PAGE);
    browser.await_text("#tripped", &["0 of 6 tripped"]);
    browser.evaluate(&format!(
        "window.checks = [], new MutationObserver(() => checks.push({COUNTS_AGREE}))
            .observe(document.body, {{subtree: true, childList: true, characterData: true}})"
    ));
    agent.cli(&["force", "open", "postgres"]);
    assert_eq!([lab.dial(DATABASE), lab.dial(DATABASE)], [Dial::Refused; 2]);
    browser.await_text("#tripped", &["2 of 6 tripped"]);
    agent.reload(&CONFIG.replace("upstreams.postgres", "upstreams.other"));
    agent.cli(&["force", "open", "pypi"]);
    assert_eq!(proxy_get("/").status, 503);
    browser.await_text("#callers tr", &["127.0.0.1", "proxy", "1 refused"]);
    browser.await_text("#stops", &["3 stopped"]);
    assert_eq!(browser.evaluate("checks.length > 2 && checks.every(Boolean)"), true);
}

#[test]
fn a_host_that_xdp_resets_is_among_the_hurt() {
    let lab = Lab::new();
    let client = Host::behind_gateway("inside", 1);
    let agent =
        lab.agent(&Lab::direct(&[DATABASE], "", "[kernel]\ncgroup = 'off'\nxdp = ['inside']"));
    agent.cli(&["force", "open", DATABASE]);
    client.run(|| TcpStream::connect(DATABASE)).unwrap_err();
    Browser::open(&lab, PAGE).await_text("#callers tr", &["10.9.1.2", "XDP", "1 refused"]);
}

#[test]
fn among_five_hundred_upstreams_the_last_one_is_shown_first_when_it_is_down() {
    let lab = Lab::new();
    let upstream =
        |it: u16| format!("[upstreams.u{it:03}]\nendpoints = ['192.0.2.10:{}']\n", 1000 + it);
    let agent = lab.agent(&(Lab::policy("") + &(0..500).map(upstream).collect::<String>()));
    agent.cli(&["force", "open", "u499"]);
    let browser = Browser::open(&lab, PAGE);
    browser.await_text("#down li", &["u499"]);
    browser.click_on("#circuits input");
    browser.press("tripped");
    browser.await_text("#tripped", &["2 of 2 that match tripped"]);
}

#[test]
fn names_reasons_and_process_names_stay_text() {
    const NAME: &str = "a<img src=x onerror=alert(1)><b>";
    let lab = Lab::new();
    let config = Lab::policy("") + &format!("[upstreams.'{NAME}']\nendpoints = ['{DATABASE}']\n");
    let agent = lab.agent_with(&config, Launch::Root, |_| {});
    agent.cli(&["force", "open", NAME, "--reason", "<b>why</b>"]);
    sh(&format!("ln -s $(command -v curl) {:?}", lab.path("<b>curl")));
    run(lab.guarded(lab.path("<b>curl")).arg(DATABASE));
    agent.rewrite("'<b>' = [");
    let browser = Browser::open(&lab, PAGE);
    browser.await_text("#circuits tr", &[NAME]);
    browser.await_text("#holds", &["<b>why</b>"]);
    browser.await_text("#callers", &["<b>curl"]);
    browser.await_text("#config-error", &["the last good one runs on"]);
    assert_eq!(browser.evaluate("document.querySelectorAll('img, b, button').length"), 0);
    browser.click_on("#circuits a");
    browser.await_text("#target", &[NAME]);
    assert_eq!(browser.evaluate("document.querySelectorAll('img, b').length"), 0);
    assert_eq!(browser.errors(), json!([]));
}
