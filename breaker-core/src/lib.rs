//! The model: circuits, liveness rules, pools, and the rules that tie them together.
//!
//! Nothing here reads a clock or touches a socket. [`Model`] is handed an [`Event`] and the time,
//! and answers with a [`Plan`] of what has to change outside it. Its tests therefore run on a
//! virtual clock. [`Tables`] is what it knows, and a clone of that serves as a snapshot.

mod address;
mod circuit;
mod cluster;
mod connection;
mod event;
mod forecast;
mod model;
mod outages;
mod plan;
mod tables;
mod time;
mod timers;
mod upstream;

pub use address::{
    Handshake, HostPattern, LookupProblem, MAX_DISCOVERED, NamePattern, NeverRefuse, Range, Route,
    Scope, Successes, is_public,
};
pub use circuit::{
    BreakOn, Cause, Circuit, Ending, Fault, Leaky, Liveness, Observation, Outcome, Policy,
    ProbeResult, Rate, Refuse, Report, Sample, Sampled, Stamp, State,
};
pub use cluster::{MAX_TROUBLED, Pod, PodId, PodMode, ServicePort, Trace, Traced};
pub use connection::{
    Connection, ConnectionOrder, Keepalive, Owner, Scan, SocketState, Wait, WaitState, Waiting,
    WriteCut, WriteStall,
};
pub use event::{Command, EndpointSpec, Event, Layout, Target, UpstreamSpec};
pub use forecast::{CallTotals, Effect, Ledger, Party, Remedy, Row};
pub use model::{Counts, Model};
pub use outages::{Outage, Outages};
pub use plan::{
    AddressPlan, AddressReport, BackendReport, Balance, Check, EndpointPlan, Enforcement, Plan,
    Rule, Subject, Transition, address_reports, balance, endpoint_report, enforcement,
    unfit_backends,
};
pub use tables::{CommandError, Tables};
pub use time::Time;
pub use upstream::{Blocked, EndpointId, Member, Pass, Rotation, TrialSlot, UpstreamId};
