//! Circuits, liveness rules, pools and the rules that tie them together.
//!
//! Nothing here reads a clock or touches a socket. [`Breaker`] is told what happened and when,
//! and answers with [`Action`]s and its next deadline, so its tests run on a virtual clock.

mod address;
mod breaker;
mod circuit;
mod handshake;
mod liveness;
mod networks;
mod outcome;
mod policy;
mod pool;
mod time;

pub use address::{Gate, Pod, PodId};
pub use breaker::{
    Action, AddressReport, Breaker, Command, CommandError, EndpointSpec, Layout, MAX_DISCOVERED,
    Subject, Target, Transition, UpstreamSpec,
};
pub use circuit::{Circuit, Probe, Report, Sample, Stamp, State};
pub use handshake::{Ending, Handshake, Successes};
pub use networks::{NeverRefuse, Range, is_public};
pub use outcome::{BreakOn, Fault, Observation, Outcome};
pub use policy::{Leaky, Liveness, Policy, Rate, Refuse};
pub use pool::{Blocked, EndpointId, Member, Pass, Rotation, UpstreamId};
pub use time::Time;
