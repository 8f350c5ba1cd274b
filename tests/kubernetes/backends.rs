//! The table of `docs/services.md`: what one backend's trouble costs a Service's clients.
//!
//! The rows run side by side on one node. Each has a Service of its own, on a port of its own of the
//! same three pods, and each client has a twin that calls the same Service from an unguarded pod.

use std::ops::Range;

use breaker_tests::assert_contains;
use serde_json::{Value, json};

use crate::{
    cluster::{AGENT, Cluster, enforcing, eventually, list},
    load::{Load, failures, now, sleep_until},
    rescue,
};

/// Each Service, with the label that selects its pods and the options of its busy client, if it has one.
const SERVICES: [(&str, &str, Option<&str>); 14] = [
    ("busy", "three", Some("")),
    ("rare", "three", None),
    ("pinned", "three", None),
    ("deleted", "doomed", None),
    ("leaving", "leaving", None),
    ("frozen", "three", Some("")),
    ("frozen-tls", "three", Some("--path tls")),
    ("pair", "two", None),
    ("blip", "three", Some("--timeout 20 --every 0.2")),
    ("slow-start", "three", Some("--every 0.2")),
    ("all-slow", "three", Some("--every 0.2")),
    ("one-way", "three", Some("--path /never --every 0.2")),
    ("forced", "spare", Some("")),
    ("idle", "three", None),
];
/// The connections that are kept: each one's name, Service, backend and kind.
const PINNED: [(&str, &str, &str, &str); 6] = [
    ("dark-http2", "pinned", "b", "http2"),
    ("dark-query", "pinned", "b", "query"),
    ("deleted-http2", "deleted", "doomed", "http2"),
    ("deleted-query", "deleted", "doomed", "query"),
    ("leaving-http2", "leaving", "leaving", "http2"),
    ("leaving-query", "leaving", "leaving", "query"),
];
const LASTS: f64 = 60.0;
/// The ten twins share one pod, since nothing tells unguarded pods apart.
const TWIN: &str = "twin";

fn number(service: &str) -> usize {
    SERVICES.iter().position(|it| it.0 == service).unwrap() + 1
}

fn port(service: &str) -> usize {
    8000 + number(service)
}

fn address(service: &str) -> String {
    format!("10.96.1.{}:80", number(service))
}

/// A Service with no annotation.
pub fn service(name: &str, address: &str, label: &str, port: usize) -> Value {
    let (ip, selector) = (address.strip_suffix(":80").unwrap(), json!({label: "yes"}));
    let spec =
        json!({"clusterIP": ip, "selector": selector, "ports": [{"port": 80, "targetPort": port}]});
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
}

fn start_backends(cluster: &Cluster) {
    let services =
        SERVICES.map(|(name, label, _)| service(name, &address(name), label, port(name)));
    cluster.apply(&list(services));
    let backend = |name: &str, labels: &[&str]| {
        let own = SERVICES.iter().filter(|(_, label, _)| labels.contains(label));
        let tls = |service: &str| if service.ends_with("tls") { "--tls" } else { "" };
        let script: String =
            own.map(|it| format!("workload serve {} {} &\n", port(it.0), tls(it.0))).collect();
        let labels: Value = labels.iter().map(|&label| (label, "yes")).collect();
        (
            json!({"name": name, "labels": labels}),
            1,
            format!("touch /tmp/{}.slow; {script} sleep 3600; true", port("all-slow")),
        )
    };
    cluster.start_workloads(&[
        backend("a", &["three", "two", "doomed", "leaving", "spare"]),
        backend("b", &["three", "two"]),
        backend("c", &["three"]),
        backend("doomed", &["doomed"]),
        backend("leaving", &["leaving"]),
        backend("spare", &["spare"]),
    ]);
}

fn start_clients(cluster: &Cluster) {
    let busy = SERVICES.iter().filter_map(|&(name, _, options)| {
        Some(format!("workload call {name} {} {} &\n", address(name), options?))
    });
    let pinned = PINNED.map(|(name, service, backend, kind)| {
        format!("workload pin {name} {} {backend} {kind} &\n", address(service))
    });
    let one: String = busy.chain(pinned).collect();
    let of_ten = |index: usize| {
        let (rare, pair) = (address("rare"), address("pair"));
        format!(
            "workload call pair{index} {pair} --every 0.667 &
             (sleep {}; exec workload call rare{index} {rare} --every 5) &\n",
            index as f64 / 2.0
        )
    };
    let unguarded = json!({"name": TWIN, "annotations": {"breaker-agent/enabled": "false"}});
    let mut pods = vec![(unguarded, (0..10).map(of_ten).collect::<String>() + &one)];
    pods.push((json!({"name": "client"}), one));
    pods.extend((0..10).map(|index| (json!({"name": format!("client{index}")}), of_ten(index))));
    cluster.start_workloads(&Vec::from_iter(
        pods.into_iter().map(|(pod, script)| (pod, 1, script + "wait")),
    ));
    for (pod, (name, ..)) in PINNED.iter().flat_map(|it| [("client", it), (TWIN, it)]) {
        Load::of(cluster, pod, name).first(0.0, |result| result.is_ok());
    }
}

/// The calls that failed and all the calls, with the agent and then without.
fn failed(cluster: &Cluster, service: &str, time: Range<f64>) -> [(usize, usize); 2] {
    let has_ten = SERVICES[number(service) - 1].2.is_none();
    let suffixes =
        if has_ten { Vec::from_iter((0..10).map(|n| n.to_string())) } else { vec![String::new()] };
    [true, false].map(|is_guarded| {
        let calls = suffixes.iter().flat_map(|suffix| {
            let pod = if is_guarded { format!("client{suffix}") } else { TWIN.into() };
            Load::of(cluster, &pod, &format!("{service}{suffix}")).during(time.clone())
        });
        let calls = Vec::from_iter(calls);
        let (lost, slow) = (failures(&calls), calls.iter().filter(|call| call.took > 1.0).count());
        let first = lost
            .iter()
            .take(8)
            .map(|call| format!("{:.1} s {:?}", call.began - time.start, call.result));
        let first = if is_guarded { Vec::from_iter(first) } else { Vec::new() };
        let side = if is_guarded { "with the agent" } else { "without" };
        println!(
            "{service}, {side}: {} of {} failed and {slow} took over 1 s {first:?}",
            lost.len(),
            calls.len()
        );
        (lost.len(), calls.len())
    })
}

/// How long after `since` the kept connection has ended, with the agent and then without.
fn ended(cluster: &Cluster, name: &str, since: f64) -> [Option<f64>; 2] {
    let times = ["client", TWIN].map(|pod| {
        let mut calls = Load::of(cluster, pod, name).calls().into_iter();
        let end =
            calls.find(|call| call.result.as_ref().is_err_and(|why| why.starts_with("ended")));
        end.map(|call| call.began - since)
    });
    println!(
        "{name}: it ended after {:.1?} s with the agent, and {:.1?} s without",
        times[0], times[1]
    );
    times
}

#[test]
fn one_backends_trouble_fails_next_to_no_call_and_its_look_alikes_lose_nothing() {
    let cluster = Cluster::start();
    cluster.install(&enforcing());
    start_backends(&cluster);
    start_clients(&cluster);
    assert_eq!(cluster.fleet()["down"], json!([]));
    let began = cause_trouble(&cluster);
    let gone = delete_pods(&cluster);
    ask_as_the_operator_on_call(&cluster, began);
    sleep_until(began + LASTS + 3.0);

    let rows = ["busy", "rare", "pair", "blip", "slow-start", "all-slow"];
    let [busy, rare, pair, blip, slow_start, all_slow] =
        rows.map(|row| failed(&cluster, row, began - 1.0..began + LASTS - 1.0));
    let frozen =
        ["frozen", "frozen-tls"].map(|row| failed(&cluster, row, began + 10.0..began + LASTS));
    let stalled = ["dark-http2", "dark-query"].map(|name| ended(&cluster, name, began));
    let deleted = ["deleted-http2", "deleted-query"].map(|name| ended(&cluster, name, gone));
    let leaving = ["leaving-http2", "leaving-query"].map(|name| ended(&cluster, name, began));
    // A call may be between its handshake and its answer just as the backend goes dark.
    for [(with, _), (without, calls)] in [busy, rare, pair] {
        assert!(with <= 1 && without * 6 > calls, "{with} with the agent, {without} without");
    }
    for [(with, calls), (without, _)] in frozen {
        assert!(
            with * 50 <= calls && without * 6 > calls,
            "{with} with the agent, {without} without"
        );
    }
    assert_eq!([blip, slow_start, all_slow].map(|[(with, _), _]| with), [0; 3]);
    // The promise is 25 s, but the machine may be busy.
    assert!(stalled.iter().all(|it| matches!(it, [Some(15.0..30.0), None])), "{stalled:?}");
    assert!(deleted.iter().all(|it| matches!(it, [Some(..3.0), None])), "{deleted:?}");
    assert!(deleted.iter().all(|it| it[0] > Some(began - gone + 5.0)), "{deleted:?}");
    assert_eq!(leaving, [[None; 2]; 2]);
    for service in ["all-slow", "one-way"] {
        let explained = cluster.json(&format!("kubectl breaker status {service}.default --json"));
        assert_eq!(explained["node1"]["steered"], 0, "{service}");
    }

    recover(&cluster);
    rescue::in_each_mode_of_kube_proxy(&cluster);
}

fn signal_frozen(signal: &str) -> String {
    let [plain, tls] = ["frozen", "frozen-tls"].map(port);
    format!(
        "kubectl exec b -- sh -c 'kill -{signal} $(cat /tmp/{plain}.pid) $(cat /tmp/{tls}.pid)'"
    )
}

/// It is the answers that are dropped, as for a backend on another node. A SYN that is dropped on
/// its own node leaves no conntrack entry, so kube-proxy would choose anew when it is sent again.
fn black_hole(cluster: &Cluster, [b, doomed]: &[String; 2], everywhere: &[&str]) {
    let ports =
        ["busy", "rare", "pinned", "pair"].map(|service| port(service).to_string()).join(",");
    let more: String =
        everywhere.iter().map(|it| format!("tcp sport {} drop;", port(it))).collect();
    cluster.filter_between_pods(&format!(
        "ip saddr {b} tcp sport {{{ports}}} drop; ip saddr {doomed} drop; {more}"
    ));
}

/// Returns when the backends went dark.
fn cause_trouble(cluster: &Cluster) -> f64 {
    let ips = ["pod/b", "pod/doomed"].map(|pod| cluster.ip_of(pod));
    cluster.sh(&format!(
        "kubectl exec b -- touch /tmp/{}.slow; {}",
        port("slow-start"),
        signal_frozen("STOP"),
    ));
    black_hole(cluster, &ips, &["blip", "idle"]);
    let began = now();
    cluster.sh(&format!(
        "kubectl exec client -- sh -c 'timeout 20 workload call idle {} --every 0.5 >/tmp/idle 2>&1 &'",
        address("idle")
    ));
    sleep_until(began + 7.0);
    black_hole(cluster, &ips, &["idle"]);
    began
}

/// Returns when the dark pod was gone.
fn delete_pods(cluster: &Cluster) -> f64 {
    cluster.sh("kubectl delete pod doomed");
    let gone = now();
    cluster.sh(&format!(
        "kubectl delete pod leaving --grace-period 600 --wait=false
         kubectl exec b -- rm /tmp/{}.slow",
        port("slow-start")
    ));
    gone
}

fn ask_as_the_operator_on_call(cluster: &Cluster, began: f64) {
    let show = |command: &str| {
        let output = cluster.sh(command);
        println!("$ {command}\n{output}");
        output
    };
    let status = show("kubectl breaker status");
    for part in ["default/b", "a backend of busy.default", "a backend of frozen.default"] {
        assert_contains!(status, part);
    }
    let waits = show("kubectl breaker waits");
    assert!(now() > began + 20.0 || waits.contains("pinned.default"));
    assert!(show("kubectl breaker status pair.default").lines().count() < 50);
    for name in ["default/b", "default/client0", &format!("'busy.default ({})'", address("busy"))] {
        cluster.sh(&format!("kubectl breaker status {name}"));
    }
    eventually("the Service and its backend are told", || {
        let told = |object| cluster.events_of(object).contains("of busy.default is failing");
        told("service/busy") && told("pod/b")
    });
    assert_contains!(show("kubectl events --for service/busy"), "default/client");
    let metrics = cluster.metrics();
    assert_contains!(metrics, r#"{backend_of="pair.default",backend="default/b"} 10"#);

    cluster.sh("kubectl breaker force open default/spare");
    let forced = now() + 3.0;
    let pages =
        ["client", TWIN].map(|pod| Load::of(cluster, pod, "forced").tally(forced..forced + 4.0));
    assert_eq!(
        pages.each_ref().map(|it| Vec::from_iter(it.keys().map(String::as_str))),
        [vec!["a"], vec!["a", "spare"]]
    );
    cluster.sh("kubectl breaker reset default/spare");
    Load::of(cluster, "client", "forced").first(now(), |page| page == Ok("spare"));

    assert_contains!(show("kubectl breaker events | grep busy.default"), "steering its clients");

    assert_contains!(cluster.sh("kubectl exec client -- cat /tmp/idle"), "refused");
}

fn recover(cluster: &Cluster) {
    cluster.filter_between_pods("");
    cluster.sh(&signal_frozen("CONT"));
    let returned = now();
    for service in ["busy", "frozen"] {
        let waited = Load::of(cluster, "client", service).first(returned, |page| page == Ok("b"));
        println!("{service}: the backend had traffic {waited:.1} s after its return");
    }
    // Nobody has called the idle Service since it recovered.
    eventually("nothing is down", || cluster.fleet()["down"] == json!([]));
    println!("nothing was down {:.1} s after the return", now() - returned);
    assert_eq!(cluster.status(AGENT)["problems"], json!([]));
    cluster.sh("kubectl delete pods --all --grace-period 0 --force --wait=false");
}
