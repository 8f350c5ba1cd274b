//! The proxy's Service while its agents are replaced.

use serde_json::json;

use crate::{
    cluster::{Cluster, enforcing},
    load::{Load, failures, now},
};

#[test]
fn an_upgrade_and_a_rollback_lose_no_request_and_no_hold() {
    let cluster = Cluster::of_two_nodes();
    let mut values = enforcing();
    values["config"]["upstreams"] =
        json!({"web": {"listen": "0.0.0.0:4000", "endpoints": ["http://192.0.2.10"]}});
    values["service"] = json!({"enabled": true});
    cluster.install(&values);
    let proxy = cluster
        .sh("kubectl get -n breaker service breaker-agent -o jsonpath={.spec.clusterIP}:4000");
    let clients =
        [("one", 1), ("two", 2)].map(|(name, node)| Load::start(&cluster, name, node, &proxy));
    clients.iter().for_each(|client| _ = client.first(0.0, |it| it.is_ok()));
    cluster.sh("kubectl breaker force closed web");

    let agents = || cluster.sh("kubectl get pods -n breaker -o name");
    let (began, first) = (now(), agents());
    values["podAnnotations"] = json!({"example.com/revision": "2"});
    cluster.install(&values);
    let second = agents();
    cluster.sh("helm rollback -n breaker breaker-agent");
    cluster.await_agents();
    let (ended, third) = (now(), agents());
    assert!(second.lines().all(|pod| !first.contains(pod) && !third.contains(pod)));
    for client in &clients {
        let calls = client.during(began..ended + 2.0);
        println!("{} of {} requests failed", failures(&calls).len(), calls.len());
        assert!(failures(&calls).is_empty(), "{:?}", failures(&calls));
    }
    assert_eq!(cluster.fleet()["holds"][0]["target"], "web");
}
