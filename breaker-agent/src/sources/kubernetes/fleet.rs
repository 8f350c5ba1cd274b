//! Follows the ConfigMap in which `kubectl breaker` keeps the holds of the whole fleet.

use std::rc::Rc;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, runtime::watcher};
use tokio::sync::Notify;

use super::{
    cluster::{Cluster, SHORT_WATCH},
    mirror::{Mirror, Watch},
};
use crate::{
    event::Event,
    holds::{FLEET_KEY, Holds},
    snapshot::Part,
};

pub async fn follow(cluster: &Cluster) {
    let watch = async |name: &Option<String>| {
        cluster.events.send(Event::Trouble(Part::FleetHolds, None)).await;
        if let Some(name) = name {
            watch(cluster, name).await;
        }
    };
    cluster.with_settings(|it| it.kubernetes.holds.clone(), watch).await;
}

async fn watch(cluster: &Cluster, name: &str) {
    let watch = Watch {
        api: Api::<ConfigMap>::default_namespaced(cluster.client.clone()),
        config: watcher::Config::default()
            .fields(&format!("metadata.name={name}"))
            .timeout(SHORT_WATCH),
        digest: |it| (String::new(), it.data.and_then(|mut data| data.remove(FLEET_KEY))),
        part: Part::FleetWatch,
        trouble: "cannot watch the fleet's holds; those known stay in force, and until they have been read once the agent is paused",
    };
    let changes = Rc::new(Notify::new());
    let (mirror, mut told) = (Mirror::start(watch, &changes, &cluster.events), None);
    loop {
        changes.notified().await;
        let text = mirror.contents().items.values().next().cloned();
        if !mirror.contents().is_listed || told.replace(text.clone()) == Some(text.clone()) {
            continue;
        }
        let holds = text.as_deref().map_or(Ok(Holds::default()), Holds::parse).map_err(|why| {
            format!("the ConfigMap {name} cannot be read, so the agent is paused until `kubectl breaker resume`: {why}")
        });
        cluster.events.send(Event::Trouble(Part::FleetHolds, holds.clone().err())).await;
        let holds =
            holds.unwrap_or_else(|_| Holds::paused_because("its holds cannot be read".into()));
        cluster.events.send(Event::FleetHolds(holds)).await;
    }
}
