//! What the page does, and what it must not do by mistake.

use breaker_tests::*;
use serde_json::{Value, json};

use crate::{
    CONFIG, DATABASE, PAGE, REGISTRY, TOKEN,
    driver::{Browser, ENTER, ESCAPE},
    lab,
};

pub fn unlocked(lab: &Lab) -> Browser {
    let browser = Browser::open(lab, PAGE);
    browser.tab_to("Token");
    browser.press(&format!("{TOKEN}{ENTER}"));
    browser.await_text("#message", &["unlocked"]);
    browser
}

/// By keyboard alone, in the open dialog.
pub fn confirm(browser: &Browser, words: &str) {
    browser.tab_to(words);
    browser.press(ENTER);
}

#[track_caller]
fn assert_near(a: Value, b: &Value) {
    let distance = |axis: usize| (a[axis].as_i64().unwrap() - b[axis].as_i64().unwrap()).abs();
    assert!(distance(0) <= 1 && distance(1) <= 1, "it has moved from {b} to {a}");
}

#[test]
fn nothing_moves_under_the_pointer_while_other_circuits_change() {
    const BUTTON: &str = "[aria-label='Control postgres']";
    let (_servers, lab) = lab();
    let agent = lab.agent(CONFIG);
    let browser = unlocked(&lab);
    let aim = browser.point_at(BUTTON);
    agent.cli(&["force", "open", "pypi"]);
    browser.await_text("#down", &["2 down"]);
    assert_near(browser.middle_of(BUTTON), &aim);

    // Now the page shrinks above the pointer, and cannot be scrolled up to make up for it.
    browser.evaluate("scrollTo(0, 0)");
    let aim = browser.point_at(BUTTON);
    agent.cli(&["reset", "pypi"]);
    browser.await_text("#down", &["Nothing is down"]);
    assert_near(browser.middle_of(BUTTON), &aim);
    browser.click();
    browser.click_on("dialog input[type=radio]");
    browser.await_text(
        "dialog",
        &["Control postgres", "requests to postgres will be stopped", "Force postgres open"],
    );
    assert_eq!(agent.status()["holds"], json!([]), "nothing happens before it is confirmed");
    browser.click_on("dialog .confirm");
    browser.await_text("#holds", &["postgres is forced open"]);
    assert_eq!([lab.dial(DATABASE), lab.dial(REGISTRY)], [Dial::Refused, Dial::Connected]);
}

#[test]
fn an_outage_that_ends_under_the_focus_keeps_its_place() {
    const NAME: &str = "Control postgres: db.example.com:5432";
    let (_servers, lab) = lab();
    let agent = lab.agent(CONFIG);
    agent.cli(&["force", "open", "postgres"]);
    agent.cli(&["force", "open", "pypi"]);
    let browser = unlocked(&lab);
    browser.tab_to(NAME);
    let place = browser.middle_of(":focus");
    agent.cli(&["reset", "postgres"]);
    browser.await_text("#down li", &["postgres", "over"]);
    assert_eq!(browser.focused(), NAME);
    assert_near(browser.middle_of(":focus"), &place);
}

#[test]
fn enter_twice_takes_only_the_token_and_confirms_nothing() {
    let (_servers, lab) = lab();
    let agent = lab.agent(CONFIG);
    let browser = Browser::open(&lab, PAGE);
    browser.tab_to("Token");
    browser.press(&format!("wrong{ENTER}{ENTER}"));
    browser.await_text("#unlock", &["That token is wrong."]);
    browser.check("wrong-token");
    browser.evaluate("document.activeElement.select()");
    browser.press(&format!("{TOKEN}{ENTER}{ENTER}"));
    browser.await_text("#message", &["unlocked"]);
    browser.press(ENTER);
    assert_eq!(browser.text("dialog"), "");

    browser.tab_to("Pause…");
    browser.press(ENTER);
    browser.await_text("dialog", &["Pause everything"]);
    browser.press(ENTER);
    until("the dialog has closed", || browser.text("dialog").is_empty());
    assert_eq!((browser.focused(), agent.status()["holds"].take()), (json!("Pause…"), json!([])));
}

#[test]
fn a_force_takes_a_duration_and_a_reason_on_a_phone_and_shows_the_time_left() {
    let (_servers, lab) = lab();
    let agent = lab.agent(CONFIG);
    let browser = unlocked(&lab);
    browser.resize(360, 740);
    browser.click_on("[aria-label='Control postgres']");
    browser.tab_to("Force open");
    browser.press(" ");
    browser.tab_to("For how long");
    browser.press(&format!("10{ENTER}"));
    browser.await_text("dialog .error", &["That is no duration"]);
    browser.await_text("#effect", &["Nothing will be changed"]);
    browser.press(" Min");
    browser.tab_to("Reason");
    browser.press("disk swap");
    browser.await_text("#effect", &["postgres will be stopped for 10 min"]);
    browser.check("dialog-phone");
    confirm(&browser, "Force postgres open");
    browser.await_text(
        "#holds",
        &["postgres is forced open", "by the dashboard: disk swap", "10 min left"],
    );
    assert_eq!(lab.dial(DATABASE), Dial::Refused);
    browser.check("held-phone");

    browser.click_on("#holds button");
    confirm(&browser, "Reset postgres");
    until("it is let by", || lab.dial(DATABASE) == Dial::Connected);
    assert_eq!((agent.status()["holds"].take(), browser.errors()), (json!([]), json!([])));
}

#[test]
fn after_a_restart_the_page_and_the_agent_agree_about_a_pause() {
    let (_servers, lab) = lab();
    sh(&format!("install -d -m 777 {:?}", lab.path("state")));
    let lasting = CONFIG.replace("[admin]", "[admin]\nstate_file = 'state/holds.json'");
    let mut agent = lab.agent(&lasting);
    let browser = unlocked(&lab);
    browser.tab_to("Pause…");
    browser.press(ENTER);
    confirm(&browser, "Pause everything");
    browser.await_text("#mode", &["Paused"]);
    for (config, mode) in [(lasting.as_str(), "Paused"), (CONFIG, "Enforcing")] {
        drop(agent);
        browser.await_text("#mode", &["Unknown"]);
        agent = lab.agent(config);
        browser.await_text("#mode", &[mode]);
        assert_eq!(agent.status()["paused"], mode == "Paused");
        assert_eq!(browser.text("body").contains("paused"), mode == "Paused");
    }
}

#[test]
fn a_command_that_fails_gets_a_sentence_beside_its_button() {
    let (_servers, lab) = lab();
    let agent = lab.agent(&format!("{CONFIG}[kernel]\nnever_refuse = ['{DATABASE}']"));
    let browser = unlocked(&lab);
    browser.click_on(&format!("[aria-label='Control {DATABASE}']"));
    browser.click_on("dialog input[type=radio]");
    browser.click_on("dialog .confirm");
    browser.await_text("dialog .error", &["Nothing was changed", "is never refused"]);
    browser.check("failed-command");

    lab.write("token", "another-token-altogether");
    agent.cli(&["reload"]);
    browser.click_on("dialog .confirm");
    browser.await_text("dialog .error", &["no longer takes this token"]);
    browser.press(ESCAPE);
    browser.tab_to("Token");
}
