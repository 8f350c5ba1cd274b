//! The agent's state at one moment, for status, metrics and `exec`'s summary.
//!
//! The control loop makes one when it is asked, and a reader then takes as long as it likes.
//! Publishing one after every event was rejected, since most are never read.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    net::SocketAddr,
    sync::Arc,
};

use breaker_common::{Caller, CallerRecord, Program, Vitals};
use breaker_core::{AddressReport, Cause, Fault, PodId, Scope, Tables, Target, Time};
use tokio::sync::watch;

use crate::{api, clock::Moment, routes::Catalog};

pub struct Snapshot {
    pub moment: Moment,
    pub tables: Tables,
    pub catalog: Arc<Catalog>,
    pub condition: Condition,
    pub pods: PodNames,
    pub incidents: Incidents,
    /// `None` if the proxy runs alone.
    pub kernel: Option<Kernel>,
}

/// What the control loop publishes as it goes, so that readers need no snapshot for it.
#[derive(Clone)]
pub struct Published {
    pub journal: watch::Receiver<VecDeque<api::Event>>,
    pub history: watch::Receiver<VecDeque<api::Sample>>,
}

/// How the agent itself is doing.
#[derive(Clone, Debug, Default)]
pub struct Condition {
    pub started: Time,
    pub attachment: Attachment,
    /// Why the file on disk is not the config that is running.
    pub config_error: Option<String>,
    pub reloads_applied: u64,
    pub reloads_failed: u64,
    pub troubles: BTreeMap<Part, String>,
}

/// Where the hooks are.
#[derive(Clone, Debug, Default)]
pub struct Attachment {
    pub cgroup: Option<String>,
    pub per_pod: bool,
    pub interfaces: Vec<String>,
}

/// A part without which the agent runs on, but guards less than it was asked to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    AdminPort,
    Cgroup,
    Loopback,
    PodWatch,
    PodCgroups,
}

/// What the hooks have counted, and what their maps hold.
pub struct Kernel {
    pub vitals: Vitals,
    pub rule_count: usize,
    pub map_errors: u64,
    /// The rules that the kernel had no room for.
    pub unwritten: BTreeSet<(SocketAddr, Scope)>,
    /// For each address that has tripped, or has been steered from.
    pub refusals: HashMap<SocketAddr, Tally>,
    /// An address that is not in `refusals` has not been refused since then.
    pub complete_since: Time,
    pub callers: Vec<(Caller, CallerRecord)>,
    /// Under `exec`, who has dialled what, each with the id of its last process.
    pub programs: Vec<(Program, u64)>,
}

/// What was done to the connections to one address.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub refused: u64,
    pub would_refuse: u64,
    pub steered: u64,
    pub freed: u64,
}

impl std::ops::Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            refused: self.refused + other.refused,
            would_refuse: self.would_refuse + other.would_refuse,
            steered: self.steered + other.steered,
            freed: self.freed + other.freed,
        }
    }
}

/// All that has failed during a job.
#[derive(Clone, Debug, Default)]
pub struct Incidents {
    pub all: BTreeMap<Target, Incident>,
    /// There were more than are kept.
    pub is_incomplete: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Incident {
    pub first: Time,
    pub last: Time,
    pub failures: u64,
    /// The first failure.
    pub fault: Option<Fault>,
    /// When and why a circuit first opened.
    pub tripped: Option<(Time, Cause)>,
    pub recovered: Option<Time>,
    /// What was looked up to get the address.
    pub name: Option<String>,
    /// What the kernel did, and has forgotten since.
    pub earlier: Tally,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Enrolment {
    /// `namespace/name`
    pub name: String,
    pub workload: String,
}

#[derive(Clone, Debug, Default)]
pub struct PodNames {
    pub enrolled: HashMap<PodId, Enrolment>,
    /// A refusal can still be explained after its pod is gone. The oldest comes first.
    pub departed: VecDeque<(PodId, String)>,
}

impl PodNames {
    pub fn who(&self, scope: Scope) -> api::Who {
        match scope {
            Scope::Shared => api::Who::default(),
            Scope::Pod(pod) => api::Who { pod: Some(self.name(pod)), netns: None },
            Scope::Namespace(cookie) => api::Who { pod: None, netns: Some(cookie) },
        }
    }

    fn name(&self, pod: PodId) -> String {
        let departed = || self.departed.iter().rfind(|(id, _)| *id == pod).map(|(_, name)| name);
        let known = self.enrolled.get(&pod).map(|pod| &pod.name).or_else(departed);
        known.cloned().unwrap_or_else(|| format!("cgroup {}", pod.0))
    }
}

impl Snapshot {
    pub fn is_enforcing(&self) -> bool {
        self.catalog.config.is_enabled() && !self.tables.is_paused()
    }

    pub fn address_reports(&self, at: SocketAddr) -> impl Iterator<Item = AddressReport<'_>> {
        breaker_core::address_reports(&self.tables, at, self.moment.now)
    }

    pub fn is_refusing(&self, report: &AddressReport) -> bool {
        self.is_in_force(report) && report.rule.refuses(self.moment.now)
    }

    pub fn steered_to(&self, report: &AddressReport) -> Option<SocketAddr> {
        report.rule.steer_to.filter(|_| self.is_in_force(report))
    }

    fn is_in_force(&self, AddressReport { address, scope, rule, .. }: &AddressReport) -> bool {
        self.kernel.as_ref().is_some_and(|kernel| !kernel.unwritten.contains(&(*address, *scope)))
            && rule.enabled
            && !self.tables.is_paused()
    }

    pub fn tally(&self, at: SocketAddr) -> Tally {
        self.kernel
            .as_ref()
            .and_then(|kernel| kernel.refusals.get(&at))
            .copied()
            .unwrap_or_default()
    }

    pub fn names_of(&self, at: SocketAddr) -> Vec<String> {
        self.tables.names_of(at.ip()).map(String::from).collect()
    }
}
