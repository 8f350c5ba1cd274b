//! What the page tells.

use std::{fs, net::TcpStream};

use breaker_tests::*;
use serde_json::json;

use crate::{
    CONFIG, DATABASE, PAGE, REGISTRY, TOKEN,
    driver::{Browser, ENTER},
    lab,
};

/// Whether the counts in the header and the heading are those of the cards under them.
const COUNTS_AGREE: &str = "['#count', '#down .summary'].every((selector) =>
    (parseInt(document.querySelector(selector).innerText) || 0) === document.querySelectorAll('#down li:not(.over)').length)";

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
    browser.await_text("#down li", &["Since", "Connections are refused"]);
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
    browser.await_text("#safety", &["There is no verdict yet", "0 calls and 0 outages"]);
    lab.fail(DATABASE, 3);
    agent.await_address(DATABASE, "open");
    assert_eq!(lab.dial(DATABASE), Dial::Hung);
    browser.await_text("#down li", &["postgres", "Nothing is stopped"]);
    browser.await_text(
        "#safety",
        &["It is safe to enforce", "would have saved", "4 calls and 1 outage"],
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
    browser.await_text("#down", &["Nothing is down"]);
    browser.evaluate(&format!(
        "window.checks = [], new MutationObserver(() => checks.push({COUNTS_AGREE}))
            .observe(document.body, {{subtree: true, childList: true, characterData: true}})"
    ));
    agent.cli(&["force", "open", "postgres"]);
    assert_eq!([lab.dial(DATABASE), lab.dial(DATABASE)], [Dial::Refused; 2]);
    browser.await_text("#count", &["1 down"]);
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
    let browser = Browser::open(&lab, PAGE);
    browser.await_text("#callers tr", &["10.9.1.2", "XDP", "1 refused"]);
    browser.await_text("#down li", &[DATABASE, "Connections are refused", "10.9.1.2"]);
}

#[test]
fn five_hundred_upstreams_load_over_a_slow_link_and_the_filter_finds_the_one_that_is_down() {
    let lab = Lab::new();
    let upstream =
        |it: u16| format!("[upstreams.u{it:03}]\nendpoints = ['192.0.2.10:{}']\n", 1000 + it);
    let agent = lab.agent(&(Lab::policy("") + &(0..500).map(upstream).collect::<String>()));
    agent.cli(&["force", "open", "u499"]);
    let browser = Browser::open(&lab, "about:blank");
    browser.throttle(700);
    browser.go(PAGE);
    browser.await_text("#down li", &["u499"]);
    browser.await_text("#circuits", &["u000", "There are 460 more"]);
    assert_eq!(browser.text("#banners"), "");
    let size = get(Agent::ADMIN, "/api/overview").text().len();
    assert!(size < 50_000, "{size} bytes");
    browser.click_on("#circuits input");
    for (word, found) in [("down", "u499"), ("u123", "u123"), ("open", "u499")] {
        browser.evaluate("document.activeElement.select()");
        browser.press(word);
        browser.await_text("#circuits tbody tr:first-child", &[found]);
        assert_eq!(browser.evaluate("document.querySelectorAll('#circuits tbody tr').length"), 3);
    }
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
    browser.await_text("#events tr", &["is forced open", "(by ", "<b>why</b>"]);
    assert_eq!(browser.evaluate("document.querySelectorAll('img, b').length"), 0);
    assert_eq!(browser.errors(), json!([]));
}

#[test]
fn steering_and_a_long_wait_are_shown() {
    const SILENT: &str = "192.0.2.13:80";
    let (_servers, lab) = lab();
    Answering::Never.serve(SILENT);
    let config = CONFIG.replace("fallback =", "steer = true\nfallback =");
    let agent = lab.agent_with(&format!("{config}[kernel]\ndiscover = true"), Launch::Root, |_| {});
    let client = Process::quiet(lab.guarded("curl").arg(SILENT));
    agent.cli(&["force", "open", REGISTRY]);
    assert_eq!(lab.dial(REGISTRY), Dial::Connected);
    let browser = Browser::open(&lab, PAGE);
    browser.await_text("#down li", &["pypi", "Connections are steered to 192.0.2.11:80"]);
    browser.await_text("#callers tr", &[REGISTRY, "1 steered"]);
    let program = format!("curl pid {}", client.id());
    browser.await_text("#waits tr", &[&program, SILENT, "acknowledged, and not answered"]);
    browser.check("waits");
    drop(client);
    until("the wait is gone", || browser.text("#waits").is_empty());
}
