//! The agent's state at one moment, for status, metrics and `exec`'s summary.
//!
//! The control loop makes one when it is asked, and a reader then takes as long as it likes.
//! Publishing one after every event was rejected, since most are never read.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use breaker_common::{Process, Program, Vitals};
use breaker_core::{
    AddressReport, Enforcement, Ledger, PodId, PodMode, Scope, Tables, Target, Time, UpstreamId,
    Wait, enforcement,
};
use tokio::sync::watch;

use crate::{
    api::{self, Mode},
    clock::Moment,
    routes::{self, Catalog, Directory, Selection},
};

pub struct Snapshot {
    pub moment: Moment,
    pub tables: Tables,
    pub catalog: Arc<Catalog>,
    pub condition: Condition,
    pub pods: PodNames,
    pub directory: Arc<Directory>,
    /// The names of callers' cgroups, by id.
    pub cgroups: Arc<HashMap<u64, Option<String>>>,
    pub holds: Vec<api::HoldInForce>,
    /// What guarded programs are waiting for, the longest first.
    pub waits: Vec<Wait>,
    /// What enforcing would have done to the calls that are only observed.
    pub forecast: Ledger,
    /// `None` if the proxy runs alone.
    pub kernel: Option<Kernel>,
}

/// What the control loop publishes as it goes, so that readers need no snapshot for it.
#[derive(Clone)]
pub struct Published {
    pub journal: watch::Receiver<VecDeque<api::Event>>,
    pub history: watch::Receiver<VecDeque<api::Sample>>,
    pub traffic: watch::Receiver<HashMap<Series, VecDeque<(Time, Calls)>>>,
}

/// What calls are counted by: the proxy's rejections by upstream, its attempts by endpoint, and the
/// kernel's handshakes by address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Series {
    Upstream(UpstreamId),
    Endpoint(breaker_core::EndpointId),
    Address(SocketAddr),
}

/// Those that succeeded, failed, were stopped, and would have been.
pub type Calls = [u64; 4];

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

/// A part without which the agent runs on, but does less than it was asked to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    AdminPort,
    Cgroup,
    Loopback,
    PodWatch,
    PodCgroups,
    NamespaceWatch,
    ServiceWatch,
    SliceWatch,
    Backends,
    Rescue,
    FleetWatch,
    FleetHolds,
    StateFile,
    PodEvents,
    Webhook,
    /// The agent has been told to end, and only lets running requests finish.
    Stopping,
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
    pub callers: Vec<Caller>,
    /// Under `exec`, who has dialled what, each with the id of its last process.
    pub programs: Vec<(Program, u64)>,
    /// Under `exec`, what was done at the addresses that the kernel has forgotten since.
    pub earlier: HashMap<SocketAddr, Tally>,
    /// Under `exec`, when the job completed a handshake with an address. An address is here twice if
    /// that happened both before its first failure and after it.
    pub reached: Vec<(SocketAddr, Time)>,
}

/// Someone whose connections to an address were refused, steered or freed.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub address: SocketAddr,
    pub scope: Scope,
    pub process: Process,
    /// XDP sees this, and no process.
    pub source: Option<IpAddr>,
    pub tally: Tally,
    pub last: Time,
}

/// What was done to the connections to one address.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub refused: u64,
    pub would_refuse: u64,
    /// Of those, the ones that went on to succeed.
    pub wrongly: u64,
    pub steered: u64,
    pub freed: u64,
}

impl std::ops::Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            refused: self.refused + other.refused,
            would_refuse: self.would_refuse + other.would_refuse,
            wrongly: self.wrongly + other.wrongly,
            steered: self.steered + other.steered,
            freed: self.freed + other.freed,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Enrolment {
    /// `namespace/name`
    pub name: String,
    /// The one in its cgroup's name, which `kubectl describe` finds its Events by.
    pub uid: String,
    pub workload: String,
    pub mode: PodMode,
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
    /// The bytes that it may come to hold alone, once the agent has moved on.
    pub fn rough_size(&self) -> usize {
        128 * 1024 + 1024 * (self.catalog.endpoints().count() + self.tables.discovered().count())
    }

    /// Whether anything at all may be stopped.
    pub fn is_enforcing(&self) -> bool {
        matches!(self.mode(), Mode::Enforcing | Mode::Mixed)
    }

    pub fn mode(&self) -> Mode {
        let config = &self.catalog.config;
        let unlisted = config.has_unlisted().then_some(config.defaults.enabled);
        self.as_guarded(
            self.mode_of(config.endpoints().map(|it| it.policy.enabled).chain(unlisted)),
        )
    }

    /// `mode` is what the switches say, which holds only while the hooks are in place.
    pub fn as_guarded(&self, mode: Mode) -> Mode {
        if self.has_lost_hooks() { Mode::Unguarded } else { mode }
    }

    /// XDP needs no cgroup, and goes on without it.
    fn has_lost_hooks(&self) -> bool {
        let Condition { troubles, attachment, .. } = &self.condition;
        troubles.contains_key(&Part::Stopping)
            || (troubles.contains_key(&Part::Cgroup) && attachment.interfaces.is_empty())
    }

    /// The mode of some circuits, given whether the policy of each is `enabled`.
    pub fn mode_of(&self, enabled: impl IntoIterator<Item = bool>) -> Mode {
        if self.tables.is_paused() {
            let is_held = self.holds.iter().any(|it| it.hold.state == api::Held::Paused);
            let only_observes = self.catalog.config.observe_only && !is_held;
            return if only_observes { Mode::Observing } else { Mode::Paused };
        }
        let enabled: BTreeSet<_> = enabled.into_iter().collect();
        let pods = self.pods.enrolled.keys().map(|&pod| Scope::Pod(pod));
        let scopes = pods.chain([Scope::Shared]);
        let found: BTreeSet<_> = scopes
            .flat_map(|scope| {
                enabled
                    .iter()
                    .map(move |&on| Enforcement::of_switches(&self.tables, scope, on).is_enforced())
            })
            .collect();
        match (found.contains(&true), found.contains(&false)) {
            (true, true) => Mode::Mixed,
            (true, false) => Mode::Enforcing,
            (false, _) => Mode::Observing,
        }
    }

    /// The error is a sentence for the operator.
    pub fn select(&self, target: &str) -> Result<Selection<'_>, String> {
        let selected = routes::select(&self.catalog, &self.tables, &self.directory, target);
        selected.or_else(|error| self.select_caller(target.trim()).ok_or(error))
    }

    /// A pod that is no backend stands for the addresses that it has had trouble with.
    fn select_caller(&self, name: &str) -> Option<Selection<'_>> {
        let enrolled = self.pods.enrolled.iter().map(|(id, pod)| (id, &pod.name));
        let mut pods = enrolled.chain(self.pods.departed.iter().map(|(id, name)| (id, name)));
        let scope = Scope::Pod(*pods.find(|(_, own)| *own == name)?.0);
        let listed = self.catalog.endpoints().flat_map(|(_, it)| self.tables.addresses_of(it.id));
        let mut met: BTreeSet<_> = listed.copied().chain(self.tables.discovered()).collect();
        met.retain(|&at| self.address_reports(at).any(|report| report.scope == scope));
        let callers = self.kernel.iter().flat_map(|kernel| &kernel.callers);
        met.extend(callers.filter(|caller| caller.scope == scope).map(|caller| caller.address));
        Some(Selection { name: name.into(), bare: Vec::from_iter(met), endpoints: Vec::new() })
    }

    pub fn address_reports(&self, at: SocketAddr) -> impl Iterator<Item = AddressReport<'_>> {
        breaker_core::address_reports(&self.tables, at, self.moment.now)
    }

    pub fn is_refusing(&self, report: &AddressReport) -> bool {
        let Attachment { per_pod, interfaces, .. } = &self.condition.attachment;
        let rule = &report.rule;
        // The node's own verdict refuses no pod.
        let binds_pods = rule.forced || (rule.held_until.is_some() && !rule.is_held_for_path);
        let binds_anybody =
            !per_pod || !interfaces.is_empty() || report.scope != Scope::Shared || binds_pods;
        binds_anybody && self.is_in_force(report) && rule.refuses(self.moment.now)
    }

    pub fn steered_to(&self, report: &AddressReport) -> Option<SocketAddr> {
        report.rule.steer_to.filter(|_| self.is_in_force(report))
    }

    pub fn is_in_force(&self, AddressReport { address, scope, .. }: &AddressReport) -> bool {
        self.kernel.as_ref().is_some_and(|kernel| !kernel.unwritten.contains(&(*address, *scope)))
            && !self.has_lost_hooks()
            && enforcement(&self.tables, Target::Address(*address), *scope).is_enforced()
    }

    pub fn tally(&self, at: SocketAddr) -> Tally {
        self.kernel
            .as_ref()
            .and_then(|kernel| kernel.refusals.get(&at))
            .copied()
            .unwrap_or_default()
    }

    /// The name of the upstream that the address is counted under, if it is listed.
    pub fn upstream_at(&self, at: SocketAddr) -> Option<String> {
        let endpoint = self.catalog.owner(self.tables.endpoints_at(at))?;
        Some(self.catalog.upstream(endpoint.upstream_id)?.config.name.clone())
    }

    pub fn names_of(&self, at: SocketAddr) -> Vec<String> {
        self.directory.names_of(at.ip(), &self.tables)
    }
}
