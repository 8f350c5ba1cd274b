//! One connection that dies while its address takes new ones, and the live ones that look like it.
//! The test sets each socket up, and hands it to a guarded process that waits on it.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    os::fd::OwnedFd,
    process::Stdio,
    thread::sleep,
    time::{Duration, Instant},
};

use breaker_tests::*;
use nix::sys::signal::Signal;
use socket2::{SockRef, TcpKeepalive};

use crate::{A, B, alone_and_guarded, discovering};

const STALL_TIMEOUT: u64 = 4;

fn config(stall_timeout: u64) -> String {
    discovering(&format!("stall_timeout = {stall_timeout}\nconnect_timeout = 1"), "")
}

fn guarded_lab(stall_timeout: u64) -> (Lab, Agent) {
    let lab = Lab::new();
    let agent = lab.agent_with(&config(stall_timeout), Launch::Root, |_| {});
    (lab, agent)
}

fn echo(mut stream: &TcpStream) -> Result<(), ErrorKind> {
    stream.write_all(b"x").and_then(|()| stream.read_exact(&mut [0])).map_err(|error| error.kind())
}

/// A connection that has been used once, as one in a pool has.
fn pooled(lab: &Lab, target: &str) -> TcpStream {
    let stream = lab.connect(target, PATIENCE).unwrap();
    echo(&stream).unwrap();
    stream
}

/// A guarded process that waits for one byte from `stream`, and prints it or the error.
fn wait_on(lab: &Lab, stream: &TcpStream) -> Process {
    let mut dd = lab.guarded("dd");
    dd.args(["bs=1", "count=1", "status=none"]).stdin(OwnedFd::from(stream.try_clone().unwrap()));
    Process::spawn(dd.stdout(Stdio::piped()).stderr(Stdio::piped()))
}

/// A guarded process that has `stream` open, and does not wait on it.
fn hold(lab: &Lab, stream: &TcpStream) -> Process {
    Process::spawn(
        lab.guarded("sleep").arg("600").stdin(OwnedFd::from(stream.try_clone().unwrap())),
    )
}

/// Sends `x`, and has a guarded process wait for the answer.
fn ask(lab: &Lab, mut stream: &TcpStream) -> Process {
    stream.write_all(b"x").unwrap();
    wait_on(lab, stream)
}

#[track_caller]
fn assert_ends_alone(lab: &Lab, agent: &Agent, target: &str, mut client: Process) {
    assert_contains!(client.finish(), "Connection timed out");
    assert_eq!(lab.dial(target), Dial::Connected);
    assert_ne!(agent.address(target)["state"], "open");
}

#[test]
fn a_download_whose_flow_is_dropped_ends() {
    let (lab, agent) = guarded_lab(STALL_TIMEOUT);
    Answering::Slowly.serve(A);
    let file = lab.path("download");
    let curl = Process::captured(lab.guarded("curl").args(["-sSN", A, "-o"]).arg(&file));
    until("it downloads", || file.exists());
    Firewall::dropping_flows_to(A);
    assert_ends_alone(&lab, &agent, A, curl);
}

#[test]
fn a_write_on_a_pooled_connection_whose_flow_is_dropped_ends_at_the_limit() {
    together(2, |index| {
        let ((lab, agent), target) = (guarded_lab(STALL_TIMEOUT), [A, "[2001:db8::1]:80"][index]);
        let _server = Echo::start(target);
        let stream = pooled(&lab, target);
        let start = Instant::now();
        Firewall::dropping_flows_to(target);
        assert_ends_alone(&lab, &agent, target, ask(&lab, &stream));
        assert!(start.elapsed().as_secs() >= STALL_TIMEOUT);
    });
}

#[test]
fn connections_through_a_virtual_address_whose_backend_was_replaced_end() {
    let ((lab, agent), service) = (guarded_lab(STALL_TIMEOUT), "203.0.113.50:80");
    let route_to = |backend: &str| {
        sh(&format!(
            "nft 'table ip service {{ chain rules {{ type nat hook output priority -100; }}; }}'
             nft 'flush chain ip service rules; add rule ip service rules ip daddr 203.0.113.50 tcp dport 80 dnat to {backend}'"
        ))
    };
    let _backends = [A, B].map(Echo::start);
    route_to(A);
    let [reading, writing] = [(); 2].map(|()| pooled(&lab, service));
    route_to(B);
    lab.black_hole(A);
    for client in [wait_on(&lab, &reading), ask(&lab, &writing)] {
        assert_ends_alone(&lab, &agent, service, client);
    }
}

fn keepalive(idle: u64, interval: u64, probes: u32) -> TcpKeepalive {
    let [idle, interval] = [idle, interval].map(Duration::from_secs);
    TcpKeepalive::new().with_time(idle).with_interval(interval).with_retries(probes)
}

#[test]
fn a_write_ends_though_its_socket_has_keepalive_times_of_its_own() {
    let ((lab, agent), _server) = (guarded_lab(STALL_TIMEOUT), Echo::start(A));
    let stream = pooled(&lab, A);
    SockRef::from(&stream).set_tcp_keepalive(&keepalive(10, 10, 9)).unwrap();
    Firewall::dropping_flows_to(A);
    assert_ends_alone(&lab, &agent, A, ask(&lab, &stream));
}

#[test]
fn a_readers_own_quicker_keepalive_is_not_put_off() {
    let ((lab, agent), _server) = (guarded_lab(60), Echo::start(A));
    let stream = pooled(&lab, A);
    SockRef::from(&stream).set_tcp_keepalive(&keepalive(5, 1, 3)).unwrap();
    Firewall::dropping_flows_to(A);
    assert_ends_alone(&lab, &agent, A, wait_on(&lab, &stream));
}

#[test]
fn tuned_sysctls_are_not_taken_for_the_choice_of_a_sockets_owner() {
    let ((lab, agent), _server) = (guarded_lab(STALL_TIMEOUT), Echo::start(A));
    sh("cd /proc/sys/net/ipv4
        echo 600 > tcp_keepalive_time; echo 30 > tcp_keepalive_intvl; echo 5 > tcp_keepalive_probes");
    let streams = [(); 2].map(|()| pooled(&lab, A));
    streams.iter().for_each(|stream| SockRef::from(stream).set_keepalive(true).unwrap());
    Firewall::dropping_flows_to(A);
    for client in [wait_on(&lab, &streams[0]), ask(&lab, &streams[1])] {
        assert_ends_alone(&lab, &agent, A, client);
    }
}

#[test]
fn dropped_flows_end_in_another_network_namespace() {
    let ((lab, _agent), _server) = (guarded_lab(STALL_TIMEOUT), Echo::start(A));
    Host::behind_gateway("veth", 1).run(|| {
        let sockets = Sockets::of(&lab.guarded);
        let [reading, writing] = [(); 2].map(|()| {
            let socket = sockets.make(false, false);
            socket.connect(&address(A).into()).unwrap();
            TcpStream::from(socket)
        });
        Firewall::dropping_flows_to(A);
        for mut client in [wait_on(&lab, &reading), ask(&lab, &writing)] {
            assert_contains!(client.finish(), "Connection timed out");
        }
        assert_eq!(sockets.dial(A), Dial::Connected);
    });
}

#[test]
fn a_write_into_a_path_mtu_black_hole_ends_though_small_packets_pass() {
    let ((lab, agent), _server) = (guarded_lab(STALL_TIMEOUT), Echo::start(A));
    let mut stream = pooled(&lab, A);
    Firewall::with("tcp dport 80 meta length > 1000 drop");
    stream.write_all(&[b'x'; 1_400]).unwrap();
    assert_ends_alone(&lab, &agent, A, wait_on(&lab, &stream));
}

#[test]
fn a_reader_and_a_writer_outlast_a_shorter_outage_of_their_peer_or_of_their_flows() {
    let outcomes = together(2, |index| {
        let ((lab, _agent), server) = (guarded_lab(10), Echo::start(A));
        let [reading, writing] = [(); 2].map(|()| pooled(&lab, A));
        let outage = match index {
            0 => Firewall::with("tcp dport 80 drop; tcp sport 80 drop"),
            _ => Firewall::dropping_flows_to(A),
        };
        let (mut reader, mut writer) = (wait_on(&lab, &reading), ask(&lab, &writing));
        // The kernel's own retransmissions come at 6.5 s, and next at 13 s, which is past the limit.
        sleep(ms(7_000));
        outage.remove();
        let answer = writer.finish();
        server.say_and_close("y");
        (answer, reader.finish())
    });
    assert_eq!(outcomes, vec![("x".to_owned(), "y".to_owned()); 2]);
}

#[test]
fn no_conversation_is_ended_on_a_link_that_loses_30_percent_each_way() {
    let lab = Lab::new();
    let config = discovering("stall_timeout = 20\nfailure_threshold = 5", "");
    let (_server, _agent) = (Echo::start(A), lab.agent_with(&config, Launch::Root, |_| {}));
    // Among so many, a few lose every retransmission that the kernel sends in 20 s.
    let streams: Vec<_> = (0..200).map(|_| pooled(&lab, A)).collect();
    Firewall::with("ip daddr 192.0.2.0/24 numgen random mod 10 < 3 drop");
    let end = Instant::now() + ms(25_000);
    let errors = together(streams.len(), |index| {
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            streams[index].set_read_timeout(Some(left + ms(1))).unwrap();
            match echo(&streams[index]) {
                Ok(()) | Err(ErrorKind::WouldBlock) => sleep(ms(100)),
                Err(error) => return Some(error),
            }
        }
        None
    });
    assert_eq!(errors.into_iter().flatten().collect::<Vec<_>>(), []);
}

#[test]
fn a_long_poll_and_a_write_to_a_paused_server_outlast_the_limit() {
    let ((lab, _agent), server) = (guarded_lab(STALL_TIMEOUT), Echo::start(A));
    let [polling, uploading] = [(); 2].map(|()| pooled(&lab, A));
    server.set_frozen(true);
    uploading.set_nonblocking(true).unwrap();
    while (&uploading).write(&[b'x'; 65_536]).is_ok() {}
    uploading.set_nonblocking(false).unwrap();
    let mut clients = [ask(&lab, &polling), wait_on(&lab, &uploading)];
    sleep(Duration::from_secs(3 * STALL_TIMEOUT));
    server.set_frozen(false);
    assert_eq!(clients.each_mut().map(Process::finish), ["x", "x"]);
}

#[test]
fn an_idle_connection_and_a_paused_reader_outlast_a_long_outage_of_their_flows() {
    let ((lab, _agent), server) = (guarded_lab(3), Echo::start(A));
    let mut clients = ["", "echo -n unread, >&3;"].map(|first| {
        let script = format!("exec 3<>/dev/tcp/192.0.2.10/80; {first} read; echo -n x >&3; read -d x -u 3 && echo -n ${{REPLY}}alive");
        Process::captured(lab.guarded("bash").args(["-c", &script]))
    });
    until("both have connected", || server.connections() == 2);
    server.await_echoes(1);
    let outage = Firewall::dropping_flows_to(A);
    // This is longer than the idle time of the keepalive that the agent gives, plus the limit.
    sleep(ms(14_000));
    outage.remove();
    assert_eq!(clients.each_mut().map(Process::finish), ["alive", "unread,alive"]);
}

#[test]
fn an_idle_connection_keeps_its_entry_in_a_nat_only_with_the_agent() {
    // With this limit the agent has a keepalive probe sent every 6 s.
    let echoes = alone_and_guarded(&config(2), |lab| {
        let _server = Echo::start(A);
        Firewall::forgetful_nat(Duration::from_secs(9));
        let stream = pooled(lab, A);
        let _holder = hold(lab, &stream);
        sleep(ms(16_000));
        stream.set_read_timeout(Some(ms(3_000))).unwrap();
        echo(&stream)
    });
    assert_eq!(echoes, [Err(ErrorKind::WouldBlock), Ok(())]);
}

#[test]
fn the_agents_keepalive_gives_up_no_sooner_than_the_kernels_and_replaces_nobodys_own() {
    let ((lab, _agent), _server) = (guarded_lab(2), Echo::start(A));
    let times = |stream: &TcpStream| {
        let socket = SockRef::from(stream);
        let (idle, interval) = (socket.tcp_keepalive_time(), socket.tcp_keepalive_interval());
        let probes = u64::from(socket.tcp_keepalive_retries().unwrap());
        (idle.unwrap().as_secs(), interval.unwrap().as_secs(), probes)
    };
    let [own, plain] = [(); 2].map(|()| pooled(&lab, A));
    SockRef::from(&own).set_tcp_keepalive(&keepalive(300, 20, 4)).unwrap();
    let _holders = [&own, &plain].map(|stream| hold(&lab, stream));
    until("it has a keepalive", || SockRef::from(&plain).keepalive().unwrap());
    let (_, interval, probes) = times(&plain);
    assert!(interval * probes >= 7_200 + 75 * 9, "{probes} probes, {interval} s apart");
    assert_eq!(times(&own), (300, 20, 4));
}

/// Begins one outage after another, so that the kill finds a connection at every stage. Returns the
/// clients that are still connected then.
fn kill_during_outages(
    lab: &Lab,
    mut agent: Agent,
    targets: &[String],
) -> Vec<(Process, TcpStream)> {
    let mut clients = Vec::new();
    for target in targets {
        let [reading, writing] = [(); 2].map(|()| pooled(lab, target));
        lab.black_hole(target);
        clients.extend([(wait_on(lab, &reading), reading), (ask(lab, &writing), writing)]);
        sleep(ms(250));
    }
    agent.process.signal(Signal::SIGKILL);
    agent.process.wait();
    clients.retain(|(_, stream)| stream.peer_addr().is_ok());
    clients
}

#[test]
fn an_agent_that_is_killed_between_cuts_leaves_nothing_that_ends_a_connection_early() {
    let lab = Lab::new();
    let targets: Vec<_> = (8_000..8_024).map(|port| format!("192.0.2.10:{port}")).collect();
    let servers: Vec<_> = targets.iter().map(|target| Echo::start(target)).collect();
    // A cut sets a timeout for a moment, and on a busy machine the kill may fall into one. A timeout
    // that stayed for as long as the gap between two outages would be found by every try.
    let has_timeout =
        |stream: &TcpStream| SockRef::from(stream).tcp_user_timeout().unwrap().is_some();
    let try_once = |_| {
        sh("nft flush ruleset");
        let agent = lab.agent_with(&config(STALL_TIMEOUT), Launch::Root, |_| {});
        let clients = kill_during_outages(&lab, agent, &targets);
        (!clients.iter().any(|(_, stream)| has_timeout(stream))).then_some(clients)
    };
    let mut clients = (0..10).find_map(try_once).expect("a timeout was left behind every time");
    assert!(clients.len() >= 4, "the youngest were not due yet");

    sleep(ms(12_000));
    servers.iter().for_each(|server| server.say_and_close("x"));
    sh("nft flush ruleset");
    let outcomes: Vec<_> = clients.iter_mut().map(|(client, _)| client.finish()).collect();
    assert_eq!(outcomes, vec!["x"; clients.len()]);
}
