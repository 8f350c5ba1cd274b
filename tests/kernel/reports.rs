//! What `exec` tells of a job's outages, in its report and on standard error.

use breaker_tests::*;
use hickory_proto::rr::RecordType;
use serde_json::{Value, json};

use crate::A;

pub fn read(lab: &Lab, name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(lab.path(name)).unwrap()).unwrap()
}

/// The exit status, standard error, and the JSON report. The Markdown one is in `out.MD`.
fn job(lab: &Lab, config: &str, script: &str) -> (i32, String, Value) {
    lab.write("exec.toml", config);
    let flags =
        ["exec", "-c", "exec.toml", "--report", "out.json", "--report", "out.MD", "sh", "-c"];
    let (code, _, errors) = run(lab.launch(Launch::Root).args(flags).arg(script));
    (code, errors, read(lab, "out.json"))
}

fn markdown(lab: &Lab) -> String {
    std::fs::read_to_string(lab.path("out.MD")).unwrap()
}

#[test]
fn a_broken_build_is_no_outage() {
    let lab = Lab::new();
    let _server = Server::start(A);
    let (code, errors, report) = job(&lab, "", &format!("curl -s {A}; exit 3"));
    assert_eq!((code, errors.as_str()), (3, ""));
    let told = ["version", "exit_code", "guarded", "outage", "upstreams"].map(|key| &report[key]);
    assert_eq!(json!(told), json!([1, 3, true, false, []]));
    assert_eq!(report["reached"], json!([A]));
    for part in ["No failure was seen.", &format!("The job reached {A}."), "inside TLS"] {
        assert_contains!(markdown(&lab), part);
    }
}

#[test]
fn a_lone_client_that_was_freed_is_told_with_its_name_and_its_cause() {
    let lab = Lab::new();
    let dns = Dns::start();
    dns.set("pypi.example.com", &["192.0.2.10"]);
    lab.black_hole(A);
    let config = "[circuit_breaker]\nconnect_timeout = 0.5\nfailure_threshold = 3";
    let (code, errors, report) = job(&lab, config, "curl -s pypi.example.com");
    let failed = &report["upstreams"][0];
    let told = ["name", "addresses", "cause", "freed"].map(|key| &failed[key]);
    let cause = "3 failures in a row, last: connect timeout";
    assert_eq!(json!(told), json!(["pypi.example.com", [A], cause, 1]), "{errors}");
    assert_eq!(
        (code, &report["outage"], &failed["callers"][0]["command"]),
        (28, &json!(true), &json!("curl"))
    );
    let times = [&report["started"], &failed["first_failure"], &failed["opened"], &report["ended"]];
    assert!(times.map(|time| time.as_str().unwrap()).is_sorted());
    assert_contains!(errors, format!("{cause}; freed 1 waiting connection; called by curl\n"));
    assert_contains!(markdown(&lab), format!("| {cause} | curl | freed 1 waiting connection |"));
}

#[test]
fn the_first_cause_outlasts_failed_trials_and_a_recovery() {
    let lab = Lab::new();
    let server = Server::start(A);
    let config = Lab::proxied(&[&server.url], "reset_timeout = 0.3", "");
    let script = format!(
        "for it in 500 500 500 502 200 200; do curl -s {PROXY}/status/$it; sleep 0.5; done"
    );
    let (_, errors, report) = job(&lab, &config, &script);
    assert_eq!(report["upstreams"][0]["cause"], "3 failures in a row, last: HTTP 500");
    assert!(report["upstreams"][0]["recovered"].is_string());
    assert_contains!(errors, "last: HTTP 500; called by curl; back at ");
}

#[test]
fn a_name_that_the_job_chose_stays_text() {
    let lab = Lab::new();
    let script = format!("cp $(which curl) '<b>|[x]\x1b'; for i in 1 2 3; do ./?b* -s {A}; done");
    let (_, errors, _) = job(&lab, &Lab::direct(&[A], "", ""), &script);
    assert_contains!(markdown(&lab), "| see note 1 |");
    assert_contains!(markdown(&lab), "\nNote 1: `<b>|[x]?`\n");
    assert!(!errors.contains('\x1b'));
}

#[test]
fn a_report_is_written_with_the_rights_of_the_user_who_called_sudo() {
    let lab = Lab::new();
    let roots = lab.write("roots", "precious");
    let attempt = |file: &str, script: &str| {
        let mut command = lab.launch(Launch::Root);
        command.args(["exec", "--report", file, "sh", "-c", script]);
        run(command.envs([("SUDO_UID", "65534"), ("SUDO_GID", "65534")]))
    };
    let (code, output, errors) = attempt("roots", "echo ran");
    assert_eq!((code, output.as_str()), (2, ""));
    assert_contains!(errors, "cannot write the report roots: Permission denied");
    let (code, _, errors) = attempt("out.json", "ln -sf roots out.json");
    assert_eq!((code, std::fs::read_to_string(roots).unwrap().as_str()), (0, "precious"));
    assert_contains!(errors, "cannot write the report out.json");
}

#[test]
fn a_job_that_is_killed_leaves_a_report_of_what_it_was_waiting_for() {
    let (lab, dns) = (Lab::new(), Dns::start());
    dns.set("a.example.com", &["192.0.2.10"]);
    Answering::Never.serve(A);
    let arguments = ["exec", "--report", "out.json", "curl", "a.example.com"];
    let mut agent = Process::quiet(lab.launch(Launch::Root).args(arguments));
    until("there is a report", || lab.path("out.json").metadata().is_ok_and(|file| file.len() > 0));
    // `read` fails on a file that is half written.
    until("it has the wait", || read(&lab, "out.json")["waiting"][0].is_object());
    agent.signal(nix::sys::signal::Signal::SIGKILL);
    agent.wait();
    let wait = &read(&lab, "out.json")["waiting"][0];
    let told = ["program", "names", "address", "state"].map(|key| &wait[key]);
    assert_eq!(json!(told), json!(["curl", ["a.example.com"], A, "unanswered"]));
    assert!(wait["waited_ms"].as_u64().unwrap() >= 5_000);
}

#[test]
fn look_ups_that_got_no_answer_or_a_server_failure_are_named_and_a_missing_name_is_not() {
    let lookups = together(2, |index| {
        let (lab, dns) = (Lab::new(), Dns::start());
        dns.set("a.example.com", &["192.0.2.10"]);
        dns.fail(&[RecordType::A, RecordType::AAAA]);
        dns.set_down(index == 0);
        let script = ["curl -s a.example.com", "curl -s a.example.com missing.example.com"][index];
        let report = job(&lab, "", script).2;
        let lookups = report["lookups"].as_array().cloned().unwrap_or_default();
        let told = |lookup: &Value| {
            json!([lookup["name"], lookup["problem"], lookup["count"].as_u64() >= Some(1)])
        };
        lookups.iter().map(told).collect::<Vec<_>>()
    });
    let expected =
        ["no_answer", "server_failure"].map(|problem| [json!(["a.example.com", problem, true])]);
    assert_eq!(lookups, expected);
}

/// Every address that the report names as having failed.
fn failed_addresses(report: &Value) -> Vec<&str> {
    let upstreams = report["upstreams"].as_array().unwrap().iter();
    let addresses = upstreams.flat_map(|upstream| upstream["addresses"].as_array().unwrap());
    addresses.map(|address| address.as_str().unwrap()).collect()
}

#[test]
fn a_reset_in_mid_transfer_is_named() {
    let lab = Lab::new();
    Answering::WithReset.serve(A);
    let (code, _, report) = job(&lab, "", &format!("curl -s {A}"));
    assert_eq!((code, failed_addresses(&report)), (56, vec![A]));
}

#[test]
fn a_closed_port_is_named() {
    let (code, _, report) = job(&Lab::new(), "", &format!("curl -s {A}"));
    assert_eq!((code, failed_addresses(&report)), (7, vec![A]));
}

#[test]
fn one_connect_that_was_given_up_on_is_an_outage_if_its_host_is_never_reached_afterwards() {
    let lab = Lab::new();
    lab.black_hole(A);
    let (code, _, report) = job(&lab, "", &format!("curl -sm 1 {A}"));
    assert_eq!((code, &report["outage"], failed_addresses(&report)), (28, &json!(true), vec![A]));
}

#[test]
fn a_wait_for_a_port_is_no_outage() {
    for verdict in ["reject with tcp reset", "drop"] {
        let lab = Lab::new();
        let _server = Server::start(A);
        Firewall::with(&format!("tcp dport 80 {verdict}"));
        let script =
            format!("curl -sm 1 {A} || curl -sm 1 {A} || nft flush ruleset; curl -s {A} && exit 3");
        let (code, _, report) = job(&lab, "", &script);
        assert_eq!((code, &report["outage"]), (3, &json!(false)), "{verdict}");
    }
}

#[test]
fn a_fallback_from_ipv6_is_no_outage() {
    let (lab, dns) = (Lab::new(), Dns::start());
    dns.set("a.example.com", &["2001:db8::1", "192.0.2.10"]);
    let _server = Server::start(A);
    lab.black_hole("[2001:db8::1]:80");
    let script = "curl -6sm 1 a.example.com || curl -4s a.example.com && exit 3";
    let (code, _, report) = job(&lab, "", script);
    assert_eq!((code, &report["outage"]), (3, &json!(false)));
}
