//! All that an agent on a node asks of the API server, and tells it.
//!
//! This has a thread to itself, since a large cluster's lists take a while to parse. Each feature
//! makes its own requests, so one that is off needs no right. If the API server is unreachable, what
//! is known just stops changing.

mod annotations;
mod cluster;
mod enrol;
mod fleet;
mod kube_events;
mod mirror;
mod pods;
mod services;
mod slices;

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use cluster::Cluster;
use kube::Client;
use tokio::sync::{mpsc, watch};

use crate::{
    config::{Config, Environment},
    event::{Events, KubeEvent},
    task,
};

pub use kube_events::MAX_PENDING;

/// The thread runs until the process ends. `root` is the cgroup that the pods are under.
pub async fn start(
    root: PathBuf,
    environment: &Environment,
    config: watch::Receiver<Arc<Config>>,
    events: Events,
    kube_events: mpsc::Receiver<KubeEvent>,
) -> Result<()> {
    let node = environment
        .get("NODE_NAME")
        .context("cgroup = \"pods\" needs the variable NODE_NAME; set it from spec.nodeName")?
        .to_owned();
    // It is installed already if this is not the first.
    _ = crate::config::crypto().install_default();
    let needs = "cgroup = \"pods\" needs a service account or a kubeconfig";
    let access = kube::Config::infer().await.context(needs)?;
    let start = move || {
        let client = |watch_seconds: u32| {
            let read_timeout = Some(Duration::from_secs(u64::from(watch_seconds) + 10));
            let mut access = access.clone();
            access.read_timeout = read_timeout;
            Client::try_from(access).map_err(io::Error::other)
        };
        let (client, long_client) = (client(cluster::SHORT_WATCH)?, client(cluster::LONG_WATCH)?);
        let (complaints, complained) = mpsc::channel(MAX_PENDING);
        let cluster = Cluster { client, long_client, node, root, config, events, complaints };
        Ok(async move {
            tokio::join!(
                pods::follow(&cluster),
                services::follow(&cluster),
                fleet::follow(&cluster),
                kube_events::write(&cluster, kube_events, complained),
            );
        })
    };
    task::spawn_thread("kubernetes", start).context(needs)
}
