//! The chart's DaemonSet.

use breaker_tests::{Dial, assert_contains, repository};
use serde_json::{Value, json};

use crate::cluster::{AGENT, Cluster, SERVER, SLEEP, eventually, fetch, outcome};

fn install(cluster: &Cluster, mut values: Value) {
    let policy = &mut values["config"]["circuit_breaker"];
    (policy["enabled"], policy["failure_threshold"]) = (true.into(), 3.into());
    (policy["reset_timeout"], policy["max_reset_timeout"]) = (600.into(), 600.into());
    cluster.install(&values);
}

fn agent_pod(cluster: &Cluster, field: &str) -> String {
    cluster.sh(&format!("kubectl get pods -n breaker -o jsonpath={{.items[0].status.{field}}}"))
}

#[test]
fn pods_learn_from_each_other_and_one_cut_off_pod_teaches_nothing() {
    let cluster = Cluster::start();
    install(&cluster, json!({}));
    let opted_out = json!({"name": "opted-out", "annotations": {"breaker-agent/enabled": "false"}});
    let system = json!({"name": "system", "namespace": "kube-system"});
    cluster.start_pods(
        &[json!({"name": "a"}), json!({"name": "b"}), json!({"name": "c"}), opted_out, system],
        SLEEP,
    );
    cluster.await_enrolled(&["default/a", "default/b", "default/c"]);

    cluster.filter(&format!("ip saddr {} tcp dport 80 drop", cluster.ip_of("pod/a")));
    cluster.fail("a", SERVER);
    assert_eq!(cluster.dial("a", SERVER), Dial::Refused);
    assert_eq!(cluster.dial("b", SERVER), Dial::Connected);

    // That success came after a's failures, so the quorum takes two others.
    cluster.filter("tcp dport 80 drop");
    cluster.fail("b", SERVER);
    cluster.fail("c", SERVER);
    eventually("the agent's own dial has confirmed it", || {
        cluster.status(AGENT)["discovered"][0]["state"] == "open"
    });
    // A new pod is refused only after a failure of its own, but then after one and not three.
    let twice = format!("{0}; sleep 0.5; {0}; echo done; {SLEEP}", fetch(SERVER));
    cluster.start_pods(&[json!({"name": "fresh"})], &twice);
    eventually("it has tried", || cluster.attempt("kubectl logs fresh").contains("done"));
    let log = cluster.sh("kubectl logs fresh");
    let (first, second) = log.split_at(log.find("status").unwrap() + "status 143".len());
    assert_eq!([first, second].map(outcome), [Dial::Hung, Dial::Refused]);
    assert_eq!(cluster.dial("opted-out", SERVER), Dial::Hung);
    assert_eq!(cluster.dial("-n kube-system system", SERVER), Dial::Hung);
    assert_eq!(outcome(&cluster.sh(&fetch(SERVER))), Dial::Hung);

    cluster.sh("kubectl delete pod fresh a");
    cluster.await_enrolled(&["default/b", "default/c"]);
    assert!(!cluster.status(AGENT)["discovered"].to_string().contains("default/a"));
    for command in [
        format!("exec {AGENT} -- breaker-agent status {SERVER}"),
        format!("exec {AGENT} -- breaker-agent events"),
        format!("logs {AGENT}"),
    ] {
        assert_contains!(cluster.sh(&format!("kubectl {command}")), "default/fresh");
    }

    let set_enabled = |from: bool, to: bool| {
        cluster.sh(&format!(
            "kubectl get -n breaker configmap breaker-agent -o json | sed 's/enabled = {from}/enabled = {to}/' | kubectl replace -f -"
        ));
        eventually("the edit takes effect", || cluster.status(AGENT)["enforcing"] == to);
    };
    set_enabled(true, false);
    assert_eq!(cluster.dial("b", SERVER), Dial::Hung);
    set_enabled(false, true);
    assert_eq!(cluster.dial("b", SERVER), Dial::Refused);

    let error = cluster.attempt(&format!(
        "helm upgrade breaker-agent {} -n breaker --reuse-values --set config.circuit_breaker.stall_timout=5",
        repository("deploy/helm/breaker-agent").display()
    ));
    println!("{error}");
    for part in ["UPGRADE FAILED", "stall_timout"] {
        assert_contains!(error, part);
    }
    assert!(
        !cluster.sh("kubectl get -n breaker configmap breaker-agent -o yaml").contains("timout")
    );
    cluster.sh("kubectl delete -n breaker pod breaker-agent-check");
    assert_eq!(agent_pod(&cluster, "containerStatuses[0].restartCount"), "0");

    let container =
        agent_pod(&cluster, "containerStatuses[0].containerID").replace("containerd://", "");
    cluster.sh(&format!("ctr -n k8s.io tasks kill --signal KILL {container}"));
    assert_eq!(cluster.dial("b", SERVER), Dial::Hung);
}

#[test]
fn with_two_capabilities_it_guards_the_selected_pods_until_it_is_uninstalled() {
    let cluster = Cluster::start();
    cluster.sh("kubectl create namespace breaker; kubectl create -n breaker secret generic token --from-literal token=0123456789abcdef");
    let upstreams = json!({"web": {"listen": "0.0.0.0:4000", "endpoints": ["http://192.0.2.10"]}});
    let config = json!({"kubernetes": {"selector": "tier=build"}, "upstreams": upstreams});
    let on = json!({"enabled": true});
    install(
        &cluster,
        json!({"privileged": false, "config": config, "service": on, "networkPolicy": on, "tokenSecret": "token"}),
    );
    let selected = |name: &str| json!({"name": name, "labels": {"tier": "build"}});
    cluster.start_pods(&[selected("a"), json!({"name": "other"})], SLEEP);
    cluster.await_enrolled(&["default/a"]);
    assert_eq!(cluster.status(AGENT)["http_control"], true);
    let proxy = cluster
        .sh("kubectl get -n breaker service breaker-agent -o jsonpath={.spec.clusterIP}")
        + ":4000";
    eventually("the node's proxy answers", || cluster.dial("other", &proxy) == Dial::Connected);

    cluster.filter("tcp dport 80 drop");
    let agent = agent_pod(&cluster, "podIP");
    cluster.sh(&format!("nft 'table inet mute {{ chain out {{ type filter hook output priority 0; ip daddr {agent} tcp sport 6443 drop; }}; }}'"));
    cluster.start_pods(&[selected("late")], SLEEP);
    for (pod, expected) in [("a", Dial::Refused), ("late", Dial::Hung), ("other", Dial::Hung)] {
        cluster.fail(pod, SERVER);
        assert_eq!(cluster.dial(pod, SERVER), expected, "{pod}");
    }
    cluster.sh("nft delete table inet mute");
    cluster.await_enrolled(&["default/a", "default/late"]);

    assert_eq!(cluster.dial("a", SERVER), Dial::Refused);
    cluster.sh("helm uninstall -n breaker breaker-agent");
    eventually("its pod is gone", || cluster.sh("kubectl get pods -n breaker -o name").is_empty());
    assert_eq!(cluster.dial("a", SERVER), Dial::Hung);
}

#[test]
fn a_pods_download_from_a_server_that_has_vanished_is_freed() {
    let cluster = Cluster::start();
    install(&cluster, json!({"config": {"circuit_breaker": {"stall_timeout": 4}}}));
    cluster.start_pods(&[json!({"name": "a"})], SLEEP);
    cluster.await_enrolled(&["default/a"]);
    let server = SERVER.replace(':', " ");
    cluster.sh(&format!(
        "kubectl exec a -- sh -c '(sleep 600 | nc {server} &) >/tmp/out 2>&1; sleep 1'"
    ));
    cluster.filter("tcp dport 80 drop");
    eventually("the agent has freed it", || cluster.status(AGENT)["discovered"][0]["freed"] == 1);
}
