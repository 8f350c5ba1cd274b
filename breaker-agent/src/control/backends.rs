//! Tells the owners of a Service, and of its backend's pod, that the backend is in trouble.
//!
//! Their callers may be another team's, in another namespace, so the Events on the callers' own pods
//! would never reach them.

use std::{collections::BTreeMap, net::SocketAddr};

use breaker_core::{BackendReport, PodId, Tables, Time, unfit_backends};

use crate::{
    english,
    event::KubeEvent,
    routes::{Directory, ObjectName},
    snapshot::PodNames,
};

/// An Event names so many of the callers.
const CALLERS_NAMED: usize = 5;

/// Two notices for each unfit backend that `is_due`, which is asked about it and its Service.
pub fn kube_events(
    tables: &Tables,
    directory: &Directory,
    pods: &PodNames,
    mut is_due: impl FnMut(SocketAddr, SocketAddr) -> bool,
    now: Time,
) -> Vec<KubeEvent> {
    let mut found = BTreeMap::<_, (BackendReport, Vec<PodId>)>::new();
    // A second shows that it was more than a lost packet, and an operator knows what they have forced.
    for (service, pod, backend) in unfit_backends(tables, now) {
        if !backend.report.forced && now.since(backend.report.since).as_secs() >= 1 {
            found.entry((service, backend.address)).or_insert((backend, Vec::new())).1.push(pod);
        }
    }
    let mut kube_events = Vec::new();
    for ((at, address), (backend, callers)) in found {
        let Some((name, service)) = directory.at(at).filter(|_| is_due(at, address)) else {
            continue;
        };
        let mut names: Vec<_> = callers
            .iter()
            .filter_map(|pod| pods.enrolled.get(pod))
            .map(|pod| pod.name.clone())
            .collect();
        names.sort();
        let more = names.split_off(names.len().min(CALLERS_NAMED)).len();
        names.extend((more > 0).then(|| format!("{more} more")));
        let message = format!(
            "The backend {} of {name} is failing: {}. Its callers on this node: {}.",
            english::named(address, &directory.names_of(address.ip(), tables)),
            english::cause(&backend.report.cause),
            names.join(", "),
        );
        let kube_event = |(kind, object): (&'static str, &ObjectName)| KubeEvent {
            kind,
            object: object.name().into(),
            uid: object.uid().into(),
            reason: "BackendFailing",
            about: address.to_string(),
            message: message.clone(),
        };
        let pod = directory.pod_at(address.ip()).map(|pod| ("Pod", pod));
        kube_events.extend([("Service", &service.object)].into_iter().chain(pod).map(kube_event));
    }
    kube_events
}
