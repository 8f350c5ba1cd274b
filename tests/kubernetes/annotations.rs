//! What teams choose with annotations, and when the agent stands back from a Service.

use std::fs::{self, File};

use aya::{
    EbpfLoader,
    programs::{CgroupAttachMode, CgroupSockAddr},
};
use breaker_tests::{Dial, assert_contains, repository};
use serde_json::json;

use crate::cluster::{AGENT, Cluster, SERVER, SLEEP, enforcing, eventually};

#[test]
fn a_team_enforces_alone_unless_the_clusters_config_forbids_it() {
    let cluster = Cluster::start();
    let policy = json!({"failure_threshold": 3, "reset_timeout": 600, "max_reset_timeout": 600});
    let mut values = json!({"config": {"circuit_breaker": policy}});
    cluster.install(&values);
    cluster.sh(
        "kubectl create namespace team; kubectl annotate namespace team breaker-agent/mode=enforce",
    );
    eventually("the namespace can have pods", || {
        cluster.attempt("kubectl get -n team serviceaccount/default").contains("AGE")
    });
    let pod = |name, mode| json!({"name": name, "namespace": "team", "annotations": {"breaker-agent/mode": mode}});
    let plain = json!({"name": "plain", "namespace": "team"});
    cluster.start_pods(
        &[
            plain,
            pod("observing", "Observe"),
            pod("off", "off"),
            pod("slip", "enfroce"),
            json!({"name": "outsider"}),
        ],
        SLEEP,
    );
    cluster.await_enrolled(&["default/outsider", "team/observing", "team/plain", "team/slip"]);
    cluster.filter("tcp dport 80 drop");
    for (pod, expected) in [
        ("-n team plain", Dial::Refused),
        ("-n team slip", Dial::Refused),
        ("-n team observing", Dial::Hung),
        ("-n team off", Dial::Hung),
        ("outsider", Dial::Hung),
    ] {
        cluster.fail(pod, SERVER);
        assert_eq!(cluster.dial(pod, SERVER), expected, "{pod}");
    }
    assert_contains!(
        cluster.events_of("-n team pod/slip"),
        "breaker-agent/mode: \"enfroce\" is ignored"
    );
    eventually("the pod is told", || {
        cluster.events_of("-n team pod/plain").contains("ConnectionsRefused")
    });
    println!("{}", cluster.events_of("-n team pod/plain"));
    assert_contains!(cluster.events_of("-n team pod/plain"), SERVER);
    assert!(!cluster.events_of("pod/outsider").contains("ConnectionsRefused"));

    values["config"]["kubernetes"] = json!({"modes": false});
    cluster.install(&values);
    eventually("annotations no longer count", || {
        cluster.dial("-n team plain", SERVER) == Dial::Hung
    });
}

#[test]
fn a_service_sets_its_own_policy_and_is_left_alone_with_a_reason() {
    let cluster = Cluster::start();
    cluster.install(&enforcing());
    cluster.start_pods(&[json!({"name": "a"})], SLEEP);
    cluster.sh(
        "kubectl create service clusterip web --tcp 80:8080
         kubectl annotate service web breaker-agent/failure-threshold=17 breaker-agent/reset-timeout=soon
         kubectl create service clusterip sticky --tcp 80:8080
         kubectl patch service sticky -p '{\"spec\": {\"sessionAffinity\": \"ClientIP\"}}'
         kubectl annotate service sticky breaker-agent/enabled=true",
    );
    eventually("the Service is told", || {
        cluster.events_of("service/sticky").contains("sessionAffinity")
    });
    assert_contains!(
        cluster.events_of("service/web"),
        "breaker-agent/reset-timeout: \"soon\" is ignored"
    );
    let explanation = cluster.sh("kubectl breaker status web.default");
    println!("{explanation}");
    assert_contains!(explanation, "17");
    let left_alone = || cluster.status(AGENT)["services"]["left_alone"].to_string();
    assert!(left_alone().contains("sticky.default") && !left_alone().contains("web.default"));

    // With its map under another name, our own program passes for a network plugin's.
    let mut object = fs::read(repository("breaker-agent/bpf/breaker.bpf.o")).unwrap();
    while let Some(at) = object.windows(5).position(|it| it == b"RULES") {
        object[at + 4] = b'Z';
    }
    let mut plugin =
        EbpfLoader::new().override_global("AYA_LOG_LEVEL", &0u8, true).load(&object).unwrap();
    let hook: &mut CgroupSockAddr = plugin.program_mut("connect4").unwrap().try_into().unwrap();
    hook.load().unwrap();
    let cgroup = File::open(format!("/proc/{}/root/sys/fs/cgroup/unified", cluster.pid())).unwrap();
    hook.attach(cgroup, CgroupAttachMode::Single).unwrap();
    eventually("it stands back", || left_alone().contains("every Service"));
    assert_contains!(cluster.sh("kubectl breaker status"), "is on the connect hook");
    drop(plugin);
    eventually("it steps in again", || !left_alone().contains("every Service"));
}
