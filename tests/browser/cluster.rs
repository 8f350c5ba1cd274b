//! The page of an agent on a node, with the rig's stand-in for the API server and for kube-proxy.

use breaker_tests::*;
use serde_json::{Value, json};

use crate::{DATABASE, PAGE, driver::Browser};

const SERVICE: &str = "10.96.0.7:80";
const BACKENDS: [&str; 2] = ["192.0.2.21", "192.0.2.22"];

/// A Service that has opted in, and whose first backend gets every connect that is not steered.
fn add_service(node: &Node) {
    let metadata = json!({"namespace": "shop", "name": "web", "annotations": {"breaker-agent/enabled": "true"}});
    let spec = json!({"clusterIP": "10.96.0.7", "ports": [{"port": 80}]});
    node.add("services", json!({"metadata": metadata, "spec": spec}));
    let endpoint = |(ip, number)| json!({"addresses": [ip], "targetRef": {"kind": "Pod", "name": format!("web-{number}")}});
    let slice = json!({
        "metadata": {"namespace": "shop", "name": "web-a", "labels": {"kubernetes.io/service-name": "web"}},
        "addressType": "IPv4",
        "ports": [{"port": 80}],
        "endpoints": Vec::from_iter(BACKENDS.into_iter().zip(1..).map(endpoint)),
    });
    node.add("endpointslices", slice);
    send_service_to(BACKENDS[0]);
}

fn send_service_to(backend: &str) {
    sh(&format!(
        "nft 'add table ip services; flush table ip services; table ip services {{ chain services {{
            type nat hook prerouting priority dstnat; ip daddr 10.96.0.7 dnat to {backend}; }}; }}'"
    ));
}

#[test]
fn a_pod_that_is_refused_a_failed_backend_and_an_old_hold_of_the_fleet_are_shown() {
    let lab = Lab::new();
    let (node, _server) = (Node::new(&lab), Server::start(&format!("{}:80", BACKENDS[1])));
    let (pod, network) = (node.add_pod("build", "Job/build"), Host::behind_gateway("pod", 1));
    add_service(&node);
    let hold = json!({"state": "closed", "target": "192.0.2.99:80", "since": "2020-03-04T12:00:00Z", "by": "on-call", "reason": "a migration"});
    let holds = json!({"version": 1, "holds": [hold]}).to_string();
    node.add("configmaps", json!({"metadata": {"name": "holds"}, "data": {"holds.json": holds}}));
    let tables = "[kubernetes]\nservices = true\nholds = 'holds'";
    let agent = node.agent_with(&lab, "reset_timeout = 3600", tables, Launch::RootOnNode);
    until("it has read them all", || {
        let status = agent.status();
        json!([status["pods"], status["services"]["opted_in"], status["mode"]])
            == json!([["ci/build"], 1, "enforcing"])
    });
    lab.black_hole(DATABASE);
    lab.black_hole(&format!("{}:80", BACKENDS[0]));
    let keep_calling = |target| {
        let script = format!("for try in $(seq 100); do curl -s -m 1.5 {target}; sleep 0.3; done");
        network.run(|| Process::quiet(Lab::command_in(&pod, "sh").args(["-c", &script])))
    };
    let _clients = [DATABASE, SERVICE].map(keep_calling);

    let browser = Browser::open(&lab, PAGE);
    let backend =
        "shop/web-1 (192.0.2.21:80), a backend of web.shop (10.96.0.7:80) for pod ci/build";
    browser.await_text("#down li", &[backend]);
    // Nobody is steered until the pod has been seen to reach the ClusterIP itself.
    send_service_to(BACKENDS[1]);
    browser.await_text("#down li", &[backend, "Connections are steered to 1 of 2 backends"]);
    browser.await_text("#circuits .backend", &["shop/web-1"]);
    let refused =
        [DATABASE, "for pod ci/build", "Connections are refused", "curl (user 0, pod ci/build)"];
    browser.await_text("#down li", &refused);
    browser.await_text("#count", &["2 down"]);
    let held =
        ["on the whole fleet", "2020", "by on-call: a migration", "kubectl breaker lifts it"];
    browser.await_text("#holds li", &held);
    browser.check("cluster");
    let rows = get(Agent::ADMIN, "/api/report").json()["upstreams"].take();
    let rows: Value =
        rows.as_array().unwrap().iter().map(|row| json!([row["kind"], row["name"]])).collect();
    assert_eq!(rows, json!([["service", "web.shop"], ["host", DATABASE]]));
}
