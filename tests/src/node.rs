//! A Kubernetes node without Kubernetes: pods' cgroups, and an API server that lists them.

use std::{
    fs,
    net::{Shutdown, TcpListener, TcpStream},
    path::PathBuf,
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use crate::{Agent, Lab, Launch, Raw};

const API: &str = "127.0.0.1:6443";

#[derive(Default)]
struct Api {
    pods: Vec<Value>,
    /// Each with the name of its resource, such as `services`.
    others: Vec<(&'static str, Value)>,
    /// It answers 403 to requests whose head contains this.
    forbidden: Option<&'static str>,
    watches: Vec<TcpStream>,
}

pub struct Node {
    root: PathBuf,
    api: Arc<Mutex<Api>>,
}

impl Node {
    pub fn new(lab: &Lab) -> Self {
        let node = Self { root: lab.cgroup.join("kubepods"), api: Arc::default() };
        fs::create_dir_all(node.root.join("agent")).unwrap();
        let (listener, api) = (TcpListener::bind(API).unwrap(), Arc::downgrade(&node.api));
        std::thread::spawn(move || {
            while let (Ok((stream, _)), Some(api)) = (listener.accept(), api.upgrade()) {
                answer(Raw::over(stream), &api);
            }
        });
        node
    }

    /// Call it before the agent starts. `owner` is such as `Job/backup`. Returns the pod's cgroup.
    pub fn add_pod(&self, name: &str, owner: &str) -> PathBuf {
        let pods = &mut self.api.lock().unwrap().pods;
        let (uid, (kind, owner)) = (format!("{:032x}", pods.len()), owner.split_once('/').unwrap());
        let owner = json!({"apiVersion": "v1", "kind": kind, "name": owner, "uid": owner, "controller": true});
        pods.push(json!({"metadata": {"namespace": "ci", "name": name, "uid": uid, "ownerReferences": [owner]}}));
        let cgroup = self.root.join(format!("pod{uid}"));
        fs::create_dir(&cgroup).unwrap();
        cgroup
    }

    /// Adds an object to a resource such as `services`. Call it before the agent starts.
    pub fn add(&self, resource: &'static str, object: Value) {
        self.api.lock().unwrap().others.push((resource, object));
    }

    /// Also ends the running watches.
    pub fn forbid(&self, requests: Option<&'static str>) {
        let api = &mut *self.api.lock().unwrap();
        api.forbidden = requests;
        api.watches.drain(..).for_each(|watch| _ = watch.shutdown(Shutdown::Both));
    }

    pub fn agent(&self, lab: &Lab, policy: &str) -> Agent {
        self.agent_with(lab, policy, "", Launch::OnNode)
    }

    /// `tables` are added to its config.
    pub fn agent_with(&self, lab: &Lab, policy: &str, tables: &str, how: Launch) -> Agent {
        let kubeconfig = json!({
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": format!("http://{API}")}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab"}}],
        });
        let kubeconfig = lab.write("kubeconfig", kubeconfig.to_string());
        let config = Lab::policy(policy) + "[kernel]\ncgroup = 'pods'\ndiscover = true\n" + tables;
        lab.agent_with(&config, how, |command| {
            command.env("KUBECONFIG", kubeconfig).env("NODE_NAME", "lab");
        })
    }
}

fn answer(mut client: Raw, api: &Mutex<Api>) {
    let (head, api) = (client.read_head(), &mut *api.lock().unwrap());
    let (status, body) = if api.forbidden.is_some_and(|part| head.contains(part)) {
        (
            403,
            json!({"kind": "Status", "status": "Failure", "code": 403, "reason": "Forbidden", "message": "pods is forbidden"}),
        )
    } else if head.contains("watch=true") {
        client.write("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n");
        return api.watches.push(client.0);
    } else {
        let asked =
            api.others.iter().filter(|(resource, _)| head.contains(&format!("/{resource}?")));
        let pods = api.pods.iter().filter(|_| head.contains("/pods?"));
        let items: Vec<_> = asked.map(|(_, object)| object).chain(pods).collect();
        (200, json!({"metadata": {"resourceVersion": "1"}, "items": items}))
    };
    client.write(&format!("HTTP/1.1 {status} \r\nconnection: close\r\n\r\n{body}\n"));
}
