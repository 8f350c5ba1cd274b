//! Decides which of the node's pods are guarded.
//!
//! The API server says which pods are wanted, and the cgroup tree says which exist. A pod is
//! enrolled while both hold. If the API server is unreachable, the first list just stops changing.

use std::{
    collections::HashMap,
    future::pending,
    io,
    path::{Path, PathBuf},
    pin::pin,
    time::Duration,
};

use anyhow::{Context, Result};
use breaker_core::PodId;
use futures_util::TryStreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{ObjectMeta, PartialObjectMeta},
    runtime::watcher,
};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::{sync::watch, task::spawn_local, time::sleep};

use crate::{
    bpf::{cgroup, sys::Readable},
    config::{Environment, FromText, Kubernetes},
    event::{Event, Events},
    snapshot::{Enrolment, Part},
    task::Task,
};

/// The API server ends each watch after this many seconds, so a dead connection shows soon after.
const WATCH_SECONDS: u32 = 50;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// The first and the longest wait before the pods are listed again after an error.
const RELIST: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
/// The cgroups are read this often even if inotify says nothing, as after their root is made anew.
const RESCAN: Duration = Duration::from_secs(2);
/// A pod with this annotation set to "false" is left alone.
const OPT_OUT: &str = "breaker-agent/enabled";
/// A static pod's cgroup is named after this, and not after its UID in the API.
const MIRROR: &str = "kubernetes.io/config.mirror";

/// The pods that should be guarded, by the UID in their cgroup's name. `None` until they are listed.
type Wanted = Option<HashMap<String, Enrolment>>;

pub struct Pods {
    events: Events,
    client: Client,
    node: String,
    wanted: watch::Sender<Wanted>,
    watching: Option<(Kubernetes, Task)>,
    _enrolling: Task,
}

impl Pods {
    pub async fn new(events: Events, root: &Path, environment: &Environment) -> Result<Self> {
        let node = environment
            .get("NODE_NAME")
            .context("cgroup = \"pods\" needs the variable NODE_NAME; set it from spec.nodeName")?;
        // It is installed already if this is not the first.
        _ = crate::config::crypto().install_default();
        let needs = "cgroup = \"pods\" needs a service account or a kubeconfig";
        let mut config = kube::Config::infer().await.context(needs)?;
        config.read_timeout = Some(REQUEST_TIMEOUT);
        let client = Client::try_from(config).context(needs)?;
        let (wanted, changes) = watch::channel(None);
        let _enrolling = spawn_local(enrol(root.into(), changes, events.clone())).into();
        Ok(Self { events, client, node: node.into(), wanted, watching: None, _enrolling })
    }

    /// Until a changed selection has been listed, the old one stays enrolled.
    pub fn follow(&mut self, selection: &Kubernetes) {
        if self.watching.as_ref().is_some_and(|(current, _)| current == selection) {
            return;
        }
        let watch = Watch {
            api: Api::all(self.client.clone()),
            config: watcher::Config::default()
                .fields(&format!("spec.nodeName={}", self.node))
                .labels(&selection.selector)
                .timeout(WATCH_SECONDS),
            selection: selection.clone(),
            wanted: self.wanted.clone(),
            events: self.events.clone(),
        };
        self.watching = Some((selection.clone(), spawn_local(watch.keep_up()).into()));
    }
}

/// Follows the API server's list of this node's pods.
struct Watch {
    api: Api<PartialObjectMeta<Pod>>,
    config: watcher::Config,
    selection: Kubernetes,
    wanted: watch::Sender<Wanted>,
    events: Events,
}

impl Watch {
    /// After an error the pods are listed anew. A watch that merely resumed would stay silent on a
    /// quiet node, and nothing would show that the trouble is over.
    async fn keep_up(self) {
        let mut wait = RELIST.0;
        loop {
            let started = tokio::time::Instant::now();
            let Err(error) = self.list_and_watch().await else { continue };
            // The server answers 410 once it has compacted its history, which is routine.
            if !matches!(&error, watcher::Error::WatchError(status) if status.code == 410) {
                let trouble = format!(
                    "cannot watch this node's pods; those known stay guarded, and no new one is: {error}"
                );
                self.events.send(Event::Trouble(Part::PodWatch, Some(trouble))).await;
            }
            wait = if started.elapsed() > RELIST.1 { RELIST.0 } else { (wait * 2).min(RELIST.1) };
            sleep(wait.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }

    async fn list_and_watch(&self) -> watcher::Result<()> {
        let mut changes = pin!(watcher(self.api.clone(), self.config.clone()));
        let (mut listing, mut _all_clear) = (HashMap::new(), None::<Task>);
        while let Some(change) = changes.try_next().await? {
            match change {
                watcher::Event::Init => listing.clear(),
                watcher::Event::InitApply(pod) => {
                    note(&mut listing, &pod.metadata, &self.selection)
                }
                watcher::Event::InitDone => {
                    self.wanted.send_replace(Some(std::mem::take(&mut listing)));
                    // Listing may be allowed where watching is not, so the watch has to last a moment.
                    let events = self.events.clone();
                    let all_clear = spawn_local(async move {
                        sleep(RELIST.0).await;
                        events.send(Event::Trouble(Part::PodWatch, None)).await;
                    });
                    _all_clear = Some(all_clear.into());
                }
                watcher::Event::Apply(pod) => self.wanted.send_modify(|wanted| {
                    note(wanted.get_or_insert_default(), &pod.metadata, &self.selection);
                }),
                watcher::Event::Delete(pod) => self.wanted.send_modify(|wanted| {
                    wanted.get_or_insert_default().remove(&cgroup_uid(&pod.metadata));
                }),
            }
        }
        Ok(())
    }
}

/// Enrols the wanted pods whose cgroups exist. The kubelet makes a pod's cgroup well before it
/// starts a container there, so being told of it enrols the pod ahead of its first connection.
async fn enrol(root: PathBuf, mut wanted: watch::Receiver<Wanted>, events: Events) {
    let (mut inotify, mut enrolled) = (None, HashMap::new());
    loop {
        let trouble = watch_cgroups(&mut inotify, &root).err().map(|error| {
            format!("cannot watch the pods' cgroups, so a new pod is guarded up to {RESCAN:?} late: {error}")
        });
        events.send(Event::Trouble(Part::PodCgroups, trouble)).await;
        let present = cgroup::pods_under(&root);
        let current = wanted.borrow_and_update().as_ref().map(|wanted| {
            let found = |(uid, id)| Some((PodId(id), wanted.get(&uid)?.clone()));
            present.into_iter().filter_map(found).collect::<HashMap<_, _>>()
        });
        // Out of descriptors the cgroups cannot be read, and the pods that are known must stay.
        if let Some(current) = current.filter(|it| *it != enrolled && root.read_dir().is_ok()) {
            enrolled = current;
            events.send(Event::Pods(enrolled.clone())).await;
        }
        let changed = async {
            let Some((inotify, readable)) = &inotify else { return pending().await };
            readable.arrival().await;
            while inotify.read_events().is_ok() {}
        };
        tokio::select! {
            () = changed => {}
            Ok(()) = wanted.changed() => {}
            () = sleep(RESCAN) => {}
        }
    }
}

fn watch_cgroups(inotify: &mut Option<(Inotify, Readable)>, root: &Path) -> io::Result<()> {
    let (inotify, _) = match inotify {
        Some(existing) => existing,
        None => {
            let new = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
            let readable = Readable::of(&new)?;
            inotify.insert((new, readable))
        }
    };
    for parent in cgroup::pod_parents(root) {
        inotify.add_watch(&parent, AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE)?;
    }
    Ok(())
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
    chosen.then(|| Enrolment {
        name: format!("{namespace}/{name}"),
        workload: format!("{namespace}/{}", workload(pod).unwrap_or(format!("Pod/{name}"))),
    })
}

/// The pod's controller or, where that is only one run or revision, the controller behind it. Names
/// tell that, so the agent needs no right to read Jobs or ReplicaSets.
fn workload(pod: &ObjectMeta) -> Option<String> {
    let owner = pod.owner_references.iter().flatten().find(|it| it.controller == Some(true))?;
    let hash = pod.labels.as_ref().and_then(|labels| labels.get("pod-template-hash"));
    let name = match owner.name.rsplit_once('-') {
        // During a rollout a Deployment has two ReplicaSets.
        Some((deployment, suffix)) if hash.is_some_and(|hash| hash == suffix) => deployment,
        // A CronJob names each Job after the minute, counted from 1970, that it was due.
        Some((cron_job, due))
            if owner.kind == "Job" && due.len() >= 8 && due.parse::<u64>().is_ok() =>
        {
            cron_job
        }
        _ => &owner.name,
    };
    Some(format!("{}/{name}", owner.kind))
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
            enrol("", pod).unwrap().workload
        };
        assert_eq!(owner("web", "5d4f"), owner("web", "77c9"));
        assert_ne!(owner("web", "5d4f"), owner("api", "5d4f"));
    }

    #[test]
    fn two_runs_of_one_cron_job_are_one_owner() {
        let owner = |job: &str| {
            let reference = json!({"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": job, "controller": true});
            enrol("", json!({"namespace": "ci", "name": job, "ownerReferences": [reference]}))
                .unwrap()
                .workload
        };
        assert_eq!(owner("backup-29971440"), owner("backup-29971445"));
        assert_ne!(owner("backup-29971440"), owner("report-29971440"));
        assert_ne!(owner("shard-1"), owner("shard-2"));
    }
}
