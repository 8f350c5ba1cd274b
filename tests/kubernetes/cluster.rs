//! A cluster of one test's own.

use std::{collections::BTreeMap, ops::Deref, os::unix::fs::symlink, path::Path, time::Duration};

use breaker_tests::{Dial, Host, Server, repository, sh, together, until_within, variable};
use serde_json::{Value, json};

use crate::node::Node;

/// A web server on the first node, outside every pod.
pub const SERVER: &str = "192.0.2.10:80";
/// For `kubectl exec` and `kubectl rollout`.
pub const AGENT: &str = "-n breaker daemonset/breaker-agent";
pub const SLEEP: &str = "sleep 3600";

/// It stands for its first node, too, which has the control plane.
pub struct Cluster {
    _server: Server,
    pub nodes: Vec<Node>,
}

impl Deref for Cluster {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.nodes[0]
    }
}

/// Kubernetes takes its time.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    until_within(Duration::from_secs(120), what, || {
        std::thread::sleep(Duration::from_millis(200));
        condition()
    });
}

impl Cluster {
    pub fn start() -> Self {
        Self::with(&[])
    }

    /// `node.sh` explains the `variables`.
    pub fn with(variables: &[(&str, &str)]) -> Self {
        let node = Node::start(variables);
        symlink(variable("BREAKER_BIN"), node.path("bin/kubectl-breaker")).unwrap();
        let server = Host::of_process(&node.pid()).run(|| {
            sh("ip address add 192.0.2.10/32 dev lo");
            Server::start(SERVER)
        });
        Self { _server: server, nodes: vec![node] }
    }

    pub fn of_two_nodes() -> Self {
        let mut cluster = Self::start();
        cluster.add_node();
        cluster
    }

    pub fn add_node(&mut self) {
        let first = self.path("").display().to_string();
        self.nodes.push(Node::start(&[("K8S_JOIN", &first)]));
    }

    /// Installs or upgrades the chart, with these values, and does not wait for its pods.
    pub fn helm(&self, values: &Value) {
        self.sh(&format!(
            "helm upgrade --install breaker-agent {} -n breaker --create-namespace -f {}",
            repository("deploy/helm/breaker-agent").display(),
            self.write("values.json", &values.to_string()),
        ));
    }

    pub fn install(&self, values: &Value) {
        self.helm(values);
        self.await_agents();
    }

    /// Waits until each node has an agent of the newest kind, and no other.
    pub fn await_agents(&self) {
        self.sh(&format!("kubectl rollout status {AGENT} --timeout=120s"));
        eventually("each node has one agent", || {
            self.sh("kubectl get pods -n breaker -l app.kubernetes.io/name -o name").lines().count()
                == self.nodes.len()
        });
    }

    /// What a command prints, as JSON.
    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.sh(line)).unwrap()
    }

    /// The part of `kubectl describe` that lists the object's Events.
    pub fn events_of(&self, object: &str) -> String {
        self.sh(&format!("kubectl describe {object} | sed -n '/^Events:/,$p'"))
    }

    pub fn apply(&self, manifest: &str) {
        self.sh(&format!("kubectl apply -f {}", self.write("manifest.yaml", manifest)));
    }

    /// Starts pods on the first node that have this `metadata`, and run `script`.
    pub fn start_pods(&self, metadata: &[Value], script: &str) {
        self.start_pods_on("node1", metadata, script);
    }

    pub fn start_pods_on(&self, node: &str, metadata: &[Value], script: &str) {
        let pod = |metadata: &Value| {
            let mut spec = pod_spec(script);
            spec["nodeName"] = node.into();
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        };
        self.await_pods(metadata.iter().map(pod));
    }

    /// Starts pods whose scripts may run `workload`, each with its metadata and its node's number.
    pub fn start_workloads(&self, pods: &[(Value, usize, String)]) {
        self.await_pods(pods.iter().map(|(metadata, node, script)| {
            let mut spec = workload_spec(script);
            spec["nodeName"] = format!("node{node}").into();
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        }));
    }

    fn await_pods(&self, pods: impl Iterator<Item = Value>) {
        self.apply(&list(pods));
        self.sh("kubectl wait --for=condition=Ready --timeout=120s -f $HOME/manifest.yaml");
    }

    /// Fetches a page, and gives up after a second. `pod` is what `kubectl exec` takes.
    #[track_caller]
    pub fn dial(&self, pod: &str, target: &str) -> Dial {
        outcome(&self.attempt(&format!("kubectl exec {pod} -- sh -c '{}'", fetch(target))))
    }

    /// Has the pod fail often enough to trip a threshold of 3.
    pub fn fail(&self, pod: &str, target: &str) {
        together(3, |_| self.dial(pod, target));
    }

    pub fn ip_of(&self, pod: &str) -> String {
        self.sh(&format!("kubectl get {pod} -o jsonpath={{.status.podIP}}"))
    }

    /// Replaces the first node's rule for packets that arrive there. An empty one lets all by.
    pub fn filter(&self, rule: &str) {
        self.filter_at("input", rule);
    }

    /// Replaces the rules for packets between pods, which see a backend's own address, as a
    /// NetworkPolicy does.
    pub fn filter_between_pods(&self, rules: &str) {
        self.nodes.iter().for_each(|node| node.filter_at("forward", rules));
    }

    /// The status of the agent that `kubectl exec` finds as `agent`.
    #[track_caller]
    pub fn status(&self, agent: &str) -> Value {
        self.json(&format!("kubectl exec {agent} -- breaker-agent status --json"))
    }

    /// Waits until the first node's agent guards exactly these pods.
    pub fn await_enrolled(&self, pods: &[&str]) {
        eventually(&format!("exactly {pods:?} are enrolled"), || {
            self.status(AGENT)["pods"] == json!(pods)
        });
    }

    /// Those of the first agent.
    pub fn metrics(&self) -> String {
        let agent = self.sh("kubectl get pods -n breaker -o jsonpath={.items[0].status.podIP}");
        self.sh(&format!("busybox wget -q -O - http://{agent}:9464/metrics"))
    }

    #[track_caller]
    pub fn fleet(&self) -> Value {
        self.json("kubectl breaker status --json")
    }

    /// What the agents have asked of the API server so far, such as `watch pods`, and how often.
    pub fn requests(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for line in self.sh("cat $HOME/audit.jsonl").lines() {
            let entry: Value = serde_json::from_str(line).unwrap();
            let [verb, resource] =
                [&entry["verb"], &entry["objectRef"]["resource"]].map(|it| it.as_str().unwrap());
            *counts.entry(format!("{verb} {resource}")).or_default() += 1;
        }
        counts
    }
}

/// The chart's default values, but enforcing.
pub fn enforcing() -> Value {
    json!({"config": {"circuit_breaker": {"enabled": true}}})
}

pub fn pod_spec(script: &str) -> Value {
    let container =
        json!({"name": "app", "image": "localhost/busybox:dev", "args": ["-c", script]});
    json!({"terminationGracePeriodSeconds": 0, "dnsPolicy": "Default", "containers": [container]})
}

/// The same with the program `workload`, and the machine's libraries for it.
fn workload_spec(script: &str) -> Value {
    let mut mounts = vec![(env!("CARGO_BIN_EXE_workload"), "/bin/workload")];
    let libraries = ["/lib", "/lib64"].into_iter().filter(|folder| Path::new(folder).exists());
    mounts.extend(libraries.map(|folder| (folder, folder)));
    let (mut spec, mut volumes, mut mounted) = (pod_spec(script), Vec::new(), Vec::new());
    for (index, (from, to)) in mounts.into_iter().enumerate() {
        volumes.push(json!({"name": format!("v{index}"), "hostPath": {"path": from}}));
        mounted.push(json!({"name": format!("v{index}"), "mountPath": to, "readOnly": true}));
    }
    (spec["volumes"], spec["containers"][0]["volumeMounts"]) = (volumes.into(), mounted.into());
    spec
}

pub fn list(items: impl IntoIterator<Item = Value>) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items)}).to_string()
}

/// A script whose output [`outcome`] reads.
pub fn fetch(target: &str) -> String {
    format!(
        "busybox timeout 1 busybox wget -q -O /dev/null http://{target}/ 2>&1 && echo status 0 || echo status $?"
    )
}

#[track_caller]
pub fn outcome(output: &str) -> Dial {
    match output {
        _ if output.contains("status 0") => Dial::Connected,
        _ if output.contains("Connection refused") => Dial::Refused,
        _ if output.contains("status 143") => Dial::Hung,
        _ => panic!("the pod said: {output}"),
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.attempt("kubectl get pods -A -o wide --request-timeout 5s; kubectl events -A --types Warning | tail; kubectl breaker status"));
        }
    }
}
