//! Decides which of the node's pods are guarded.
//!
//! The API server says which pods are wanted, and the cgroup tree says which exist. A pod is
//! enrolled while both hold. If the API server is unreachable, the first list just stops changing.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    pin::pin,
    sync::Arc,
};

use anyhow::{Context, Result};
use breaker_core::PodId;
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{ObjectMeta, PartialObjectMeta},
    runtime::{WatchStreamExt, watcher},
};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::task::spawn_local;

use crate::{
    config::{Environment, FromText, Kubernetes},
    engine::{Engine, Enrolment},
    kernel::{cgroup, sys::Readable},
    task::Task,
};

/// A pod with this annotation set to "false" is left alone.
const OPT_OUT: &str = "breaker-agent/enabled";
/// A static pod's cgroup is named after this, and not after its UID in the API.
const MIRROR: &str = "kubernetes.io/config.mirror";

pub struct Pods {
    engine: Arc<Engine>,
    client: Client,
    node: String,
    root: PathBuf,
    watching: Option<(Kubernetes, Task)>,
}

impl Pods {
    pub async fn new(engine: Arc<Engine>, root: &Path, environment: &Environment) -> Result<Self> {
        let node = environment
            .get("NODE_NAME")
            .context("cgroup = \"pods\" needs the variable NODE_NAME; set it from spec.nodeName")?;
        // It is installed already if this is not the first.
        _ = crate::transport::crypto().install_default();
        let client = Client::try_default()
            .await
            .context("cgroup = \"pods\" needs a service account or a kubeconfig")?;
        Ok(Self { engine, client, node: node.into(), root: root.into(), watching: None })
    }

    /// Until a changed selection has been listed, the old one stays enrolled.
    pub fn follow(&mut self, selection: &Kubernetes) {
        if self.watching.as_ref().is_some_and(|(current, _)| current == selection) {
            return;
        }
        let config = watcher::Config::default()
            .fields(&format!("spec.nodeName={}", self.node))
            .labels(&selection.selector);
        let watching = watch(
            self.engine.clone(),
            Api::all(self.client.clone()),
            config,
            selection.clone(),
            self.root.clone(),
        );
        let engine = self.engine.clone();
        let task = spawn_local(async move {
            if let Err(error) = watching.await {
                engine.warn(
                    None,
                    format!(
                        "cannot watch the pods' cgroups, so no more pods are enrolled: {error}"
                    ),
                );
            }
        });
        self.watching = Some((selection.clone(), task.into()));
    }
}

async fn watch(
    engine: Arc<Engine>,
    api: Api<PartialObjectMeta<Pod>>,
    config: watcher::Config,
    selection: Kubernetes,
    root: PathBuf,
) -> Result<()> {
    let mut events = pin!(watcher(api, config).default_backoff());
    // The kubelet makes a pod's cgroup well before it starts a container there, so being told of
    // it enrols the pod ahead of its first connection.
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
    let changes = Readable::of(&inotify)?;
    let (mut wanted, mut listing) = (None::<HashMap<String, Enrolment>>, HashMap::new());
    let mut reachable = true;
    loop {
        for parent in cgroup::pod_parents(&root) {
            inotify.add_watch(&parent, AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE)?;
        }
        if let Some(wanted) = &wanted {
            let present = cgroup::pods_under(&root).into_iter();
            engine.set_pods(
                present
                    .filter_map(|(uid, id)| Some((PodId(id), wanted.get(&uid)?.clone())))
                    .collect(),
            );
        }
        tokio::select! {
            () = changes.arrival() => while inotify.read_events().is_ok() {},
            Some(event) = events.next() => {
                if let (Err(error), true) = (&event, std::mem::replace(&mut reachable, event.is_ok())) {
                    engine.warn(None, format!("cannot watch this node's pods; those known stay guarded, and no new one is: {error}"));
                }
                match event {
                    Ok(watcher::Event::Init) => listing.clear(),
                    Ok(watcher::Event::InitApply(pod)) => note(&mut listing, &pod.metadata, &selection),
                    Ok(watcher::Event::InitDone) => wanted = Some(std::mem::take(&mut listing)),
                    Ok(watcher::Event::Apply(pod)) => note(wanted.get_or_insert_default(), &pod.metadata, &selection),
                    Ok(watcher::Event::Delete(pod)) => _ = wanted.get_or_insert_default().remove(&cgroup_uid(&pod.metadata)),
                    Err(_) => {}
                }
            }
        }
    }
}

fn annotation<'a>(pod: &'a ObjectMeta, name: &str) -> Option<&'a String> {
    pod.annotations.as_ref()?.get(name)
}

fn cgroup_uid(pod: &ObjectMeta) -> String {
    annotation(pod, MIRROR).or(pod.uid.as_ref()).cloned().unwrap_or_default()
}

fn note(wanted: &mut HashMap<String, Enrolment>, pod: &ObjectMeta, selection: &Kubernetes) {
    match enrolment(pod, selection) {
        Some(enrolment) => wanted.insert(cgroup_uid(pod), enrolment),
        None => wanted.remove(&cgroup_uid(pod)),
    };
}

/// `None` if the pod is not to be guarded.
fn enrolment(pod: &ObjectMeta, selection: &Kubernetes) -> Option<Enrolment> {
    let (namespace, name) = (pod.namespace.as_ref()?, pod.name.as_ref()?);
    let chosen = (selection.namespaces.is_empty() || selection.namespaces.contains(namespace))
        && !selection.exclude_namespaces.contains(namespace)
        && annotation(pod, OPT_OUT).is_none_or(|value| bool::from_text(value) != Ok(false));
    let controller =
        pod.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
    let owner = controller.map_or(format!("Pod/{name}"), |owner| {
        // During a rollout a Deployment has two ReplicaSets, but it is still one workload.
        let hash = pod.labels.as_ref().and_then(|labels| labels.get("pod-template-hash"));
        format!(
            "{}/{}",
            owner.kind,
            hash.and_then(|hash| owner.name.strip_suffix(hash)).unwrap_or(&owner.name)
        )
    });
    chosen.then(|| Enrolment {
        name: format!("{namespace}/{name}"),
        owner: format!("{namespace}/{owner}"),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::config::Source;

    fn enrol(config: &str, pod: Value) -> Option<Enrolment> {
        enrolment(
            &serde_json::from_value(pod).unwrap(),
            &Source::default().parse(config).unwrap().kubernetes,
        )
    }

    #[test]
    fn kube_system_and_annotated_pods_are_left_out() {
        assert!(enrol("", json!({"namespace": "ci", "name": "a"})).is_some());
        assert!(enrol("", json!({"namespace": "kube-system", "name": "a"})).is_none());
        assert!(
            enrol("", json!({"namespace": "ci", "name": "a", "annotations": {OPT_OUT: " False"}}))
                .is_none()
        );
        assert!(
            enrol("kubernetes.namespaces = ['web']", json!({"namespace": "ci", "name": "a"}))
                .is_none()
        );
        assert!(
            enrol(
                "kubernetes.namespaces = ['kube-system']",
                json!({"namespace": "kube-system", "name": "a"})
            )
            .is_some()
        );
    }

    #[test]
    fn two_replica_sets_of_one_deployment_are_one_owner() {
        let owner = |deployment: &str, hash: &str| {
            let reference = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{deployment}-{hash}"), "uid": hash, "controller": true});
            let pod = json!({"namespace": "ci", "name": hash, "labels": {"pod-template-hash": hash}, "ownerReferences": [reference]});
            enrol("", pod).unwrap().owner
        };
        assert_eq!(owner("web", "5d4f"), owner("web", "77c9"));
        assert_ne!(owner("web", "5d4f"), owner("api", "5d4f"));
    }
}
