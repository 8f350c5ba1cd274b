//! Decides which of the node's pods are to be guarded, and in which mode.

use std::rc::Rc;

use breaker_core::PodMode;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::{
    Api,
    api::{ObjectMeta, PartialObjectMeta},
    runtime::watcher,
};
use tokio::sync::{Notify, watch};

use super::{
    annotations::Annotations,
    cluster::{Cluster, LONG_WATCH, SHORT_WATCH},
    enrol::{Wanted, enrol},
    mirror::{Mirror, Watch},
};
use crate::{
    config::{FromText, Kubernetes},
    event::KubeEvent,
    snapshot::{Enrolment, Part},
};

/// A static pod's cgroup is named after this, and not after its UID in the API.
const STATIC_UID: &str = "kubernetes.io/config.mirror";

/// The annotations by which Istio, in both its modes, Linkerd, Consul and Kuma mark their pods.
const MESH_MARKS: [&str; 5] = [
    "sidecar.istio.io/status",
    "ambient.istio.io/redirection",
    "linkerd.io/proxy-version",
    "consul.hashicorp.com/connect-inject-status",
    "kuma.io/sidecar-injected",
];

#[derive(Debug, PartialEq)]
struct Known {
    namespace: String,
    /// With the mode that it has if no annotation says otherwise.
    enrolment: Enrolment,
    annotations: Annotations,
    is_in_mesh: bool,
}

pub async fn follow(cluster: &Cluster) {
    let (wanted, changes) = watch::channel(None);
    // Until a changed selection has been listed, the old one stays enrolled.
    let choose = async |selection: &Kubernetes| choose(cluster, selection, &wanted).await;
    tokio::join!(
        enrol(&cluster.root, changes, &cluster.events),
        cluster.with_settings(|it| it.kubernetes.clone(), choose),
    );
}

async fn choose(cluster: &Cluster, selection: &Kubernetes, wanted: &watch::Sender<Wanted>) {
    let changes = Rc::new(Notify::new());
    let on_this_node =
        watcher::Config::default().fields(&format!("spec.nodeName={}", cluster.node));
    let pods = Watch {
        api: Api::<PartialObjectMeta<Pod>>::all(cluster.client.clone()),
        config: on_this_node.labels(&selection.selector).timeout(SHORT_WATCH),
        digest: |pod| digest(&pod.metadata),
        part: Part::PodWatch,
        trouble: "cannot watch this node's pods; those known stay guarded, and no new one is",
    };
    let namespaces = Watch {
        api: Api::<PartialObjectMeta<Namespace>>::all(cluster.long_client.clone()),
        config: watcher::Config::default().timeout(LONG_WATCH),
        digest: |it| {
            let annotations = Annotations::of("Namespace", &it.metadata);
            (
                it.metadata.name.unwrap_or_default(),
                annotations.get("mode").is_some().then_some(annotations),
            )
        },
        part: Part::NamespaceWatch,
        trouble: "cannot watch the namespaces for their modes; until they have been read once, no pod is guarded",
    };
    let pods = Mirror::start(pods, &changes, &cluster.events);
    let namespaces = selection.modes.then(|| Mirror::start(namespaces, &changes, &cluster.events));
    let mut complained = Vec::new();
    loop {
        changes.notified().await;
        pods.take_changed();
        namespaces.as_ref().map(Mirror::take_changed);
        let (pods, namespaces) = (pods.contents(), namespaces.as_ref().map(Mirror::contents));
        if !pods.is_listed || namespaces.as_ref().is_some_and(|it| !it.is_listed) {
            continue;
        }
        let mut wrong = Vec::new();
        let chosen = pods.items.iter().filter_map(|(uid, pod)| {
            let namespace = namespaces.as_ref().and_then(|it| it.items.get(&pod.namespace));
            Some((uid.clone(), enrolment(pod, namespace, selection, &mut wrong)?))
        });
        wanted.send_replace(Some(chosen.collect()));
        complained.retain(|it| wrong.contains(it));
        for kube_event in wrong {
            if !complained.contains(&kube_event) {
                complained.push(kube_event.clone());
                cluster.complain(kube_event);
            }
        }
    }
}

fn digest(pod: &ObjectMeta) -> (String, Option<Known>) {
    let static_uid = pod.annotations.as_ref().and_then(|all| all.get(STATIC_UID));
    let uid = static_uid.or(pod.uid.as_ref()).cloned().unwrap_or_default();
    let known = pod.namespace.as_ref().zip(pod.name.as_ref()).map(|(namespace, name)| Known {
        namespace: namespace.clone(),
        enrolment: Enrolment {
            name: format!("{namespace}/{name}"),
            uid: uid.clone(),
            workload: format!("{namespace}/{}", workload(pod).unwrap_or(format!("Pod/{name}"))),
            mode: PodMode::Inherit,
        },
        annotations: Annotations::of("Pod", pod),
        is_in_mesh: (pod.annotations.iter().flatten())
            .any(|(key, value)| MESH_MARKS.contains(&key.as_str()) && value != "disabled"),
    });
    (uid, known)
}

/// `None` if the pod is not to be guarded. A pod's own mode beats its namespace's.
fn enrolment(
    pod: &Known,
    namespace: Option<&Annotations>,
    selection: &Kubernetes,
    wrong: &mut Vec<KubeEvent>,
) -> Option<Enrolment> {
    let chosen = (selection.namespaces.is_empty() || selection.namespaces.contains(&pod.namespace))
        && !selection.exclude_namespaces.contains(&pod.namespace)
        && pod.annotations.parse("enabled", bool::from_text, wrong) != Some(false);
    let mut sources =
        [&pod.annotations].into_iter().chain(namespace).filter(|_| chosen && selection.modes);
    let mode = sources.find_map(|it| it.parse("mode", parse_mode, wrong));
    let mode = mode.unwrap_or(Some(PodMode::Inherit)).filter(|_| chosen)?;
    // A mesh's proxy judges the backends itself, and routes by the ClusterIP that the app has dialled.
    // Its dials must not be refused nor the app's steered, unless the pod itself asks for that.
    let insists = selection.modes
        && pod.annotations.get("mode").map(parse_mode) == Some(Ok(Some(PodMode::Enforce)));
    let mode = if pod.is_in_mesh && !insists { PodMode::Observe } else { mode };
    Some(Enrolment { mode, ..pod.enrolment.clone() })
}

/// `None` for `off`.
fn parse_mode(text: &str) -> Result<Option<PodMode>, String> {
    match text.to_lowercase().as_str() {
        "observe" => Ok(Some(PodMode::Observe)),
        "enforce" => Ok(Some(PodMode::Enforce)),
        // YAML 1.1 reads a bare `off` as false, and some tools then write it back so.
        "off" | "false" => Ok(None),
        _ => Err("use observe, enforce or off".into()),
    }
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

    const OPT_OUT: &str = "breaker-agent/enabled";

    fn enrol(config: &str, pod: Value) -> Option<Enrolment> {
        enrol_in(config, json!({}), pod).0
    }

    fn enrol_in(config: &str, namespace: Value, pod: Value) -> (Option<Enrolment>, Vec<KubeEvent>) {
        let pod = digest(&serde_json::from_value(pod).unwrap()).1.unwrap();
        let namespace = Annotations::of("Namespace", &serde_json::from_value(namespace).unwrap());
        let (selection, mut wrong) =
            (Source::default().parse(config).unwrap().kubernetes, Vec::new());
        (enrolment(&pod, Some(&namespace), &selection, &mut wrong), wrong)
    }

    #[test]
    fn a_pods_mode_beats_its_namespaces_unless_it_is_wrong_or_modes_are_forbidden() {
        let mode = |config, of_namespace: &str, of_pod: &str| {
            let object = |mode| json!({"namespace": "ci", "name": "a", "annotations": {"breaker-agent/mode": mode}});
            let (enrolment, wrong) = enrol_in(config, object(of_namespace), object(of_pod));
            (enrolment.map(|it| it.mode), wrong.iter().map(|it| it.kind).collect::<Vec<_>>())
        };
        let allowed = "kubernetes.modes = true";
        assert_eq!(mode(allowed, "enforce", " Observe "), (Some(PodMode::Observe), vec![]));
        assert_eq!(mode(allowed, "off", "enforce"), (Some(PodMode::Enforce), vec![]));
        assert_eq!(mode(allowed, "off", "enforc"), (None, vec!["Pod"]));
        assert_eq!(mode(allowed, "?", "?"), (Some(PodMode::Inherit), vec!["Pod", "Namespace"]));
        assert_eq!(mode("", "off", "enforce"), (Some(PodMode::Inherit), vec![]));
    }

    #[test]
    fn a_pod_in_a_mesh_is_only_observed_unless_it_asks_for_more_itself() {
        let mode = |annotations: Value| {
            let namespace = json!({"name": "ci", "annotations": {"breaker-agent/mode": "enforce"}});
            let pod = json!({"namespace": "ci", "name": "a", "annotations": annotations});
            enrol_in("kubernetes.modes = true", namespace, pod).0.unwrap().mode
        };
        assert_eq!(mode(json!({"sidecar.istio.io/status": "{}"})), PodMode::Observe);
        assert_eq!(mode(json!({"ambient.istio.io/redirection": "disabled"})), PodMode::Enforce);
        let insisting = json!({"linkerd.io/proxy-version": "1", "breaker-agent/mode": "enforce"});
        assert_eq!(mode(insisting), PodMode::Enforce);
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
