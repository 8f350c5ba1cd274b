//! Connections that have stalled, meet silence or are waited on, and the healthy ones that look the same.

use std::net::SocketAddr;

use breaker_core::*;

use crate::rig::*;

const PLAIN: SocketAddr = SocketAddr::new(X.ip(), 80);

/// What `exec` uses with no config.
pub fn job_layout() -> Layout {
    let (stall_timeout, reset_timeout) = (Some(secs(20.0)), secs(3.0));
    let defaults = Policy { enabled: true, stall_timeout, reset_timeout, ..Policy::default() };
    Layout { defaults, discover: true, steer_within_names: true, ..Layout::default() }
}

fn connection(id: u64, address: SocketAddr) -> Connection {
    Connection { id, address, scope: SHARED }
}

/// A write stalls on a connection that had sent and resent so many segments before.
fn stall(rig: &mut Rig, earlier: (u32, u32)) -> Time {
    let since = rig.now;
    let stall = WriteStall { since, lapses: since + secs(60.0), earlier, has_own_timeout: false };
    rig.send(Event::Stalled(connection(1, X), stall));
    since
}

fn patience(rig: &Rig, since: Time) -> Option<u64> {
    rig.write_cuts.get(&1).map(|cut| cut.deadline.since(since).as_secs())
}

#[test]
fn a_write_that_stalls_alone_is_cut_and_trips_nothing() {
    let mut rig = Rig::new(job_layout());
    rig.dials_end(Ending::Established);
    let since = stall(&mut rig, (100, 1));
    rig.wait(30.0);
    assert_eq!((patience(&rig, since), rig.transitions.len(), rig.syns.len()), (Some(20), 0, 3));
    assert!(!rig.write_cuts[&1].delays_retransmission);
}

#[test]
fn a_stall_trips_its_address_only_once_it_has_lasted_and_every_dial_has_failed() {
    let mut rig = Rig::new(job_layout());
    rig.dials_end(Ending::TimedOut);
    stall(&mut rig, (100, 1));
    rig.wait(9.5);
    assert!(!rig.refuses(X, SHARED));
    rig.wait(1.5);
    assert!(rig.refuses(X, SHARED) && rig.write_cuts[&1].delays_retransmission);
    rig.dials_end(Ending::Established);
    rig.wait(1.1);
    assert!(!rig.refuses(X, SHARED) && !rig.write_cuts[&1].delays_retransmission);
}

#[test]
fn earlier_losses_or_dials_that_fail_now_and_then_buy_a_write_more_time() {
    let mut rig = Rig::new(job_layout());
    let since = stall(&mut rig, (20, 6));
    assert_eq!(patience(&rig, since), Some(160));

    let mut rig = Rig::new(job_layout());
    let since = stall(&mut rig, (1, 0));
    for ending in [Ending::Established, Ending::TimedOut] {
        rig.dials_end(ending);
        rig.wait(if ending == Ending::Established { 5.5 } else { 2.0 });
    }
    assert_eq!(patience(&rig, since), Some(160));
}

#[test]
fn a_cut_is_taken_back_when_the_stall_ends_or_lapses_or_an_operator_says_so() {
    for case in 0..4 {
        let mut rig = Rig::new(job_layout());
        stall(&mut rig, (0, 0));
        match case {
            0 => rig.send(Event::StallEnded(connection(1, X))),
            1 => rig.wait(61.0),
            2 => rig.send(Event::Paused(true)),
            _ => rig.send(Event::Command(Target::Address(X), Command::ForceClosed(Time::NEVER))),
        }
        assert!(rig.write_cuts.is_empty(), "{case}");
    }
}

/// A program's connections, with a kernel and a shell that carry out the model's orders.
struct Program {
    rig: Rig,
    sockets: Vec<SocketState>,
    waiting: Waiting,
    answers_probes: bool,
    probes: u32,
    /// Each connection that was cut, with the second at which that happened.
    cuts: Vec<(u64, ConnectionOrder, u64)>,
    began: Time,
}

impl Program {
    fn under(layout: Layout, waiting: Waiting) -> Self {
        let rig = Rig::new(layout);
        let began = rig.now;
        Self {
            rig,
            sockets: Vec::new(),
            waiting,
            answers_probes: true,
            probes: 0,
            cuts: Vec::new(),
            began,
        }
    }

    fn blocked() -> Self {
        Self::under(job_layout(), Waiting::Blocked)
    }

    /// It sends a first message, which is a ClientHello on port 443.
    fn ask(&mut self, id: u64, address: SocketAddr) {
        self.sockets.push(SocketState {
            connection: connection(id, address),
            is_connecting: false,
            has_unacknowledged: false,
            has_unread: false,
            sending: 1_000,
            bytes_received: 0,
            last_sent: Some(self.rig.now),
            last_received: None,
            last_heard: self.rig.now,
            round_trip: secs(0.01),
        });
    }

    fn receive(&mut self, bytes: u64) {
        let (socket, now) = (self.sockets.last_mut().unwrap(), self.rig.now);
        (socket.last_received, socket.last_heard) = (Some(now), now);
        socket.bytes_received += bytes;
    }

    fn run(&mut self, seconds: f64) {
        for _ in 0..(seconds * 4.0) as u32 {
            self.rig.wait(0.25);
            self.rig.scan(self.sockets.clone());
            for (Connection { id, .. }, order) in std::mem::take(&mut self.rig.orders) {
                let ConnectionOrder::Inspect(keepalive) = order else {
                    self.sockets.retain(|socket| socket.connection.id != id);
                    self.cuts.push((id, order, self.rig.now.since(self.began).as_secs()));
                    continue;
                };
                let sends =
                    |terms: &Keepalive| self.waiting != Waiting::No || !terms.only_if_awaited;
                let probed = keepalive.filter(sends).map(|_| self.rig.now);
                self.probes += u32::from(probed.is_some());
                let socket =
                    self.sockets.iter_mut().find(|socket| socket.connection.id == id).unwrap();
                socket.last_heard =
                    probed.filter(|_| self.answers_probes).unwrap_or(socket.last_heard);
                let owner = Some(Owner { pid: 1, program: "curl".into(), waiting: self.waiting });
                self.rig.send(Event::Inspected { id, owner, probed });
            }
        }
    }

    fn waits(&self) -> Vec<WaitState> {
        self.rig.model.waits(self.rig.now).iter().map(|wait| wait.state).collect()
    }
}

#[test]
fn a_download_whose_flow_has_died_times_out_within_25_seconds_and_trips_nothing() {
    for quiet in [0, 100] {
        let mut curl = Program::blocked();
        curl.rig.dials_end(Ending::Established);
        curl.ask(1, PLAIN);
        curl.receive(10_000);
        curl.run(quiet as f64);
        curl.answers_probes = false;
        curl.run(60.0);
        let [(_, ConnectionOrder::TimeOut, at)] = curl.cuts[..] else { panic!("{:?}", curl.cuts) };
        assert!((20..25).contains(&(at - quiet)), "{at}");
        assert!(curl.rig.transitions.is_empty());
    }
}

#[test]
fn a_long_poll_and_one_whose_outage_is_shorter_than_the_limit_live_and_cost_no_dial() {
    let mut curl = Program::blocked();
    curl.ask(1, PLAIN);
    curl.run(3_600.0);
    assert_eq!((curl.rig.syns.len(), curl.waits()), (0, vec![WaitState::Unanswered]));
    for _ in 0..10 {
        curl.answers_probes = false;
        curl.run(19.75);
        curl.answers_probes = true;
        curl.run(7.25);
    }
    assert_eq!(curl.cuts, []);
}

#[test]
fn an_idle_connection_is_probed_once_a_minute_and_never_cut_or_listed() {
    let mut pool = Program::under(job_layout(), Waiting::No);
    pool.ask(1, PLAIN);
    pool.receive(100);
    pool.run(601.0 + 5.0);
    assert_eq!(pool.probes, 10);
    pool.answers_probes = false;
    pool.run(7_200.0);
    assert_eq!((pool.probes, pool.cuts.len(), pool.waits().len()), (10 + 32, 0, 0));
}

#[test]
fn a_lone_client_hello_waits_for_stall_timeout_and_trips_nothing() {
    let mut curl = Program::blocked();
    curl.ask(1, X);
    curl.run(60.0);
    assert_eq!(
        (&curl.cuts[..], curl.rig.transitions.len()),
        (&[(1, ConnectionOrder::Abort(Fault::Silence), 20)][..], 0)
    );
    assert_eq!(curl.rig.syns, []);
}

#[test]
fn a_frozen_server_trips_and_only_an_answer_closes_its_circuit() {
    let mut clients = Program::blocked();
    (1..=2).for_each(|id| clients.ask(id, X));
    clients.run(9.5);
    assert!(!clients.rig.refuses(X, SHARED));
    clients.run(3.0);
    assert!(clients.rig.refuses(X, SHARED) && clients.cuts.iter().map(|cut| cut.2).eq([12, 12]));
    clients.run(10.0);
    clients.rig.handshakes(3, X, SHARED, Ending::Established);
    clients.rig.send(Event::Reached(X));
    assert!(clients.rig.rules[&(X, SHARED)].open_until.is_some());
    clients.ask(3, X);
    clients.receive(100);
    clients.run(0.25);
    assert_eq!((clients.rig.last_cause(), clients.rig.syns.len()), (&Cause::Answered, 0));
}

#[test]
fn a_queue_that_moves_is_alive_though_no_scan_sees_an_answer() {
    let mut clients = Program::blocked();
    (0..70).for_each(|id| clients.ask(id, X));
    clients.run(1.0);
    for _ in 0..70 {
        clients.rig.counts.last_answer = clients.rig.now + secs(0.1);
        clients.sockets.remove(0);
        clients.run(1.0);
    }
    assert_eq!((clients.cuts.len(), clients.rig.transitions.len()), (0, 0));
}

#[test]
fn answers_to_later_connections_do_not_keep_a_lost_client_hello_waiting() {
    let mut clients = Program::blocked();
    clients.ask(0, X);
    for id in 1..30 {
        clients.run(1.25);
        clients.ask(id, X);
        clients.run(0.75);
        clients.receive(100);
    }
    assert_eq!((clients.cuts.len(), clients.cuts[0].2, clients.rig.transitions.len()), (1, 20, 0));
}

fn with_max_wait(waiting: Waiting) -> Program {
    let mut layout = job_layout();
    layout.defaults.max_wait = Some(secs(30.0));
    let mut program = Program::under(layout, waiting);
    program.ask(1, PLAIN);
    program
}

#[test]
fn max_wait_ends_a_hang_and_a_trickle_but_not_a_slow_download_or_an_idle_connection() {
    for (waiting, bytes_a_second, is_cut) in [
        (Waiting::Blocked, 0, true),
        (Waiting::Blocked, 2, true),
        (Waiting::Blocked, 500, false),
        (Waiting::No, 0, false),
    ] {
        let mut program = with_max_wait(waiting);
        for second in 0..90 {
            if bytes_a_second > 0 && !program.sockets.is_empty() {
                program.receive(bytes_a_second);
            }
            program.run(1.0);
            if (second, bytes_a_second) == (20, 2) {
                assert!(matches!(
                    program.waits()[..],
                    [WaitState::Trickling { bytes_per_second: 1.0..3.0 }]
                ));
            }
        }
        let cuts: Vec<_> = program
            .cuts
            .iter()
            .map(|(_, order, at)| (order.clone(), (30..32).contains(at)))
            .collect();
        assert_eq!(
            cuts,
            Vec::from_iter(is_cut.then_some((ConnectionOrder::Abort(Fault::NoProgress), true)))
        );
    }
}

#[test]
fn max_wait_counts_from_when_somebody_starts_to_wait() {
    let mut program = with_max_wait(Waiting::No);
    program.run(300.0);
    program.waiting = Waiting::Blocked;
    program.run(29.0);
    assert_eq!(program.cuts, []);
}

#[test]
fn max_wait_for_one_host_leaves_the_others_alone() {
    let pattern = HostPattern::Name(NamePattern { name: "slow.example.com".into(), port: None });
    let mut program = Program::under(
        Layout { max_waits: vec![(pattern, secs(10.0))], ..job_layout() },
        Waiting::Blocked,
    );
    program.rig.send(Event::Named("slow.example.com".into(), vec![X.ip()]));
    program.ask(1, PLAIN);
    program.ask(2, SocketAddr::new(Y.ip(), 80));
    program.run(60.0);
    assert_eq!(program.cuts, [(1, ConnectionOrder::Abort(Fault::NoProgress), 10)]);
}

#[test]
fn a_look_up_is_reported_only_while_its_latest_try_has_failed() {
    let mut rig = Rig::new(job_layout());
    for name in ["lost", "broken", "fine"] {
        rig.send(Event::Queried(name.into()));
    }
    rig.send(Event::LookupFailed("broken".into()));
    rig.send(Event::Named("fine".into(), Vec::new()));
    rig.wait(2.0);
    let failed: Vec<_> = rig.model.tables().failed_lookups(rig.now).collect();
    assert_eq!(
        failed,
        [("broken", LookupProblem::ServerFailure, 1), ("lost", LookupProblem::NoAnswer, 1)]
    );
}

#[test]
fn a_reader_that_is_often_caught_between_two_polls_is_timed_out_all_the_same() {
    let mut git = Program::blocked();
    git.ask(1, PLAIN);
    git.answers_probes = false;
    for second in 0..30 {
        git.waiting = if second % 3 == 2 { Waiting::No } else { Waiting::Blocked };
        git.run(1.0);
    }
    assert!(matches!(git.cuts[..], [(1, ConnectionOrder::TimeOut, 20..=25)]), "{:?}", git.cuts);
}

#[test]
fn a_client_that_retries_soon_after_its_cut_is_refused_while_the_address_is_down() {
    let mut rig = Rig::new(job_layout());
    rig.dials_end(Ending::TimedOut);
    stall(&mut rig, (100, 1));
    rig.wait(22.0);
    rig.send(Event::StallEnded(connection(1, X)));
    rig.send(Event::Broken(X, SHARED, Fault::Stalled));
    rig.wait(5.0);
    assert!(rig.refuses(X, SHARED));
}
