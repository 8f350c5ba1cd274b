//! Healthy connections that look dead or silent, and servers that punish a host for dialling. Each
//! job runs once under `exec` with no config and once without, and has to end the same way.

use std::{
    io::Read,
    thread::sleep,
    time::{Duration, Instant},
};

use breaker_tests::{Echo, Firewall, Lab, Link, Process, answer_hellos_after, ms, together};

const SERVER: &str = "192.0.2.10:8000";
const QUEUE: &str = "192.0.2.10:443";
/// Each script has a connection `s` to a server that echoes, and `echo()` uses it once. The trouble
/// begins when it calls `begin()`.
const PRELUDE: &str = "import concurrent.futures, select, socket, ssl, sys, time
host, port = sys.argv[1].split(':')
s = socket.create_connection((host, port))
def echo(): s.sendall(b'x'); assert s.recv(1) == b'x'
def begin(): print(flush=True); time.sleep(0.5)
";

#[derive(Clone, Copy)]
enum Trouble {
    /// For this many seconds, after which the server sends a byte unasked.
    Outage(u64),
    /// The same, for the job's one flow alone.
    FlowOutage(u64),
    /// The sixth new connection in a short time is rejected.
    RateLimit,
    /// A host that dials four times in 8 s is banned, until it keeps quiet for 8 s.
    Ban,
    /// A server at [`QUEUE`] answers one of 70 ClientHellos every 0.4 s.
    Queue,
    /// The server says nothing for this many seconds.
    Busy(u64),
    /// The round trip in milliseconds, and the share of packets that is lost each way.
    Link(u64, f64),
}

const CASES: [(&str, Trouble, &str); 18] = [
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
    ("a writer whose flow is dropped for 19 s", Trouble::FlowOutage(19), "echo(); begin(); echo()"),
    ("a reader whose flow is dropped for 19 s", Trouble::FlowOutage(19), "echo(); begin(); assert s.recv(1)"),
    (
        "an idle connection whose flow is dropped for 90 s",
        Trouble::FlowOutage(90),
        "echo(); begin(); time.sleep(91); echo()",
    ),
    (
        "a paused reader whose flow is dropped for 35 s",
        Trouble::FlowOutage(35),
        "s.sendall(bytes(9999)); time.sleep(0.5); begin(); time.sleep(36); s.recv(9999, socket.MSG_WAITALL); echo()",
    ),
    (
        "a quiet connection and then a second, behind a rate limit",
        Trouble::RateLimit,
        "echo(); begin(); select.select([s], [], [], 20); socket.create_connection((host, port))",
    ),
    (
        "a try every 13 s, after a ban",
        Trouble::Ban,
        "def reaches():
    with socket.socket() as other: other.settimeout(0.9); return other.connect_ex((host, int(port))) == 0
begin(); assert not all([reaches() for _ in range(8)])
assert [time.sleep(13) or reaches() for _ in range(3)][-1]",
    ),
    (
        "70 TLS clients in a queue that moves",
        Trouble::Queue,
        "def greet(_):
    hello = ssl.MemoryBIO()
    try: ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), hello, server_hostname='example.com').do_handshake()
    except ssl.SSLWantReadError: pass
    with socket.create_connection((host, 443)) as other: other.sendall(hello.read()); return other.recv(1)
begin(); assert all(concurrent.futures.ThreadPoolExecutor(70).map(greet, range(70)))",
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

/// Runs the cases whose name contains `only`. Returns each one's name, and whether it passed and its
/// wall time, with the agent and without.
pub fn measure(only: &str) -> Vec<(&'static str, [(bool, f64); 2])> {
    let cases: Vec<_> = CASES.iter().filter(|(name, ..)| name.contains(only)).collect();
    let results = together(cases.len() * 2, |index| {
        sleep(ms(500) * index as u32);
        let (_, trouble, script) = *cases[index / 2];
        run(trouble, script, index % 2 == 0)
    });
    cases.iter().zip(results.chunks(2)).map(|(case, pair)| (case.0, [pair[0], pair[1]])).collect()
}

fn run(trouble: Trouble, script: &str, guarded: bool) -> (bool, f64) {
    let lab = Lab::new();
    let link =
        if let Trouble::Link(rtt, loss) = trouble { Some(Link::new(ms(rtt), loss)) } else { None };
    let (listens, dialled) =
        if link.is_some() { (Link::NEAR, Link::FAR) } else { (SERVER, SERVER) };
    let server = Echo::start(listens);
    match trouble {
        Trouble::RateLimit => _ = Firewall::rate_limit(SERVER),
        Trouble::Ban => _ = Firewall::ban(SERVER, Duration::from_secs(8)),
        _ => {}
    }
    let mut command = if guarded { lab.exec(None) } else { lab.guarded("env") };
    let mut job =
        Process::captured(command.args(["python3", "-c", &format!("{PRELUDE}{script}"), dialled]));
    job.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let start = Instant::now();
    match trouble {
        Trouble::Outage(seconds) | Trouble::FlowOutage(seconds) => {
            let outage = match trouble {
                Trouble::Outage(_) => Firewall::with("tcp dport 8000 drop"),
                _ => Firewall::dropping_flows_to(SERVER),
            };
            sleep(Duration::from_secs(seconds));
            outage.remove();
            if script.ends_with("s.recv(1)") {
                server.say_and_close("x");
            }
        }
        Trouble::Busy(seconds) => {
            server.set_frozen(true);
            sleep(Duration::from_secs(seconds));
            server.set_frozen(false);
        }
        Trouble::Queue => answer_hellos_after(QUEUE, vec![ms(400); 70]),
        Trouble::Link(..) | Trouble::RateLimit | Trouble::Ban => {}
    }
    (job.0.wait().unwrap().success(), start.elapsed().as_secs_f64())
}
