//! An upstream dies, the circuit trips, and it recovers. Then one connection dies alone, and a server
//! hangs. Every time that is printed is measured.

use std::{thread::sleep, time::Instant};

use breaker_tests::{Agent, Firewall, Lab, PROXY, Process, Server, ms, together, until};

const SERVER: &str = "192.0.2.10:80";
const DIRECT: &str = "http://registry.example.com/";
const CURL_REFUSED: i32 = 7;
const CURL_TIMED_OUT: i32 = 28;
const CURL_RECEIVE_ERROR: i32 = 56;

pub fn run() {
    let lab = Lab::new();
    lab.write("hosts", "192.0.2.10 registry.example.com\n");
    let server = Server::start(SERVER);
    let config = format!(
        "[circuit_breaker]\nenabled = true\nfailure_threshold = 3\nreset_timeout = 8\nstall_timeout = 5\n\n\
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

    say("6. The server returns, and a client that keeps trying gets through.");
    lab.heal(SERVER);
    let gets_through = || breaker_tests::run(lab.guarded("curl").arg(DIRECT)).0 == 0;
    show(&format!("(it took {:.1?})", until("a client gets through", gets_through)));
    assert_eq!(curl(&lab, &[DIRECT]).0, 0);
    agent.await_state(0, "closed");
    assert_eq!(curl(&lab, &[&format!("http://{PROXY}/")]).0, 0);
    ask(&agent, &["events"]);

    say("7. A firewall drops one connection. The agent ends it, long before curl would give up.");
    server.hang();
    together(2, |index| {
        if index == 0 {
            assert_eq!(curl(&lab, &["--max-time", "60", DIRECT]).0, CURL_RECEIVE_ERROR);
        } else {
            until("the request has arrived", || server.running() == 1);
            sleep(ms(500));
            Firewall::dropping_flows_to(SERVER);
        }
    });
    assert_eq!(agent.state(0), "closed");

    say(
        "8. The server takes a request and hangs. That could be a long poll, so the agent only tells.",
    );
    show(&format!("$ curl {DIRECT} &"));
    let _waiting = Process::quiet(lab.guarded("curl").arg(DIRECT));
    until("the wait is listed", || agent.cli(&["waits"]).contains(SERVER));
    ask(&agent, &["waits"]);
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
