//! Steering round a Service's backends, on two nodes with kube-proxy.
//!
//! The times that are asserted are twice those promised, since the machine may be busy. Those that
//! were measured are printed.

use std::collections::BTreeMap;

use breaker_tests::assert_contains;
use serde_json::{Value, json};

use crate::{
    cluster::{Cluster, enforcing, eventually, pod_spec},
    load::{Load, failures, now},
};

const SERVICE: &str = "10.96.0.80:80";
/// Each backend's page is its name.
const SERVE: &str = "hostname >/tmp/index.html; exec httpd -f -p 8080 -h /tmp";
const SETTLED: f64 = 6.0;

fn create_service(cluster: &Cluster, port: Value) {
    let metadata = json!({"name": "web"});
    let spec = json!({"clusterIP": "10.96.0.80", "selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": port}]});
    cluster.apply(
        &json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
            .to_string(),
    );
}

/// Starts the backends `a` on the first node, and `b` and `c` on the second. Returns their addresses.
fn three_backends(cluster: &Cluster) -> [String; 3] {
    create_service(cluster, 8080.into());
    let backend = |name| json!({"name": name, "labels": {"app": "web"}});
    cluster.start_pods_on("node1", &[backend("a")], SERVE);
    cluster.start_pods_on("node2", &[backend("b"), backend("c")], SERVE);
    ["a", "b", "c"].map(|name| cluster.ip_of(&format!("pod/{name}")))
}

/// Returns when it began. It is their answers that are dropped: a SYN that is dropped on its own node
/// leaves no conntrack entry, so kube-proxy would choose anew when it is sent again.
fn black_hole(cluster: &Cluster, backends: &[&String]) -> f64 {
    let rules: String = backends.iter().map(|ip| format!("ip saddr {ip} drop;")).collect();
    cluster.filter_between_pods(&rules);
    now()
}

/// What a client gets in the seconds after the agent has had time to follow a change.
fn settled(client: &Load, changed: f64) -> BTreeMap<String, usize> {
    client.tally(changed + SETTLED..changed + SETTLED + 5.0)
}

#[track_caller]
fn assert_only(tally: &BTreeMap<String, usize>, results: &[&str]) {
    assert_eq!(Vec::from_iter(tally.keys()), results, "{tally:?}");
    let fair = tally.values().sum::<usize>() / tally.len();
    assert!(tally.values().all(|&count| count > fair / 3), "{tally:?}");
}

/// A trial is let by now and then.
#[track_caller]
fn assert_refused(mut tally: BTreeMap<String, usize>) {
    assert!(tally.remove("hung").unwrap_or(0) <= 2, "{tally:?}");
    assert_only(&tally, &["refused"]);
}

#[test]
fn a_dead_backend_is_steered_round_until_it_returns_even_with_the_api_server_down() {
    let cluster = Cluster::of_two_nodes();
    let [a, b, c] = &three_backends(&cluster);
    let client = Load::start(&cluster, "client", 1, SERVICE);
    client.first(0.0, |it| it == Ok("b"));
    cluster.install(&enforcing());
    assert_only(&client.tally(now() + 1.0..now() + 6.0), &["a", "b", "c"]);
    assert_eq!(cluster.fleet()["down"], json!([]));

    let began = black_hole(&cluster, &[b]);
    let calls = client.during(began..began + 11.0);
    println!("with it, in 11 s: {:?}", client.tally(began..began + 11.0));
    assert!(failures(&calls).is_empty(), "{:?}", failures(&calls));
    assert_only(&settled(&client, began), &["a", "c"]);
    assert_contains!(cluster.events_of("pod/client"), "Connections to web.default");
    assert_contains!(
        cluster.events_of("pod/client"),
        "steered to 2 of 3 backends, away from default/b"
    );
    let fleet = cluster.sh("kubectl breaker status");
    println!("{fleet}{}", cluster.events_of("pod/client"));
    for part in
        ["2 of 2 agents answered", "default/b", "a backend of web.default", "default/client"]
    {
        assert_contains!(fleet, part);
    }
    assert_contains!(cluster.sh("kubectl breaker status web.default"), "default/b");

    let returned = black_hole(&cluster, &[]);
    let waited = client.first(returned, |it| it == Ok("b"));
    println!("the backend had traffic {waited:.2} s after its return");
    assert!(waited < 10.0);

    let began = black_hole(&cluster, &[a, b, c]);
    assert_refused(settled(&client, began));
    eventually("the pod is told", || {
        cluster.events_of("pod/client").contains("ConnectionsRefused")
    });
    let returned = black_hole(&cluster, &[b]);
    let waited = client.first(returned, |it| it.is_ok());
    println!("with none left, the first to return had traffic after {waited:.2} s");
    assert_only(&settled(&client, returned + waited), &["a", "c"]);
    println!("the two agents have asked: {:?}", cluster.requests());

    cluster.sh("kill -KILL $(cat $HOME/kube-apiserver.pid)");
    // The connects that were steered to c are moved too.
    let began = black_hole(&cluster, &[b, c]);
    assert_only(&client.tally(began..began + 3.0), &["a"]);
    assert_only(&settled(&client, began), &["a"]);
    let began = black_hole(&cluster, &[c]);
    assert_only(&settled(&client, began + 4.0), &["a", "b"]);
}

#[test]
fn steering_keeps_to_what_each_pod_may_reach() {
    let cluster = Cluster::of_two_nodes();
    let [a, b, c] = &three_backends(&cluster);
    cluster.install(&enforcing());
    let [free, limited, barred] = [("free", 1), ("limited", 1), ("barred", 2)]
        .map(|(name, node)| Load::start(&cluster, name, node, SERVICE));
    let [limited_ip, barred_ip] = ["pod/limited", "pod/barred"].map(|pod| cluster.ip_of(pod));
    // Neither the nodes nor their agents may reach a, though pods may.
    let agents = cluster
        .sh("kubectl get pods -n breaker -o jsonpath={.items[*].status.podIP}")
        .replace(' ', ",");
    cluster.nodes.iter().for_each(|node| node.filter_at("output", &format!("ip daddr {a} drop")));
    let policy = format!(
        "ip saddr {{{agents}}} ip daddr {a} drop; ip saddr {limited_ip} ip daddr {c} drop; ip saddr {barred_ip} drop;"
    );
    cluster.filter_between_pods(&policy);
    let began = now();
    assert_only(&settled(&free, began), &["a", "b", "c"]);
    assert_only(&settled(&limited, began), &["a", "b"]);
    assert_refused(settled(&barred, began));

    cluster.filter_between_pods(&format!("{policy} ip saddr {b} drop"));
    let began = now();
    assert_only(&settled(&free, began), &["a", "c"]);
    assert_only(&settled(&limited, began), &["a"]);
    assert_refused(settled(&barred, began));
}

#[test]
fn a_rolling_update_loses_nothing_whether_or_not_connections_are_being_steered() {
    let cluster = Cluster::of_two_nodes();
    create_service(&cluster, "http".into());
    // As is usual, a backend serves on for a moment while kube-proxy learns that it is leaving.
    let mut pod = pod_spec(SERVE);
    pod["terminationGracePeriodSeconds"] = 4.into();
    pod["containers"][0]["ports"] = json!([{"name": "http", "containerPort": 8080}]);
    pod["containers"][0]["readinessProbe"] =
        json!({"tcpSocket": {"port": "http"}, "periodSeconds": 1});
    let template = json!({"metadata": {"labels": {"app": "web"}}, "spec": pod});
    let spec =
        json!({"replicas": 3, "selector": {"matchLabels": {"app": "web"}}, "template": template});
    cluster.apply(&json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec}).to_string());
    cluster.sh("kubectl rollout status deployment/web --timeout=120s");
    let client = Load::start(&cluster, "client", 1, SERVICE);
    client.first(0.0, |it| it.is_ok());
    let update = |how: &str| {
        let began = now();
        cluster.sh("kubectl rollout restart deployment/web; kubectl rollout status deployment/web --timeout=120s");
        let calls = client.during(began..now() + 6.0);
        println!("{how}, an update lost {} of {}", failures(&calls).len(), calls.len());
        failures(&calls).len()
    };
    let without = update("without the agent");
    cluster.install(&enforcing());
    assert!(update("with it") <= without);

    // With a dead fourth backend, it is the agent that chooses among the others all the while.
    cluster.start_pods_on("node2", &[json!({"name": "dead"})], SERVE);
    let dead = cluster.ip_of("pod/dead");
    black_hole(&cluster, &[&dead]);
    let metadata = json!({"name": "web-extra", "labels": {"kubernetes.io/service-name": "web"}});
    let slice = json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata,
        "addressType": "IPv4", "ports": [{"port": 8080}], "endpoints": [{"addresses": [dead]}]});
    cluster.apply(&slice.to_string());
    eventually("it steers", || cluster.events_of("pod/client").contains("steered to 3 of 4"));
    assert!(update("while steering") <= without);
}
