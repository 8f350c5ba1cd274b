//! `deploy/kubernetes/sidecar.yaml`, with only its app and its config changed.

use std::fs;

use breaker_tests::{Dial, assert_contains, repository};
use serde_json::json;

use crate::cluster::{Cluster, SERVER, eventually};

const SERVICE: &str = "10.96.0.50:80";
const APP: &str = "job/build -c app";
const AGENT: &str = "job/build -c breaker";

#[test]
fn a_sidecar_guards_its_pod_from_the_first_connection_and_lets_the_job_complete() {
    let cluster = Cluster::start();
    // The node would send only some of kube-proxy's ICMP errors, and the other clients would hang.
    cluster.sh("echo 0 > /proc/sys/net/ipv4/icmp_ratelimit");
    cluster.sh("kubectl create service clusterip web --clusterip 10.96.0.50 --tcp 80:8080");
    let manifest = fs::read_to_string(repository("deploy/kubernetes/sidecar.yaml")).unwrap();
    let app =
        "wget -q -O - http://127.0.0.1:19464/readyz; until [ -e /tmp/done ]; do sleep 0.2; done";
    let config = format!(
        "failure_threshold = 3\n    reset_timeout = 8\n    max_reset_timeout = 8\n    \
         [upstreams.web]\n    endpoints = ['{SERVICE}']"
    );
    cluster.apply(
        &manifest
            .replace("echo building", app)
            .replace("reset_timeout = 3\n    max_reset_timeout = 30\n", "")
            .replace("[kernel]", &format!("{config}\n    [kernel]")),
    );
    cluster.start_pods(&[json!({"name": "neighbour"})], "sleep 3600");
    eventually("the app runs", || {
        cluster.attempt(&format!("kubectl logs {APP}")).starts_with("ready")
    });
    let admin =
        cluster.sh("kubectl get pods -l job-name=build -o jsonpath={.items[0].status.podIP}:19464");
    assert_eq!(cluster.dial("neighbour", &admin), Dial::Refused);
    assert_contains!(
        cluster.sh(&format!("kubectl exec {AGENT} -- breaker-agent check")),
        "stall_timeout"
    );
    let cgroup = cluster.status(AGENT)["cgroup"].take();
    let uid = cluster.sh("kubectl get pods -l job-name=build -o jsonpath={.items[0].metadata.uid}");
    assert!(cgroup.as_str().unwrap().ends_with(&format!("/pod{uid}")), "{cgroup}");

    assert_eq!(cluster.dial(APP, SERVER), Dial::Connected);
    cluster.filter("tcp dport 80 drop");
    cluster.fail(APP, SERVER);
    assert_eq!(cluster.dial(APP, SERVER), Dial::Refused);
    assert_eq!(cluster.dial("neighbour", SERVER), Dial::Hung);
    cluster.filter("");
    eventually("the server is reached again", || cluster.dial(APP, SERVER) == Dial::Connected);

    // kube-proxy refuses for a Service with no endpoints, so only the count shows who did.
    let service = || cluster.status(AGENT)["upstreams"][0]["endpoints"][0]["addresses"][0].take();
    eventually("the hook refuses the empty Service", || {
        // With no timeout, since a blocking connect heeds only the answer to its second SYN.
        let output = cluster.attempt(&format!("kubectl exec {APP} -- wget -q http://{SERVICE}/"));
        assert_contains!(output, "Connection refused");
        service()["refused"] != 0
    });
    assert_contains!(service()["reason"], "ICMP");
    cluster.start_pods(
        &[json!({"name": "web", "labels": {"app": "web"}})],
        "echo hi > /tmp/index.html; httpd -f -p 8080 -h /tmp",
    );
    eventually("the Service is reached", || cluster.dial(APP, SERVICE) == Dial::Connected);
    assert_eq!(service()["state"], "closed");

    cluster.attempt(&format!("kubectl exec {APP} -- touch /tmp/done"));
    cluster.sh("kubectl wait --for=condition=Complete job/build --timeout=120s");
    let exit = "kubectl get pods -l job-name=build -o jsonpath={..initContainerStatuses[0].state.terminated.exitCode}";
    assert_eq!(cluster.sh(exit), "0");
}
