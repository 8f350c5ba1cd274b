//! What the agent costs beside 20,000 established connections that event loops watch, and whether it
//! then still ends a dead one in time.

use std::{
    io::Read,
    net::SocketAddr,
    thread::sleep,
    time::{Duration, Instant},
};

use breaker_tests::{Answering, Firewall, Lab, Launch, Process, address, ms, sh, until};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

use super::report::{Report, Target};

const CONNECTIONS: usize = 20_000;
/// They are spread over processes and servers, to stay within the usual limits on descriptors and
/// backlogs.
const EACH: usize = 4_000;
const DOWNLOAD: &str = "192.0.2.11:80";
/// It spans the moment at which the agent's keepalive first fires.
const WINDOW: Duration = Duration::from_secs(90);
/// A client that is still waiting then is given up on.
const LONGEST: Duration = Duration::from_secs(90);

/// Adds a row for the agent's share of a core, and one for the time that it takes to end a download.
pub fn measure(report: &mut Report) {
    let lab = Lab::new();
    let config = "[circuit_breaker]\nenabled = true\nstall_timeout = 20\n[kernel]\ndiscover = true";
    let agent = lab.agent_with(config, Launch::Root, |_| {});
    let _held: Vec<_> = (0..CONNECTIONS / EACH).map(|index| start_holding(&lab, index)).collect();
    let established = sh("ss -Htn state established dst 192.0.2.10 | wc -l");
    assert_eq!(established.trim(), CONNECTIONS.to_string());

    let before = agent.process.cpu_time();
    sleep(WINDOW);
    let share = 100.0 * (agent.process.cpu_time() - before).div_duration_f64(WINDOW);
    report.alone(
        "20,000 connections: the agent's CPU",
        "% of a core",
        vec![share],
        Target::AtMost(2.0),
    );

    Answering::Partly.serve(DOWNLOAD);
    let file = lab.path("download");
    let mut curl = Process::quiet(lab.guarded("curl").args(["-N", DOWNLOAD, "-o"]).arg(&file));
    until("curl downloads", || file.exists());
    Firewall::dropping_flows_to(DOWNLOAD);
    let start = Instant::now();
    while !curl.has_ended() && start.elapsed() < LONGEST {
        sleep(ms(50));
    }
    let waited = start.elapsed().as_secs_f64();
    report.alone(
        "20,000 connections: a dead one is ended after",
        "s",
        vec![waited],
        Target::AtMost(25.0),
    );
}

/// The server never accepts. Its kernel keeps the connections in the backlog, and answers for them.
fn start_holding(lab: &Lab, index: usize) -> (Socket, Process) {
    let target = format!("192.0.2.10:{}", 8_000 + index);
    let listener = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    listener.bind(&address(&target).into()).and_then(|()| listener.listen(EACH as i32)).unwrap();
    let arguments = ["hold", &target, &EACH.to_string()];
    let mut holder = Process::captured(lab.guarded(Lab::program()).args(arguments));
    holder.0.stdout.as_mut().unwrap().read_exact(&mut [0]).expect("it could not connect");
    (listener, holder)
}

/// The guarded side: opens `count` connections, prints a line, and waits on them all for ever.
pub fn hold(target: SocketAddr, count: usize) {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        for _ in 0..count {
            let stream = tokio::net::TcpStream::connect(target).await.unwrap();
            tokio::spawn(async move { stream.readable().await });
        }
        println!();
        std::future::pending().await
    })
}
