//! Clusters that are set up in other ways than the usual.

use breaker_tests::assert_contains;
use serde_json::json;

use crate::{
    cluster::{AGENT, Cluster, enforcing, eventually},
    load::{Load, now},
};

#[test]
fn it_runs_and_steers_in_an_ipv6_only_cluster_whose_default_is_restricted() {
    let cluster = Cluster::with(&[("K8S_FAMILY", "6"), ("K8S_LEVEL", "restricted")]);
    let mut values = enforcing();
    values["config"]["upstreams"] =
        json!({"web": {"listen": "0.0.0.0:4000", "endpoints": ["http://[fd96::80]"]}});
    values["service"] = json!({"enabled": true});
    cluster.helm(&values);
    eventually("the pod is turned away", || {
        cluster.events_of(AGENT).contains("violates PodSecurity")
    });
    assert_contains!(cluster.sh("kubectl breaker status"), "0 of 1 agent answered");
    cluster.sh(&format!(
        "kubectl label namespace breaker default pod-security.kubernetes.io/enforce=privileged
         kubectl rollout restart {AGENT}"
    ));
    cluster.await_agents();
    assert_contains!(cluster.sh("kubectl breaker status"), "1 of 1 agent answered");

    cluster.sh("kubectl create service clusterip web --clusterip fd96::80 --tcp 80:8080");
    let backends = ["a", "b"].map(|name| json!({"name": name, "labels": {"app": "web"}}));
    cluster.start_pods(&backends, "hostname >/tmp/index.html; exec httpd -f -p 8080 -h /tmp");
    let proxy = cluster
        .sh("kubectl get -n breaker service breaker-agent -o jsonpath=[{.spec.clusterIP}]:4000");
    Load::start(&cluster, "proxied", 1, &proxy).first(0.0, |it| it == Ok("a") || it == Ok("b"));
    let client = Load::start(&cluster, "client", 1, "[fd96::80]:80");
    client.first(0.0, |it| it == Ok("b"));
    cluster.filter_between_pods(&format!("ip6 saddr {} drop", cluster.ip_of("pod/b")));
    assert_eq!(Vec::from_iter(client.tally(now() + 0.2..now() + 4.0).keys()), ["a"]);
}
