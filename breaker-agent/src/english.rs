//! Puts the model's causes and outcomes into words. Nothing else does.

use std::{fmt::Display, time::Duration};

use breaker_core::{Cause, Ending, Fault, Observation, Sampled};

/// It is empty for a circuit that has never changed.
pub fn cause(cause: &Cause) -> String {
    let last = |what: String, last: &Fault| format!("{what}, last: {}", fault(last));
    match cause {
        Cause::Initial => String::new(),
        Cause::Streak { failures, last: it } => last(in_a_row(*failures, "failure"), it),
        Cause::BucketFull { threshold, last: it } => {
            last(format!("failures filled the leaky bucket to {threshold}"), it)
        }
        Cause::FailureRate { failures, calls, window, last: it } => {
            last(format!("{failures} of {calls} calls failed within {window:?}"), it)
        }
        Cause::PauseRequested { wait, by } => {
            format!("{} asked for a pause of {wait:.0?}", fault(by))
        }
        Cause::TrialFailed(it) => format!("the trial failed: {}", fault(it)),
        Cause::ProbesFailed { probes, last: it } => last(in_a_row(*probes, "failed probe"), it),
        Cause::Confirmed { lasted, fault: it } => {
            format!(
                "{} for {} s, and the agent's own tries failed too",
                fault(it),
                lasted.as_secs()
            )
        }
        Cause::Unanswered(lasted) => {
            format!("{} for {} s", fault(&Fault::Silence), lasted.as_secs())
        }
        Cause::Corroborated(it) => format!("{}, and others had found it dead already", fault(it)),
        Cause::Quorum { workloads, last: it } => {
            last(format!("pods of {} found it dead", count(*workloads as u64, "workload")), it)
        }
        Cause::TrialsPassed(trials) => format!("{} passed", in_a_row(*trials, "trial")),
        Cause::ProbesPassed(probes) => format!("{} passed", in_a_row(*probes, "probe")),
        Cause::HandshakeCompleted => "a waiting handshake completed".into(),
        Cause::AgentReached => "the agent reached it".into(),
        Cause::DialFailed(it) => format!("the agent's dial failed: {}", fault(it)),
        Cause::Ejected(it) => fault(it),
        Cause::Lapsed => "the pod no longer calls it through a Service".into(),
        Cause::BackendAnswered => "one of its backends answers".into(),
        Cause::PodReached => "a pod reached it".into(),
        Cause::Answered => "it answers again".into(),
        Cause::NameMoved => "it resolves to other addresses".into(),
        Cause::LivenessIgnored => "liveness is now \"ignore\"".into(),
        Cause::ForcedOpen => "forced open by an operator".into(),
        Cause::ForcedClosed => "forced closed by an operator".into(),
        Cause::ForceExpired => "the forced state ran out".into(),
        Cause::Reset => "reset by an operator".into(),
        Cause::Address(at, inner) => format!("address {at}: {}", self::cause(inner)),
        Cause::EndpointOpen(inner) => format!("its endpoint is open: {}", self::cause(inner)),
    }
}

pub fn fault(fault: &Fault) -> String {
    match fault {
        Fault::Network(what) | Fault::Timeout(what) | Fault::NoConnection { what, .. } => {
            what.to_string()
        }
        Fault::Stalled => "a connection stalled".into(),
        Fault::Silence => "silence after a TLS ClientHello".into(),
        Fault::NoProgress => "a connection made no progress within max_wait".into(),
        Fault::NoAnswer => "it leaves connections unanswered while its siblings answer".into(),
        Fault::BackendGone => "a connection stalled, and its backend is gone".into(),
        Fault::Reset => "an established connection was reset".into(),
        Fault::Slow => "the answer was slower than slow_call".into(),
        Fault::Status { code, .. } => format!("HTTP {code}"),
        Fault::Grpc(code) => format!("gRPC status {code}"),
        Fault::Handshake { ending: Ending::Reset, .. } => "connection reset".into(),
        Fault::Handshake { ending: Ending::IcmpError, .. } => "unreachable (ICMP error)".into(),
        Fault::Handshake { ending: Ending::Abandoned, .. } => {
            "connect abandoned by the client".into()
        }
        Fault::Handshake { .. } => "connect timeout".into(),
    }
}

pub fn sample(sample: &Sampled) -> String {
    let (prefix, observation) = match sample {
        Sampled::Successes(1) => return "success".into(),
        Sampled::Successes(count) => return format!("{count} successes"),
        Sampled::Attempt(observation) => ("", observation),
        Sampled::Trial(observation) => ("trial: ", observation),
        Sampled::Probe(observation) => ("probe: ", observation),
    };
    match observation {
        Observation::Success => format!("{prefix}success"),
        Observation::Fault(it) => format!("{prefix}{}", fault(it)),
        Observation::Void => format!("{prefix}cancelled"),
    }
}

/// Such as `pypi.example.com (192.0.2.7:443)`, or the bare address if it has no name.
pub fn named(address: impl Display, names: &[String]) -> String {
    names.first().map_or_else(|| address.to_string(), |name| format!("{name} ({address})"))
}

/// Such as "1 request" or "3 requests".
pub fn count(count: u64, what: &str) -> String {
    format!("{count} {what}{}", if count == 1 { "" } else { "s" })
}

/// Such as `42 s`, `17 min` or `30 h`.
pub fn rounded(duration: Duration) -> String {
    match duration.as_secs_f64().round() as u64 {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7_200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3_600),
    }
}

fn in_a_row(times: u32, what: &str) -> String {
    count(times.into(), what) + if times == 1 { "" } else { " in a row" }
}
