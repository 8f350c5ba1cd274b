//! Healthy connections that look stalled or silent. Each runs once under `exec` with no config and
//! once without, and has to end the same way.

use std::{
    io::Read,
    thread::sleep,
    time::{Duration, Instant},
};

use breaker_tests::{Echo, Lab, Link, Process, ms, together};

const SERVER: &str = "192.0.2.10:8000";
/// Each script has a connection `s` to a server that echoes, and `echo()` uses it once. The trouble
/// begins when it calls `begin()`.
const PRELUDE: &str = "import socket, ssl, sys, time
host, port = sys.argv[1].split(':')
s = socket.create_connection((host, port))
def echo(): s.sendall(b'x'); assert s.recv(1) == b'x'
def begin(): print(flush=True); time.sleep(0.5)
";

#[derive(Clone, Copy)]
enum Trouble {
    /// For this many seconds, after which the server sends a byte unasked.
    Outage(u64),
    /// The server says nothing for this many seconds.
    Busy(u64),
    /// The round trip in milliseconds, and the share of packets that is lost each way.
    Link(u64, f64),
}

const CASES: [(&str, Trouble, &str); 11] = [
    (
        "an idle connection, in a 35 s outage",
        Trouble::Outage(35),
        "echo(); begin(); time.sleep(36); echo()",
    ),
    (
        "a paused reader, in a 35 s outage",
        Trouble::Outage(35),
        "s.sendall(bytes(9999)); time.sleep(0.5); begin(); time.sleep(36); s.recv(9999, socket.MSG_WAITALL); echo()",
    ),
    ("a writer, in a 19 s outage", Trouble::Outage(19), "echo(); begin(); echo()"),
    ("a reader, in a 19 s outage", Trouble::Outage(19), "echo(); begin(); assert s.recv(1)"),
    (
        "a writer with its own timeout, in a 35 s outage",
        Trouble::Outage(35),
        "s.setsockopt(6, socket.TCP_USER_TIMEOUT, 90000); echo(); begin(); echo()",
    ),
    (
        "a reader with its own keepalive, in a 35 s outage",
        Trouble::Outage(35),
        "s.setsockopt(1, socket.SO_KEEPALIVE, 1); s.setsockopt(6, socket.TCP_KEEPIDLE, 90); echo(); begin(); assert s.recv(1)",
    ),
    ("a long poll of 35 s", Trouble::Busy(35), "begin(); echo()"),
    (
        "a one-way stream of 35 s",
        Trouble::Busy(35),
        "begin()\nfor _ in range(12): s.sendall(b'log'); time.sleep(3)",
    ),
    (
        "a ClientHello that is answered after 9 s",
        Trouble::Busy(9),
        "begin()\ntry: ssl.create_default_context().wrap_socket(s, server_hostname='example.com')\nexcept ssl.SSLError as error: assert 'UNEXPECTED' in error.reason",
    ),
    ("a conversation with 30% loss", Trouble::Link(20, 0.3), "begin()\nfor _ in range(20): echo()"),
    (
        "a conversation with a 2.2 s round trip",
        Trouble::Link(2_200, 0.0),
        "begin()\nfor _ in range(10): echo()",
    ),
];

/// Each case's name, and whether it passed and its wall time, with the agent and without.
pub fn measure() -> Vec<(&'static str, [(bool, f64); 2])> {
    let results = together(CASES.len() * 2, |index| {
        sleep(ms(500) * index as u32);
        let (_, trouble, script) = CASES[index / 2];
        run(trouble, script, index % 2 == 0)
    });
    CASES.iter().zip(results.chunks(2)).map(|(case, pair)| (case.0, [pair[0], pair[1]])).collect()
}

fn run(trouble: Trouble, script: &str, guarded: bool) -> (bool, f64) {
    let lab = Lab::new();
    let link =
        if let Trouble::Link(rtt, loss) = trouble { Some(Link::new(ms(rtt), loss)) } else { None };
    let (listens, dialled) =
        if link.is_some() { (Link::NEAR, Link::FAR) } else { (SERVER, SERVER) };
    let server = Echo::start(listens);
    let mut command = if guarded { lab.exec(None) } else { lab.guarded("env") };
    let mut job =
        Process::captured(command.args(["python3", "-c", &format!("{PRELUDE}{script}"), dialled]));
    job.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let start = Instant::now();
    match trouble {
        Trouble::Outage(seconds) => {
            lab.black_hole(SERVER);
            sleep(Duration::from_secs(seconds));
            lab.heal(SERVER);
            if script.ends_with("s.recv(1)") {
                server.say_and_close("x");
            }
        }
        Trouble::Busy(seconds) => {
            server.set_frozen(true);
            sleep(Duration::from_secs(seconds));
            server.set_frozen(false);
        }
        Trouble::Link(..) => {}
    }
    (job.0.wait().unwrap().success(), start.elapsed().as_secs_f64())
}
