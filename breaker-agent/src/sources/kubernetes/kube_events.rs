//! Writes Kubernetes Events, at a bounded rate.
//!
//! An Event's name follows from what it is about, and each write is a server-side apply. So a repeat
//! updates the one Event, also from another node or after a restart, and nothing has to be read.

use std::{collections::HashMap, hash::BuildHasher, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use rustc_hash::FxBuildHasher;
use serde_json::json;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use super::cluster::Cluster;
use crate::{
    event::{Event, KubeEvent},
    snapshot::Part,
};

/// Notices that wait for their turn. Further ones are dropped.
pub const MAX_PENDING: usize = 1_024;
/// Once the burst is spent, one Event is written in this long.
const SPACING: Duration = Duration::from_secs(10);
/// Enough for the pods of a busy node to hear of an outage at once.
const BURST: u32 = 50;
/// Complaints about annotations have less, since a starting agent meets them all together.
const COMPLAINT_BURST: u32 = 5;
/// The first and the longest wait before one Event is updated.
const REPEAT: (Duration, Duration) = (Duration::from_secs(50), Duration::from_secs(16 * 60));
/// The API server forgets an Event after this long, by default.
const EVENT_TTL: Duration = Duration::from_secs(3_600);
const MAX_MESSAGE_CHARS: usize = 1_000;

pub async fn write(
    cluster: &Cluster,
    refusals: mpsc::Receiver<KubeEvent>,
    complaints: mpsc::Receiver<KubeEvent>,
) {
    tokio::join!(
        write_all(cluster, refusals, BURST),
        write_all(cluster, complaints, COMPLAINT_BURST)
    );
}

/// An Event that has been written.
struct Written {
    first: Timestamp,
    count: i32,
    last: Instant,
    quiet: Duration,
}

async fn write_all(cluster: &Cluster, mut kube_events: mpsc::Receiver<KubeEvent>, burst: u32) {
    let mut written = HashMap::<String, Written>::new();
    // When the whole burst will be available again.
    let mut refilled = Instant::now();
    while let Some(kube_event) = kube_events.recv().await {
        written.retain(|_, it| it.last.elapsed() < EVENT_TTL);
        let name = name_of(&kube_event);
        let first = || Written {
            first: Timestamp::now(),
            count: 0,
            last: Instant::now(),
            quiet: Duration::ZERO,
        };
        let event = written.entry(name.clone()).or_insert_with(first);
        event.count = event.count.saturating_add(1);
        if event.last.elapsed() < event.quiet {
            continue;
        }
        refilled = refilled.max(Instant::now()) + SPACING;
        let debt = refilled.duration_since(Instant::now()).saturating_sub(SPACING * burst);
        sleep_until(Instant::now() + debt).await;
        (event.last, event.quiet) = (Instant::now(), (event.quiet * 2).clamp(REPEAT.0, REPEAT.1));
        let trouble = match apply(cluster, &name, &kube_event, event).await {
            // The namespace is being deleted, or is gone.
            Err(kube::Error::Api(status))
                if status.code == 404 || status.message.contains("being terminated") =>
            {
                None
            }
            result => result.err().map(|error| format!("cannot write Events: {error}")),
        };
        cluster.events.send(Event::Trouble(Part::PodEvents, trouble)).await;
    }
}

fn name_of(KubeEvent { uid, reason, about, .. }: &KubeEvent) -> String {
    format!("breaker-agent.{:016x}", FxBuildHasher.hash_one((uid, reason, about)))
}

async fn apply(
    cluster: &Cluster,
    name: &str,
    kube_event: &KubeEvent,
    written: &Written,
) -> kube::Result<()> {
    let (namespace, object) = kube_event.object.split_once('/').unwrap_or_default();
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": name},
        "involvedObject": {"apiVersion": "v1", "kind": kube_event.kind, "namespace": namespace, "name": object, "uid": kube_event.uid},
        "type": "Warning",
        "reason": kube_event.reason,
        "message": kube_event.message.chars().take(MAX_MESSAGE_CHARS).collect::<String>(),
        "source": {"component": "breaker-agent", "host": cluster.node},
        "firstTimestamp": written.first,
        "lastTimestamp": Timestamp::now(),
        "count": written.count,
    });
    let api = Api::<v1::Event>::namespaced(cluster.client.clone(), namespace);
    api.patch_metadata(name, &PatchParams::apply("breaker-agent").force(), &Patch::Apply(event))
        .await
        .map(drop)
}
