//! What the control loop owns. The files beside this one each add one job's methods to it.

use std::{net::SocketAddr, sync::Arc};

use breaker_core::{EndpointId, Model, Scope, SuccessCounts, Successes, Time};
use tokio::sync::mpsc;

use super::{
    cgroups::CgroupNames, holds::HoldRecord, incidents::Recorder, journal::Journal, kernel::Kernel,
    pods::Pods, traffic::Traffic,
};
use crate::{
    event::Notice,
    routes::{Catalog, Directory},
    snapshot::Condition,
    sources::{BackendDials, Rechecks},
};

pub struct Control {
    pub model: Model,
    pub catalog: Arc<Catalog>,
    pub directory: Arc<Directory>,
    /// `None` if the proxy runs alone.
    pub kernel: Option<Kernel>,
    pub rechecks: Rechecks,
    pub backend_dials: BackendDials,
    pub holds: HoldRecord,
    pub journal: Journal,
    pub traffic: Traffic,
    pub recorder: Recorder,
    pub notices: mpsc::Sender<Notice>,
    pub pods: Pods,
    pub cgroups: CgroupNames,
    pub condition: Condition,
    pub next_tick: Time,
    pub ticks: u64,
}

/// Where successes are counted: by the proxy for each endpoint, and by the hooks for each address.
pub struct Counts<'a>(pub &'a Catalog, pub Option<&'a Kernel>);

impl SuccessCounts for Counts<'_> {
    fn of_requests(&self, id: EndpointId) -> u64 {
        self.0.endpoint(id).map_or(0, |endpoint| endpoint.state.successes())
    }

    fn of_handshakes(&self, address: SocketAddr, scope: Scope) -> Successes {
        self.1.map_or(Successes::default(), |kernel| kernel.maps.successes(address, scope))
    }
}
