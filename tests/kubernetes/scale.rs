//! A large cluster's objects, with no pods behind them.

use std::net::Ipv4Addr;

use breaker_tests::together;
use serde_json::{Value, json};

use crate::cluster::{AGENT, Cluster, SLEEP, enforcing, eventually, list};

const SERVICES: u32 = 5_000;
const BACKENDS_EACH: u32 = 4;

fn objects(n: u32) -> [Value; 2] {
    let name = format!("service-{n}");
    let backends = (n * BACKENDS_EACH..(n + 1) * BACKENDS_EACH).map(|n| {
        let pod = json!({"kind": "Pod", "namespace": "default", "name": format!("{name}-7d4b9c8f6d-{n:05}"),
            "uid": format!("00000000-0000-4000-8000-{n:012}")});
        let address = Ipv4Addr::from_bits(Ipv4Addr::new(10, 100, 0, 1).to_bits() + n);
        json!({"addresses": [address], "nodeName": format!("worker-{}", n % 5_000), "targetRef": pod})
    });
    [
        json!({"apiVersion": "v1", "kind": "Service", "spec": {"ports": [{"port": 80}]},
            "metadata": {"name": name}}),
        json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
            "ports": [{"port": 8080}], "endpoints": Vec::from_iter(backends)}),
    ]
}

#[test]
fn five_thousand_services_fit_in_100_mib_and_cause_no_write() {
    let cluster = Cluster::start();
    cluster.install(&enforcing());
    cluster.start_pods(&[json!({"name": "a"})], SLEEP);
    // These two would only keep the machine busy. kube-proxy's rules stay.
    cluster.sh("kill $(cat $HOME/kube-proxy.pid $HOME/kube-controller-manager.pid)");
    together(4, |part| {
        let objects = (0..SERVICES).filter(|n| *n as usize % 4 == part).flat_map(objects);
        let file = cluster.write(&format!("part-{part}.json"), &list(objects));
        cluster.sh(&format!("kubectl create --validate=false -f {file}"));
    });
    let agent = "$(grep -lx breaker-agent /proc/[0-9]*/comm | head -n 1 | cut -d/ -f3)";
    let measure = |when: &str| {
        // The cluster has one Service of its own.
        eventually("it knows them all", || {
            let status =
                cluster.attempt(&format!("kubectl exec {AGENT} -- breaker-agent status --json"));
            serde_json::from_str::<Value>(&status)
                .is_ok_and(|it| it["services"]["opted_in"].as_u64() > Some(SERVICES.into()))
        });
        let kib = cluster.json(&format!(
            "p={agent}; awk '/^VmHWM/ {{kib += $2}} /^memlock/ {{kib += $2 / 1024}} END {{print int(kib)}}' /proc/$p/status /proc/$p/fdinfo/*"
        ));
        let code = cluster.sh(&format!("awk '/^RssFile/ {{printf $2}}' /proc/{agent}/status"));
        println!(
            "{when}, its peak with the kernel's maps was {kib} KiB, {code} of them code; it has asked {:?}",
            cluster.requests()
        );
        assert!(kib.as_u64().unwrap() < 100 * 1024);
    };
    measure("as they were made");
    cluster.sh(&format!("kill -KILL {agent}"));
    measure("after a restart");
    let is_read = |request: &String| request.starts_with("list ") || request.starts_with("watch ");
    assert!(cluster.requests().keys().all(is_read));
}
