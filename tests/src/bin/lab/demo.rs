//! An upstream dies, the circuit trips, and it recovers. Every time that is printed is measured.

use std::time::Instant;

use breaker_tests::{Agent, Lab, PROXY, Server};

const SERVER: &str = "192.0.2.10:80";
const DIRECT: &str = "http://registry.example.com/";
const CURL_REFUSED: i32 = 7;
const CURL_TIMED_OUT: i32 = 28;

pub fn run() {
    let lab = Lab::new();
    lab.write("hosts", "192.0.2.10 registry.example.com\n");
    let _server = Server::start(SERVER);
    let config = format!(
        "[circuit_breaker]\nenabled = true\nfailure_threshold = 3\nreset_timeout = 8\n\n\
         [upstreams.registry]\nlisten = \"{PROXY}\"\nendpoints = [\"http://registry.example.com\"]\n"
    );
    say("The agent guards one cgroup, in a network namespace with no way out. Its config:");
    show(&config);
    let agent = lab.agent(&config);

    say("1. An unmodified curl reaches the server.");
    assert_eq!(curl(&lab, &[DIRECT]).0, 0);

    say("2. The server is black-holed. curl hangs to its timeout, until the circuit trips.");
    lab.black_hole(SERVER);
    for _ in 0..3 {
        assert_eq!(curl(&lab, &["--connect-timeout", "1.5", DIRECT]).0, CURL_TIMED_OUT);
    }
    agent.await_state(0, "open");

    say("3. Now the kernel refuses the connection, and the same curl fails at once.");
    assert_eq!(curl(&lab, &["--connect-timeout", "1.5", DIRECT]).0, CURL_REFUSED);

    say("4. A client of the proxy gets a 503, and is told when to come back.");
    assert!(curl(&lab, &["--include", &format!("http://{PROXY}/")]).1.starts_with("HTTP/1.1 503"));

    say("5. The agent says why.");
    ask(&agent, &["status"]);
    ask(&agent, &["status", SERVER]);

    say(
        "6. The server returns. When the wait is over, one trial is let by. It passes, and traffic flows.",
    );
    lab.heal(SERVER);
    show(&format!("(the circuit was half-open after {:.1?})", agent.await_state(0, "half_open")));
    assert_eq!(curl(&lab, &[DIRECT]).0, 0);
    agent.await_state(0, "closed");
    assert_eq!(curl(&lab, &[&format!("http://{PROXY}/")]).0, 0);
    ask(&agent, &["events"]);
}

fn say(text: &str) {
    println!("\n{text}\n");
}

fn show(text: &str) {
    text.lines().for_each(|line| println!("    {line}"));
}

fn curl(lab: &Lab, arguments: &[&str]) -> (i32, String) {
    show(&format!("$ curl {}", arguments.join(" ")));
    let start = Instant::now();
    let mut command = lab.guarded("curl");
    let (code, output, errors) =
        breaker_tests::run(command.args(["--silent", "--show-error"]).args(arguments));
    show(&if output == SERVER {
        format!("(a page from {SERVER})")
    } else {
        output.clone() + &errors
    });
    show(&format!("[exit status {code}, after {:.1?}]", start.elapsed()));
    (code, output)
}

fn ask(agent: &Agent, arguments: &[&str]) {
    println!();
    show(&format!("$ breaker-agent {}", arguments.join(" ")));
    show(&agent.cli(arguments));
}
