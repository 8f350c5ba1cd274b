//! `exec --mirror`, and ports that the kernel chooses.

use std::process::Command;

use breaker_tests::*;
use serde_json::json;

use crate::{A, B, C, reports};

fn with_mirror(lab: &Lab, mirror: &str, script: &str) -> Command {
    let mut command = lab.launch(Launch::Root);
    command.args(["exec", "--report", "out.json", "--report", "out.md", "--mirror", mirror]);
    command.args(["sh", "-ec", script]);
    command
}

/// The index that pip is given, and standard error.
fn choose(lab: &Lab, urls: &str, variables: &[(&str, &str)]) -> (String, String) {
    let mut command = with_mirror(lab, &format!(" PIP = {urls} "), "printenv PIP_INDEX_URL");
    let (code, output, errors) = run(command.envs(variables.iter().copied()));
    assert_eq!(code, 0, "{errors}");
    (output.trim().into(), errors)
}

#[test]
fn a_first_mirror_that_answers_costs_one_request_and_is_given_as_it_was_typed() {
    let lab = Lab::new();
    let first = Server::start(A);
    let _second = Server::start(B);
    let url = format!("http://me:secret@{A}/py/simple/");
    for status in [200, 302, 401, 404] {
        first.answer(status);
        assert_eq!(choose(&lab, &format!("{url},http://{B}"), &[]), (url.clone(), String::new()));
        let [seen] = &first.take_seen()[..] else { panic!("it was not asked once") };
        assert_eq!(
            (&*seen.target, seen.header("authorization")),
            ("/py/simple/", "Basic bWU6c2VjcmV0")
        );
    }
    assert_eq!((choose(&lab, &url, &[]).0, first.requests()), (url, 0), "a lone one is not asked");
}

#[test]
fn a_mirror_that_is_dark_hung_closed_or_failing_is_passed_over_and_no_token_is_told() {
    let lab = Lab::new();
    let (first, _third) = (Server::start(A), Server::start(C));
    let urls = [A, B, C].map(|at| format!("http://me:SECRET@{at}/tok_SECRET_1"));
    let passes_over = |cause: &str| {
        let (chosen, errors) = choose(&lab, &urls.join(","), &[]);
        assert_eq!(chosen, urls[2]);
        assert_contains!(errors, "pip uses http://192.0.2.12, the first of its mirrors that works");
        let report = reports::read(&lab, "out.json");
        let skipped = json!([
            {"url": "http://192.0.2.10", "cause": cause},
            {"url": "http://192.0.2.11", "cause": "connection refused"},
        ]);
        assert_eq!(
            (&report["mirrors"][0]["skipped"], &report["outage"]),
            (&skipped, &json!(false))
        );
        let told = errors + &sh(&format!("cat {}.*", lab.path("out").display()));
        assert!(!told.contains("SECRET"), "{told}");
    };
    for status in [429, 503] {
        first.answer(status);
        passes_over(&format!("HTTP {status}"));
    }
    first.hang();
    passes_over("no answer within 2s");
    lab.black_hole(A);
    passes_over("no answer within 2s");
}

#[test]
fn if_no_mirror_works_the_first_is_kept() {
    let lab = Lab::new();
    let (chosen, errors) = choose(&lab, &format!("http://{A},http://{B}"), &[]);
    assert_eq!(chosen, format!("http://{A}"));
    assert_contains!(errors, "since none of its mirrors works");
}

#[test]
fn a_variable_in_a_url_is_filled_in_and_a_password_is_encoded() {
    let lab = Lab::new();
    let url = "http://ci:${TOKEN}@192.0.2.10/${TEAM}/simple/";
    let (chosen, _) = choose(&lab, url, &[("TOKEN", "a/b@c_d"), ("TEAM", "web")]);
    assert_eq!(chosen, "http://ci:a%2Fb%40c_d@192.0.2.10/web/simple/");
}

#[test]
fn a_mirror_whose_authority_only_the_tool_knows_is_asked_without_its_secrets() {
    let lab = Lab::new();
    let authority = Authority::new();
    let first = Server::start_with("192.0.2.10:443", Some(authority.acceptor("192.0.2.10", &[])));
    let _second = Server::start(B);
    let url = "https://me:secret@192.0.2.10/token";
    let chosen = |variables| choose(&lab, &format!("{url},http://{B}"), variables).0;
    assert_eq!(chosen(&[]), url);
    assert_eq!((&*first.last().target, first.last().header("authorization")), ("/", ""));
    let trusted = lab.write("ca.pem", authority.pem());
    let variables = [("SSL_CERT_FILE", trusted.to_str().unwrap())];
    assert_eq!((chosen(&variables), first.last().target), (url.into(), "/token/".into()));
    first.answer(503);
    assert_eq!(chosen(&[]), format!("http://{B}"));
}

#[test]
fn a_mirror_is_asked_through_the_companys_proxy() {
    let lab = Lab::new();
    let (proxy, _second) = (Server::start(C), Server::start(B));
    let variables = [("http_proxy", proxy.url.as_str()), ("no_proxy", "192.0.2.11")];
    let urls = format!("http://a.example.com/simple,http://{B}");
    assert_eq!(choose(&lab, &urls, &variables).0, "http://a.example.com/simple");
    assert_eq!(proxy.last().target, "http://a.example.com/simple/");
    proxy.answer(502);
    assert_eq!(choose(&lab, &urls, &variables).0, format!("http://{B}"));
}

#[test]
fn go_gets_the_chosen_mirror_and_those_after_it_to_fail_over_to() {
    let lab = Lab::new();
    let _server = Server::start(B);
    let mirror = format!("go=http://{A},http://{B},http://{C}");
    let output = succeed(&mut with_mirror(&lab, &mirror, "printenv GOPROXY"));
    assert_eq!(output, format!("http://{B}|http://{C}\n"));
}

#[test]
fn a_wrong_mirror_is_named_without_its_secrets_and_the_job_does_not_run() {
    let lab = Lab::new();
    for (mirror, complaint) in [
        ("http://me:secret@a.example.com", "the tool is missing"),
        ("http://a.example.com/secret?a=b", "the tool is pip"),
        ("cargo=http://me:secret@a.example.com", "cargo has no variable"),
        ("npm=ftp://me:secret@a.example.com", "only http and https"),
        ("npm=http://a.example.com,b.example.com/secret", "URL 2 of npm: a mirror is an http"),
        ("npm=http://a.example.com/a secret?", "has no query"),
        ("npm=http://a.example.com/secret,http://a.example.com/secret/", "listed twice"),
        ("npm=http://a.example.com/secret/${UNSET}", "UNSET is not set"),
        ("npm=", "there is no URL"),
    ] {
        let (code, output, errors) = run(&mut with_mirror(&lab, mirror, "echo ran"));
        assert_eq!((code, output.as_str(), errors.contains("secret")), (2, "", false), "{errors}");
        assert_contains!(errors, complaint);
    }
}

#[test]
fn upstreams_on_port_0_each_get_a_port_and_keep_it_through_a_reload() {
    let lab = Lab::new();
    let _servers = [A, B].map(Server::start);
    let upstream = |name, at| {
        format!("[upstreams.{name}]\nlisten = '127.0.0.1:0'\nendpoints = ['http://{at}']\n")
    };
    let config = upstream("a", A) + &upstream("b-2", B);
    let agent = lab.agent(&config);
    let ports = || {
        [0, 1]
            .map(|index| agent.status()["upstreams"][index]["listen"].as_str().unwrap().to_owned())
    };
    let before = ports();
    agent.reload(&format!("{config}retries = 2"));
    assert_eq!(
        (ports(), before.clone().map(|port| get(&port, "/").text())),
        (before, [A, B].map(String::from))
    );
    let job = ["sh", "-c", "curl -s $BREAKER_PROXY_A $BREAKER_PROXY_B_2"];
    assert_eq!(succeed(lab.exec(Some(&config)).args(job)), format!("{A}{B}"));
}
