//! The model: circuits, liveness rules, pools, and the rules that tie them together.
//!
//! Nothing here reads a clock or touches a socket. [`Model`] is handed an [`Event`] and the time,
//! and answers with a [`Plan`] of what has to change outside it. Its tests therefore run on a
//! virtual clock. [`Tables`] is all that it knows, and a clone of it serves as a snapshot.

mod address;
mod addresses;
mod backends;
mod cause;
mod circuit;
mod cluster;
mod event;
mod evidence;
mod handshake;
mod liveness;
mod model;
mod names;
mod networks;
mod outcome;
mod plan;
mod planner;
mod policy;
mod quorum;
mod rechecks;
mod rotation;
mod services;
mod steering;
mod suspicion;
mod tables;
mod time;
mod timers;
mod watch;

pub use addresses::MAX_DISCOVERED;
pub use backends::{BackendReport, Round};
pub use cause::Cause;
pub use circuit::{Circuit, Probe, Report, Sample, Sampled, Stamp, State};
pub use cluster::{MAX_DIALLED, ServicePort};
pub use event::{Command, Connection, EndpointSpec, Event, Layout, Target, UpstreamSpec};
pub use handshake::{Handshake, Pod, PodId, PodMode, Scope, Successes};
pub use model::{Model, SuccessCounts};
pub use networks::{NamePattern, NeverRefuse, Range, is_public};
pub use outcome::{BreakOn, Ending, Fault, Observation, Outcome};
pub use plan::{AddressReport, Balance, Rule, address_reports, balance, endpoint_report};
pub use planner::{EndpointPlan, Plan, Subject, Transition};
pub use policy::{Leaky, Liveness, Policy, Rate, Refuse};
pub use rechecks::{Answer, Recheck};
pub use rotation::{Blocked, EndpointId, Member, Pass, Rotation, TrialSlot, UpstreamId};
pub use tables::{CommandError, Tables};
pub use time::Time;
pub use watch::{Watch, watch};
