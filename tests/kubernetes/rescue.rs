//! A waiting connect that is moved to another backend keeps to the node's NAT and to its rules.
//!
//! These run on the cluster of `backends.rs`. Each client starts only once its backend is dark, so
//! its first calls go through kube-proxy, and some of them have to be moved.

use breaker_tests::together;
use serde_json::json;

use crate::{
    backends::service,
    cluster::{Cluster, eventually, list},
    load::Call,
};

const PAIR: &str = "10.96.2.1:80";

pub fn in_each_mode_of_kube_proxy(cluster: &Cluster) {
    cluster.apply(&list([service("moved", PAIR, "moved", 8080)]));
    let backend = |name| {
        (json!({"name": name, "labels": {"moved": "yes"}}), 1, "exec workload serve 8080".into())
    };
    cluster.start_workloads(&[backend("live"), backend("dead")]);
    for (mode, options) in [("iptables", ""), ("nftables", "--masquerade-all")] {
        restart_kube_proxy(cluster, mode, options);
        let names = ["free", "limited", "barred"].map(|name| format!("{name}-{mode}"));
        cluster.start_workloads(
            &names.each_ref().map(|name| (json!({"name": name}), 1, "sleep 3600".into())),
        );
        let [free, limited, barred] = &names;
        let [live, dead, free_ip, limited_ip, barred_ip] =
            ["live", "dead", free, limited, barred].map(|pod| cluster.ip_of(&format!("pod/{pod}")));
        // As a network plugin's rules do, these let by whatever conntrack calls established.
        cluster.filter_between_pods(&format!(
            "ip saddr {dead} drop; ct state established accept; ip saddr {limited_ip} ip daddr {live} drop
             ip saddr {barred_ip} ct original ip daddr 10.96.2.1 drop"
        ));
        let rescued = || {
            cluster.metrics().lines().find(|it| it.starts_with("breaker_rescued")).map(String::from)
        };
        let before = rescued();
        for calls in together(2, |index| burst(cluster, [limited, barred][index], PAIR)) {
            assert!(calls.iter().all(|call| call.result.is_err()), "{mode}: {calls:?}");
        }
        assert_ne!(
            rescued(),
            before,
            "{mode}: none was moved to the backend that it may not reach"
        );

        let direct = format!("{dead}:8080");
        let bursts: [(&str, &str); 3] = [(free, PAIR), ("live", PAIR), (free, &direct)];
        let calls = together(3, |index| burst(cluster, bursts[index].0, bursts[index].1));
        let [of_free, of_itself, direct] = &calls[..] else { unreachable!() };
        // Whoever dials a backend by its own address wants no other.
        assert!(direct.iter().all(|call| call.result.is_err()), "{mode}: {direct:?}");
        for calls in [of_free, of_itself] {
            assert!(calls.iter().all(|call| call.result.is_ok()), "{mode}: {calls:?}");
            assert!(calls.iter().any(|call| call.took > 1.0), "{mode}: none was moved: {calls:?}");
        }
        // The backend sees the same source on a call that was moved as on one that was not.
        for call in of_free.iter().filter(|call| call.took > 1.0) {
            let is_own = call.result == Ok(format!("live from {free_ip}"));
            assert_eq!(is_own, options.is_empty(), "{mode}: {call:?}");
        }
        cluster.filter_between_pods("");
        cluster.sh(&format!(
            "kubectl delete pods {}; kubectl breaker reset {dead}:8080",
            names.join(" ")
        ));
    }
}

/// The calls that a pod begins in its first two seconds.
fn burst(cluster: &Cluster, pod: &str, target: &str) -> Vec<Call> {
    let output = cluster.attempt(&format!(
        "kubectl exec {pod} -- timeout 5.5 workload call burst {target} --path /peer --every 0.05"
    ));
    let mut calls: Vec<_> = output.lines().filter_map(|line| Call::parse(line, "burst")).collect();
    let first = calls.iter().map(|call| call.began).reduce(f64::min).expect("it has made no call");
    calls.retain(|call| call.began < first + 2.0);
    calls
}

fn restart_kube_proxy(cluster: &Cluster, mode: &str, options: &str) {
    cluster.sh(&format!(
        "cd $HOME; kill $(cat kube-proxy.pid); kube-proxy --cleanup >/dev/null 2>&1 || true
         kube-proxy --kubeconfig $KUBECONFIG --proxy-mode {mode} {options} --cluster-cidr 10.88.0.0/16 \
             --bind-address 10.77.0.1 --conntrack-max-per-core 0 --oom-score-adj 0 >log/kube-proxy.log 2>&1 &
         echo $! >kube-proxy.pid"
    ));
    eventually("the Service has both backends", || {
        let pages = cluster.attempt(&format!("for _ in $(seq 12); do busybox timeout 0.3 busybox wget -q -O - http://{PAIR}/ || break; done"));
        pages.contains("live") && pages.contains("dead")
    });
}
