//! What the features that talk to the API server share.

use std::{path::PathBuf, sync::Arc};

use kube::Client;
use tokio::sync::{mpsc, watch};

use crate::{
    config::Config,
    event::{Events, KubeEvent},
};

/// The API server ends each watch after so many seconds, and a dead connection shows soon after.
/// This is for the node's pods and the fleet's holds, where a late change does harm.
pub const SHORT_WATCH: u32 = 50;
/// This is for the rest. It is the longest that the client library allows.
pub const LONG_WATCH: u32 = 290;

pub struct Cluster {
    /// It gives up on an answer shortly after a short watch should have ended.
    pub client: Client,
    /// The same for a long watch.
    pub long_client: Client,
    pub node: String,
    /// The cgroup that the pods are under.
    pub root: PathBuf,
    pub config: watch::Receiver<Arc<Config>>,
    pub events: Events,
    pub complaints: mpsc::Sender<KubeEvent>,
}

impl Cluster {
    /// Runs `work` with the settings that `pick` takes from the config, and anew when they change.
    pub async fn with_settings<T: PartialEq>(
        &self,
        pick: impl Fn(&Config) -> T,
        mut work: impl AsyncFnMut(&T),
    ) {
        let mut config = self.config.clone();
        loop {
            let settings = pick(&config.borrow_and_update());
            let worked = async {
                work(&settings).await;
                std::future::pending().await
            };
            tokio::select! {
                () = worked => {}
                changed = config.wait_for(|it| pick(it) != settings) => if changed.is_err() { return },
            }
        }
    }

    /// Tells an object's owners that one of its annotations is ignored.
    pub fn complain(&self, kube_event: KubeEvent) {
        tracing::warn!(
            kind = kube_event.kind,
            object = kube_event.object,
            "{}",
            kube_event.message
        );
        if self.config.borrow().kubernetes.events {
            _ = self.complaints.try_send(kube_event);
        }
    }
}
