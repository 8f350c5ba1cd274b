//! A cluster of one test's own, from `node.sh`.

use std::{fs, process::Command, time::Duration};

use breaker_tests::{
    Dial, Host, Server, repository, run, sh, succeed, together, until_within, variable,
};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A web server on the node, outside every pod.
pub const SERVER: &str = "192.0.2.10:80";

pub struct Cluster {
    files: TempDir,
    node: Option<(Host, Server)>,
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
        let files = tempfile::Builder::new().prefix("breaker-k8s-").tempdir().unwrap();
        let mut cluster = Self { files, node: None };
        succeed(&mut cluster.script(&["up", &variable("BREAKER_IMAGE")]));
        let node = Host::of_process(succeed(&mut cluster.script(&["pid"])).trim());
        let server = node.run(|| {
            sh("ip address add 192.0.2.10/32 dev lo");
            Server::start(SERVER)
        });
        cluster.node = Some((node, server));
        cluster
    }

    fn script(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(repository("tests/kubernetes/node.sh"));
        command.args(arguments).env("K8S_DIR", self.files.path());
        for name in ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"] {
            command.env_remove(name);
        }
        command
    }

    fn command(&self, line: &str) -> Command {
        self.script(&["run", "sh", "-ec", line])
    }

    /// Runs a shell line on the node. It has to succeed.
    #[track_caller]
    pub fn sh(&self, line: &str) -> String {
        succeed(&mut self.command(line))
    }

    /// What it prints, whether it succeeds or not.
    pub fn attempt(&self, line: &str) -> String {
        let (_, output, errors) = run(&mut self.command(line));
        output + &errors
    }

    /// Returns its path on the node.
    pub fn write(&self, name: &str, content: &str) -> String {
        let path = self.files.path().join(name);
        fs::write(&path, content).unwrap();
        path.display().to_string()
    }

    pub fn apply(&self, manifest: &str) {
        self.sh(&format!("kubectl apply -f {}", self.write("manifest.yaml", manifest)));
    }

    /// Starts pods that have this `metadata`, and run `script`.
    pub fn start_pods(&self, metadata: &[Value], script: &str) {
        let pod = |metadata: &Value| {
            let container =
                json!({"name": "app", "image": "localhost/busybox:dev", "args": ["-c", script]});
            let spec = json!({"terminationGracePeriodSeconds": 0, "containers": [container]});
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        };
        let items: Vec<_> = metadata.iter().map(pod).collect();
        self.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
        let manifest = self.files.path().join("manifest.yaml");
        self.sh(&format!(
            "kubectl wait --for=condition=Ready --timeout=120s -f {}",
            manifest.display()
        ));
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

    /// Replaces the node's rule for packets that arrive there. An empty one lets all by.
    pub fn filter(&self, rule: &str) {
        let chain = format!("chain faults {{ type filter hook input priority -10; {rule}\n}}");
        self.sh(&format!("nft 'table inet faults {{}}; delete table inet faults; table inet faults {{ {chain}; }}'"));
    }

    /// The status of the agent that `kubectl exec` finds as `agent`.
    #[track_caller]
    pub fn status(&self, agent: &str) -> Value {
        serde_json::from_str(
            &self.sh(&format!("kubectl exec {agent} -- breaker-agent status --json")),
        )
        .unwrap()
    }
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
            let report = "kubectl get pods,events -A | tail -n 40; tail -n 30 /var/log/pods/*/agent/* /var/log/pods/*/breaker/*";
            eprintln!("{}", self.attempt(report));
        }
        self.node = None;
        run(&mut self.script(&["down"]));
    }
}
