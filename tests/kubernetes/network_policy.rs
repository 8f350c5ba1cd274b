//! The chart's NetworkPolicy.
//!
//! The test cluster's network plugin enforces none, so the policy that the API server holds is
//! turned into firewall rules here.

use breaker_tests::{Dial, assert_contains};
use serde_json::{Value, json};

use crate::cluster::{Cluster, SLEEP, enforcing, eventually};

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn select(cluster: &Cluster, kind: &str, selector: &Value) -> Vec<Value> {
    let labels = selector["matchLabels"].as_object().into_iter().flatten();
    let labels: Vec<_> = labels.map(|(key, value)| format!("{key}={value}")).collect();
    items(&cluster.json(&format!("kubectl get {kind} -o json --selector={}", labels.join(",")))["items"]).to_vec()
}

/// The addresses of one entry of a rule's `from`.
fn sources(cluster: &Cluster, peer: &Value) -> Vec<Value> {
    if let Some(block) = peer.get("ipBlock") {
        return vec![block["cidr"].clone()];
    }
    let namespaces = peer.get("namespaceSelector").map_or(vec![json!("breaker")], |selector| {
        select(cluster, "namespaces", selector)
            .iter()
            .map(|it| it["metadata"]["name"].clone())
            .collect()
    });
    let pods = select(cluster, "pods -A", &peer["podSelector"]);
    let pods = pods.iter().filter(|it| namespaces.contains(&it["metadata"]["namespace"]));
    pods.map(|it| it["status"]["podIP"].clone()).collect()
}

/// As Kubernetes requires, a pod's own node may always reach it, since that is not forwarded.
fn enforce(cluster: &Cluster) {
    let policy =
        &cluster.json("kubectl get -n breaker networkpolicy breaker-agent -o json")["spec"];
    let mut rules = "ct state established,related accept;".to_owned();
    for pod in select(cluster, "pods -n breaker", &policy["podSelector"]) {
        let (address, named) =
            (&pod["status"]["podIP"], items(&pod["spec"]["containers"][0]["ports"]));
        for rule in items(&policy["ingress"]) {
            for source in items(&rule["from"]).iter().flat_map(|peer| sources(cluster, peer)) {
                for port in items(&rule["ports"]).iter().map(|it| &it["port"]) {
                    let port = named
                        .iter()
                        .find(|it| it["name"] == *port)
                        .map_or(port, |it| &it["containerPort"]);
                    rules +=
                        &format!("ip saddr {source} ip daddr {address} tcp dport {port} accept;");
                }
            }
        }
        rules += &format!("ip daddr {address} drop;");
    }
    cluster.filter_between_pods(&rules.replace('"', ""));
}

#[test]
fn only_those_named_reach_the_proxy_and_the_admin_port() {
    let cluster = Cluster::of_two_nodes();
    let mut values = enforcing();
    values["config"]["upstreams"] =
        json!({"web": {"listen": "[::]:4000", "endpoints": ["http://192.0.2.10"]}});
    let builds =
        json!({"namespaceSelector": {}, "podSelector": {"matchLabels": {"tier": "build"}}});
    (values["service"], values["networkPolicy"]) =
        (json!({"enabled": true}), json!({"enabled": true, "proxyFrom": [builds]}));
    cluster.install(&values);
    cluster.start_pods(
        &[
            json!({"name": "build", "labels": {"tier": "build"}}),
            json!({"name": "other"}),
            json!({"name": "tunnel", "namespace": "kube-system"}),
        ],
        SLEEP,
    );
    let proxy = cluster
        .sh("kubectl get -n breaker service breaker-agent -o jsonpath={.spec.clusterIP}:4000");
    let admin = cluster.sh("kubectl get -n breaker pods -o jsonpath={.items[0].status.podIP}:9464");
    eventually("the proxy answers", || cluster.dial("other", &proxy) == Dial::Connected);

    enforce(&cluster);
    assert_eq!(cluster.dial("build", &proxy), Dial::Connected);
    assert_eq!(cluster.dial("other", &proxy), Dial::Hung);
    assert_eq!(cluster.dial("other", &admin), Dial::Hung);
    assert_eq!(cluster.dial("-n kube-system tunnel", &admin), Dial::Connected);
    // The API server is no pod, and `kubectl breaker` asks through it.
    let status = cluster.sh("kubectl breaker status");
    for part in ["No answer from node2", "may keep the API server from the admin port"] {
        assert_contains!(status, part);
    }

    values["networkPolicy"]["adminFrom"] = json!([{"ipBlock": {"cidr": "10.77.0.1/32"}}]);
    cluster.install(&values);
    enforce(&cluster);
    assert_contains!(cluster.sh("kubectl breaker status"), "2 of 2 agents answered");
    assert_eq!(cluster.dial("-n kube-system tunnel", &admin), Dial::Hung);
}
