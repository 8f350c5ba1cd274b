//! Follows the cluster's Services, with the policy and the backends of each.
//!
//! Every Service and EndpointSlice is watched, as kube-proxy does. Which of them a pod will call
//! cannot be known, and its first connect in trouble has no time to wait for the API server.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use breaker_core::{Policy, ServicePort};
use k8s_openapi::api::{core::v1, discovery::v1::EndpointSlice};
use kube::{Api, runtime::watcher};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{
    annotations::Annotations,
    cluster::{Cluster, LONG_WATCH},
    mirror::{Mirror, Watch},
    slices::{self, Slice},
};
use crate::{
    bpf::{other_programs, preflight},
    config::{FromText, Layered},
    event::{Event, KubeEvent},
    routes::{ObjectName, OptedIn, Service},
    snapshot::Part,
};

/// How often the agent looks whether it has to stand back.
const LOOK_AROUND: Duration = Duration::from_secs(5);
/// Changes that come within this time go to the control loop together.
const GATHER: Duration = Duration::from_millis(50);
/// So many take the control loop a few milliseconds.
const BATCH: usize = 256;

/// What is kept of a Service.
#[derive(Debug, PartialEq)]
struct Spec {
    object: ObjectName,
    /// Each TCP port of each ClusterIP, with the port's name.
    ports: Vec<(SocketAddr, String)>,
    annotations: Annotations,
    /// Why kube-proxy's choice of a backend cannot be made in its place.
    obstacle: Option<&'static str>,
    /// Its `internalTrafficPolicy` is `Local`.
    is_local: bool,
}

/// What is the same for all the Services.
struct Node<'a> {
    name: &'a str,
    layers: &'a Layered,
    /// The policy of those that have no annotation, which they share.
    usual: &'a Arc<Policy>,
    /// Why no Service's clients may be steered here.
    obstacle: Option<&'a Arc<str>>,
}

/// The Services that the control loop knows, each with the complaints that were made about it.
type Told = BTreeMap<String, Vec<KubeEvent>>;

pub async fn follow(cluster: &Cluster) {
    let mut told = Told::new();
    let watch = async |layers: &Option<Layered>| match layers {
        Some(layers) => watch(cluster, layers, &mut told).await,
        None => {
            cluster.events.send(Event::Trouble(Part::Backends, None)).await;
            if !told.is_empty() {
                let gone = told.keys().map(|name| (name.as_str().into(), None)).collect();
                cluster.events.send(Event::Services(gone)).await;
                told.clear();
            }
        }
    };
    cluster.with_settings(|it| it.kubernetes.services.then(|| it.layers.clone()), watch).await;
}

async fn watch(cluster: &Cluster, layers: &Layered, told: &mut Told) {
    let changes = Rc::new(Notify::new());
    let config = watcher::Config::default().timeout(LONG_WATCH);
    let services = Watch {
        api: Api::<v1::Service>::all(cluster.long_client.clone()),
        config: config.clone(),
        digest,
        part: Part::ServiceWatch,
        trouble: "cannot watch the Services, so changes to them are missed",
    };
    let slices = Watch {
        api: Api::<EndpointSlice>::all(cluster.long_client.clone()),
        config: config.clone().labels("kubernetes.io/service-name,!service.kubernetes.io/headless"),
        digest: slices::digest,
        part: Part::SliceWatch,
        trouble: "cannot watch the EndpointSlices, so changes to the Services' backends are missed",
    };
    let services = Mirror::start(services, &changes, &cluster.events);
    let slices = Mirror::start(slices, &changes, &cluster.events);
    let usual = Arc::new(layers.clone().finish().for_unlisted());
    let mut stale = BTreeSet::from_iter(told.keys().cloned());
    let (mut neighbour, mut looked, mut obstacle) = (None, None::<Instant>, None);
    loop {
        _ = timeout(LOOK_AROUND, changes.notified()).await;
        sleep(GATHER).await;
        let changed = slices.take_changed();
        stale.extend(changed.iter().filter_map(|key| Some(key.split_once('/')?.0.to_owned())));
        stale.extend(services.take_changed());
        if looked.is_none_or(|at| at.elapsed() >= LOOK_AROUND) {
            (looked, neighbour) = (Some(Instant::now()), reason_to_stand_back(cluster));
        }
        let is_denied = services.contents().is_denied || slices.contents().is_denied;
        let denial = is_denied.then(|| "the agent may not watch Services or EndpointSlices".into());
        let found: Option<Arc<str>> = neighbour.clone().or(denial).map(Into::into);
        if obstacle != found {
            obstacle = found;
            stale.extend(services.contents().items.keys().cloned());
        }
        // It is a problem only where somebody has asked for more. `status` says so either way.
        let asked =
            obstacle.as_ref().filter(|_| services.contents().items.values().any(is_annotated));
        let trouble =
            asked.map(|why| format!("every Service's backends are left alone, since {why}"));
        cluster.events.send(Event::Trouble(Part::Backends, trouble)).await;
        let node = Node { name: &cluster.node, layers, usual: &usual, obstacle: obstacle.as_ref() };
        let is_listed = services.contents().is_listed && slices.contents().is_listed;
        while (is_listed || is_denied) && !stale.is_empty() {
            let describe = |name: String| {
                let (services, slices) = (services.contents(), slices.contents());
                let Some(spec) = services.items.get(&name) else {
                    told.remove(&name);
                    return (name.into(), None);
                };
                // A slash sorts just before a zero.
                let own = slices.items.range(format!("{name}/")..format!("{name}0"));
                let own: Vec<_> = own.map(|(_, slice)| slice).collect();
                let mut wrong = Vec::new();
                let service = Service {
                    addresses: spec.ports.iter().map(|it| it.0).collect(),
                    object: spec.object.clone(),
                    opted_in: guard(spec, &own, &node, &mut wrong),
                };
                let complained = told.entry(name.clone()).or_default();
                complained.retain(|it| wrong.contains(it));
                wrong.retain(|it| !complained.contains(it) && speaks_for(&own, &cluster.node));
                wrong.iter().cloned().for_each(|it| cluster.complain(it));
                complained.extend(wrong);
                (name.into(), Some(service))
            };
            let names: Vec<_> = stale.iter().take(BATCH).cloned().collect();
            cluster
                .events
                .send(Event::Services(names.iter().cloned().map(describe).collect()))
                .await;
            names.iter().for_each(|name| _ = stale.remove(name));
        }
    }
}

/// Whether this node is one of those that tell of a Service's mistakes. All of a large cluster's
/// would write the same Event, so that is left to those with one of its backends, if any has.
fn speaks_for(slices: &[&Slice], node: &str) -> bool {
    let nodes = || slices.iter().flat_map(|it| &it.backends).filter_map(|it| it.node.as_deref());
    nodes().next().is_none() || nodes().any(|it| it == node)
}

fn reason_to_stand_back(cluster: &Cluster) -> Option<String> {
    if !preflight::has_sys_admin() {
        return Some(
            "the agent lacks CAP_SYS_ADMIN, which it needs to enter a pod's network".into(),
        );
    }
    match other_programs::other_connect_hook(&cluster.root) {
        Ok(other) => other.map(|name| {
            format!("another program ({name}) is on the connect hook, as when the network plugin balances at the socket")
        }),
        Err(error) => Some(format!("the agent cannot tell whether the network plugin balances at the socket: {error:#}")),
    }
}

fn digest(service: v1::Service) -> (String, Option<Spec>) {
    let (metadata, spec) = (service.metadata, service.spec.unwrap_or_default());
    let ips = spec.cluster_ips.or(spec.cluster_ip.map(|ip| vec![ip])).unwrap_or_default();
    let ips: Vec<IpAddr> = ips.iter().filter_map(|ip| ip.parse().ok()).collect();
    let mut ports = Vec::new();
    for port in spec.ports.iter().flatten().filter(|it| slices::is_tcp(it.protocol.as_deref())) {
        let name = port.name.clone().unwrap_or_default();
        ports.extend(ips.iter().map(|&ip| (SocketAddr::new(ip, port.port as u16), name.clone())));
    }
    let has_other_proxy = metadata
        .labels
        .iter()
        .any(|it| it.contains_key("service.kubernetes.io/service-proxy-name"));
    let obstacles = [
        (ips.is_empty(), "it has no ClusterIP, so its clients dial its backends themselves"),
        (ports.is_empty(), "it has no TCP port"),
        (
            spec.session_affinity.as_deref() == Some("ClientIP"),
            "it has sessionAffinity, which steering would break",
        ),
        (has_other_proxy, "another proxy than kube-proxy routes it"),
    ];
    let [namespace, name, uid] = [&metadata.namespace, &metadata.name, &metadata.uid]
        .map(|it| it.as_deref().unwrap_or_default());
    ports.shrink_to_fit();
    let spec = Spec {
        object: ObjectName::new(namespace, name, uid),
        obstacle: obstacles.into_iter().find(|it| it.0).map(|it| it.1),
        ports,
        annotations: Annotations::of("Service", &metadata),
        is_local: spec.internal_traffic_policy.as_deref() == Some("Local"),
    };
    (format!("{name}.{namespace}"), Some(spec))
}

/// Whether its owners have asked for something, and so are to be told if they cannot have it.
fn is_annotated(spec: &Spec) -> bool {
    spec.annotations.iter().next().is_some()
        && spec.annotations.get("enabled").map(bool::from_text) != Some(Ok(false))
}

/// `None` if the Service has opted out, or has nothing to guard.
fn guard(
    spec: &Spec,
    slices: &[&Slice],
    node: &Node,
    wrong: &mut Vec<KubeEvent>,
) -> Option<OptedIn> {
    let annotations = &spec.annotations;
    if annotations.parse("enabled", bool::from_text, wrong) == Some(false)
        || (spec.ports.is_empty() && !is_annotated(spec))
    {
        return None;
    }
    let keys = annotations.iter().filter(|(key, _)| *key != "enabled");
    let (layers, refused) = node.layers.clone().annotated(keys);
    wrong.extend(refused.iter().map(|(key, why)| annotations.ignored(key, why)));
    let (origins, policy) = (layers.origins, layers.finish().for_unlisted());
    let policy = if policy == **node.usual { node.usual.clone() } else { Arc::new(policy) };
    let only_on = spec.is_local.then_some(node.name);
    let backends =
        |(at, name): &(SocketAddr, String)| slices::backends_of(slices, (at.ip(), name), only_on);
    let backends: Vec<_> = spec.ports.iter().map(backends).collect();
    let own_obstacle = (spec.obstacle.or((!policy.recheck).then_some("recheck is off for it")))
        .or(backends.iter().find_map(|it| it.obstacle.as_deref()));
    if let Some(why) = own_obstacle.filter(|_| is_annotated(spec)) {
        let message = format!("Its clients are not steered round a failing backend, since {why}.");
        wrong.push(annotations.kube_event("BackendsLeftAlone", "", message));
    }
    let left_alone = node
        .obstacle
        .map(|why| (why.clone(), true))
        .or(own_obstacle.map(|why| (why.into(), false)));
    let port = |slices::Backends { all, unready, .. }| {
        // Without dials, nothing could tell one backend's trouble from the whole Service's.
        let backends = if policy.recheck { all } else { Vec::new() };
        Arc::new(ServicePort {
            policy: policy.clone(),
            backends,
            unready,
            may_steer: left_alone.is_none(),
        })
    };
    let (mut ports, endpoints): (Vec<_>, _) =
        (backends.into_iter().map(port).collect(), slices.iter().flat_map(|it| &it.backends));
    let mut pods: Vec<_> = endpoints.filter_map(|it| Some((it.ip, it.pod.clone()?))).collect();
    ports.shrink_to_fit();
    pods.shrink_to_fit();
    Some(OptedIn { ports, origins, left_alone, pods })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::config::Source;

    fn opt(annotations: Value, more: Value) -> (Option<OptedIn>, Vec<String>) {
        let mut spec = json!({"clusterIPs": ["10.96.0.7", "fd00::7"], "ports": [{"port": 80}]});
        spec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let service = json!({"metadata": {"name": "web", "namespace": "shop", "annotations": annotations}, "spec": spec});
        let spec = digest(serde_json::from_value(service).unwrap()).1.unwrap();
        let (layers, mut wrong) = (Source::default().parse("").unwrap().layers, Vec::new());
        let usual = Arc::new(layers.clone().finish().for_unlisted());
        let node = Node { name: "a", layers: &layers, usual: &usual, obstacle: None };
        (guard(&spec, &[], &node, &mut wrong), wrong.into_iter().map(|it| it.message).collect())
    }

    #[test]
    fn a_service_is_guarded_under_its_own_policy_unless_enabled_says_no() {
        let (opted_in, wrong) = opt(json!({"breaker-agent/Failure_Threshold": " 2 "}), json!({}));
        let thresholds: Vec<_> =
            opted_in.unwrap().ports.iter().map(|it| it.policy.failure_threshold).collect();
        assert_eq!((thresholds, wrong), (vec![2, 2], vec![]));
        let both =
            json!({"breaker-agent/failure-threshold": "2", "breaker-agent/enabled": "false"});
        assert_eq!(opt(both, json!({})).0, None);
        assert!(
            opt(json!({"example.com/enabled": "false"}), json!({})).0.unwrap().ports[0].may_steer
        );
    }

    #[test]
    fn a_bad_value_is_ignored_and_named() {
        let (opted_in, wrong) = opt(json!({"breaker-agent/failure-threshold": "many"}), json!({}));
        assert_eq!(opted_in.unwrap().ports[0].policy.failure_threshold, 5);
        assert!(
            wrong[0].contains("breaker-agent/failure-threshold: \"many\" is ignored"),
            "{wrong:?}"
        );
        let annotations =
            json!({"breaker-agent/enabled": "true", "breaker-agent/reset-timout": "1s"});
        let (opted_in, wrong) = opt(annotations, json!({}));
        assert_eq!(opted_in.unwrap().ports[0].policy.reset_timeout.as_secs(), 30);
        assert!(wrong[0].contains("did you mean reset-timeout?"), "{wrong:?}");
    }

    #[test]
    fn a_service_that_steering_would_harm_is_left_alone_with_the_reason() {
        for (spec, reason) in [
            (json!({"sessionAffinity": "ClientIP"}), "sessionAffinity"),
            (json!({"clusterIPs": ["None"]}), "no ClusterIP"),
            (json!({"ports": [{"port": 53, "protocol": "UDP"}]}), "no TCP port"),
        ] {
            assert_eq!(opt(json!({}), spec.clone()).1, [""; 0], "nobody has asked");
            let (opted_in, wrong) = opt(json!({"breaker-agent/enabled": "true"}), spec);
            assert!(
                opted_in.unwrap().left_alone.unwrap().0.contains(reason)
                    && wrong[0].contains(reason)
            );
        }
    }
}
