//! The names of addresses, as the guarded programs' own look-ups give them.

use breaker_tests::*;
use serde_json::json;

use crate::{A, B, discovering};

const NAME: &str = "pypi.example.com";
const NAMED: &str = "pypi.example.com (192.0.2.10:80)";

fn look_up(lab: &Lab, name: &str) {
    run(lab.guarded("curl").args(["-s", &format!("{name}:1")]));
}

#[test]
fn status_events_and_the_log_name_a_discovered_address() {
    let (lab, dns) = (Lab::new(), Dns::start());
    dns.set(NAME, &["192.0.2.10", "2001:db8::1"]);
    dns.set("files.example.com", &["192.0.2.10"]);
    let agent = lab.agent(&discovering("reset_timeout = 3600", "names = true"));
    ["files.example.com", "PyPI.example.com"].iter().for_each(|name| look_up(&lab, name));
    assert_contains!(agent.cli(&["status", NAME]), "refused nothing");
    lab.fail(A, 3);
    lab.fail("[2001:db8::1]:80", 3);
    agent.await_address(A, "open");
    assert_eq!(agent.address(A)["names"], json!([NAME, "files.example.com"]));
    assert_eq!(agent.address("[2001:db8::1]:80")["names"], json!([NAME]));
    assert_eq!(lab.dial(A), Dial::Refused);
    agent.await_log(NAMED);
    for command in
        [&["status"][..], &["events"], &["status", NAME], &["status", "http://PYPI.example.com/x"]]
    {
        assert_contains!(agent.cli(command), NAMED);
    }
    assert_contains!(agent.cli(&["status", NAME]), "has refused 1 connection");
    agent.cli(&["force", "closed", NAME]);
    assert_eq!(lab.dial(A), Dial::Hung);
}

#[test]
fn under_run_names_are_learnt_only_once_they_are_asked_for_and_only_from_guarded_programs() {
    let (lab, dns) = (Lab::new(), Dns::start());
    dns.set(NAME, &["192.0.2.10"]);
    let agent = lab.agent(&discovering("", ""));
    lab.fail(A, 1);
    look_up(&lab, NAME);
    agent.reload(&discovering("", "names = true"));
    run(std::process::Command::new("curl").args(["-s", "--noproxy", "*", &format!("{NAME}:1")]));
    assert_eq!(agent.address(A)["names"], json!([]));
    look_up(&lab, NAME);
    assert_eq!(agent.address(A)["names"], json!([NAME]));
}

#[test]
fn never_refuse_takes_names() {
    let (lab, dns) = (Lab::new(), Dns::start());
    dns.set("a.ci.example.com", &["192.0.2.10"]);
    dns.set("notci.example.com", &["192.0.2.12"]);
    lab.write("hosts", "192.0.2.11 db.example.com\n");
    let kernel = "names = true\nnever_refuse = ['*.CI.example.com', 'db.example.com:80']";
    let agent = lab.agent(&discovering("reset_timeout = 3600", kernel));
    ["a.ci.example.com", "notci.example.com"].iter().for_each(|name| look_up(&lab, name));
    let cases = [
        (A, Dial::Hung),
        (B, Dial::Hung),
        ("192.0.2.11:81", Dial::Refused),
        (crate::C, Dial::Refused),
    ];
    for (target, expected) in cases {
        lab.fail(target, 3);
        agent.status();
        assert_eq!(lab.dial(target), expected, "{target}");
    }
}

#[test]
fn a_hostile_name_stays_text_and_rubbish_from_port_53_is_ignored() {
    let lab = Lab::new();
    let agent = lab.agent(&discovering("", "names = true"));
    let (server, client) =
        (std::net::UdpSocket::bind("127.0.0.53:53").unwrap(), lab.socket(false, true));
    client.bind(&address("127.0.0.1:5353").into()).unwrap();
    let header = [0, 1, 0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
    let record = [0, 0, 1, 0, 1, 0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4, 192, 0, 2, 10];
    let hostile = [&header[..], b"\x07\x1b[2J\n<b", &record].concat();
    for message in [&[][..], &[0xc0; 12], &[0xc0; 1_536], &[0xff; 9_000], &hostile] {
        server.send_to(message, "127.0.0.1:5353").unwrap();
    }
    lab.fail(A, 3);
    assert_contains!(agent.cli(&["status"]), r"\033\[2j\012\<b (192.0.2.10:80)");
}

#[test]
fn execs_summary_names_what_was_down() {
    let (lab, dns) = (Lab::new(), Dns::start());
    dns.set(NAME, &["192.0.2.10"]);
    lab.black_hole(A);
    let script = format!(
        "for i in 1 2 3 4 5; do curl -s -m 0.8 {NAME} & done; wait; sleep 0.3; curl -s {NAME}"
    );
    assert_contains!(run(lab.exec(None).args(["sh", "-c", &script])).2, NAMED);
}

#[test]
fn an_exemption_by_name_outlasts_many_other_look_ups() {
    let config = discovering("", "names = true\nnever_refuse = ['*.corp.example.com']");
    // First come many other addresses, and then many other names for the same address.
    let dials = together(2, |case| {
        let (lab, dns) = (Lab::new(), Dns::start());
        let agent = lab.agent(&config);
        dns.set("db.corp.example.com", &["192.0.2.10"]);
        look_up(&lab, "db.corp.example.com");
        let names: Vec<_> = (0..[1_500, 20][case]).map(|n| format!("{n}.example.com")).collect();
        for (n, name) in names.iter().enumerate() {
            let others = [1, 2, 3, 4].map(|last| format!("10.{}.{}.{last}", n / 256, n % 256));
            let others = others.each_ref().map(String::as_str);
            dns.set(name, if case == 0 { &others } else { &["192.0.2.10"] });
        }
        succeed(lab.guarded("getent").arg("hosts").args(&names));
        lab.fail(A, 3);
        agent.status();
        lab.dial(A)
    });
    assert_eq!(dials, [Dial::Hung; 2]);
}
