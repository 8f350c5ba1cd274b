//! The manual's recipe for image pulls, with only its cgroup's place and its URL's scheme changed.

use std::{fs, thread::sleep, time::Duration};

use breaker_tests::{assert_contains, repository, variable};
use serde_json::json;

use crate::cluster::{Cluster, SLEEP, eventually, pod_spec};

const CGROUP: &str = "/sys/fs/cgroup/unified/system.slice/containerd.service";

/// Starts a pod whose image has to be looked up, first at a registry that is dead.
fn pull(cluster: &Cluster, name: &str) {
    let mut spec = pod_spec(SLEEP);
    spec["containers"][0]["image"] = "images.example.com/app:1".into();
    spec["containers"][0]["imagePullPolicy"] = "Always".into();
    cluster.apply(
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
            .to_string(),
    );
    eventually("the pull begins", || cluster.events_of(&format!("pod/{name}")).contains("Pulling"));
}

#[test]
fn containerd_moves_on_from_a_dead_registry_to_the_next_host() {
    let cluster = Cluster::start();
    let registry = json!({"version": "0.1", "http": {"addr": "192.0.2.10:5000"},
        "storage": {"filesystem": {"rootdirectory": cluster.path("registry")}}});
    cluster.write("registry.yaml", &registry.to_string());
    cluster.write(
        "registries/images.example.com/hosts.toml",
        "server = 'http://192.0.2.10:5000'\n[host.'http://registry.example.com']\n",
    );
    cluster.sh(&format!(
        "ip address add 192.0.2.11 dev lo; echo 192.0.2.11 registry.example.com >>$HOME/hosts
         mkdir -p {CGROUP}; cat $HOME/containerd.pid >{CGROUP}/cgroup.procs
         docker-registry serve $HOME/registry.yaml >/dev/null 2>&1 &"
    ));
    eventually("the image is pushed", || {
        cluster
            .attempt("skopeo --tmpdir $HOME/tmp copy --dest-tls-verify=false docker-archive:$HOME/images/busybox.tar docker://192.0.2.10:5000/app:1 && echo pushed")
            .contains("pushed")
    });
    cluster.filter("ip daddr 192.0.2.11 drop");

    let manual = fs::read_to_string(repository("docs/kubernetes.md")).unwrap();
    let recipe = manual.split_once("## Image pulls").unwrap().1.split("```").nth(1).unwrap();
    let recipe = recipe
        .replace("toml\n", "")
        .replace("cgroup/", "cgroup/unified/")
        .replace("https:", "http:");
    let (agent, config) = (variable("BREAKER_BIN"), cluster.write("breaker.toml", &recipe));
    cluster.sh(&format!(
        "{agent} run --config {config} >$HOME/agent.log 2>&1 & echo $! >$HOME/agent.pid"
    ));
    eventually("the agent runs", || {
        cluster.attempt(&format!("{agent} status")).contains("registry")
    });

    for name in ["first", "second"] {
        pull(&cluster, name);
        cluster.sh(&format!("kubectl wait --for=condition=Ready --timeout=120s pod/{name}"));
        println!(
            "{}",
            cluster.sh(&format!(
                "kubectl describe pod/{name} | grep -o 'Successfully pulled.* in [^ ]*'"
            ))
        );
    }
    assert_contains!(cluster.sh(&format!("{agent} status registry")), "containerd");

    cluster.sh("kill $(cat $HOME/agent.pid)");
    pull(&cluster, "unguarded");
    sleep(Duration::from_secs(10));
    assert!(!cluster.events_of("pod/unguarded").contains("Successfully pulled"));
}
