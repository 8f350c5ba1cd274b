//! Whether enforcing is safe. A row is counts that can be summed, and its verdict and its sentence
//! follow from those alone, so that a fleet's rows are judged just as one agent's are.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::Mode;
use crate::english::{count, rounded};

/// The first call after an outage succeeds while the circuit is still open, so a few always do.
const TOLERATED_PERCENT: u64 = 5;
/// So many calls over so long, with none stopped, show that healthy traffic trips nothing.
const QUIET_EVIDENCE: (u64, Duration) = (100, Duration::from_secs(3_600));

/// `GET /api/report`
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// No row goes back further.
    pub since: String,
    pub now: String,
    /// The worst of the rows'.
    pub verdict: Verdict,
    pub summary: String,
    /// The listed upstreams, and then the Services and the outside hosts, each by name.
    pub upstreams: Vec<Safety>,
}

/// What enforcing would have done to the calls to one upstream, Service or host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Safety {
    pub name: String,
    pub kind: Callee,
    pub mode: Mode,
    pub verdict: Verdict,
    pub summary: String,
    /// For how long it has been watched under its present settings. All counts are of that time.
    pub observed_ms: u64,
    /// At least so many. Of a Service or a host, only those since its first failure are counted.
    pub calls: u64,
    pub outages: u64,
    /// The calls that really were refused or rejected.
    pub stopped: u64,
    /// Those that would have been refused, cut or rejected, and have ended since.
    pub would_stop: u64,
    /// Of those, the ones that went on to succeed.
    pub succeeded: u64,
    /// The calls of which the agent cannot tell whether they would have been harmed.
    pub unseen: u64,
    /// The waiting that calls would have been spared, summed over all of them.
    pub saved_ms: u64,
    /// The calls that only an operator's hold would have stopped. No other count has them.
    pub held: u64,
    /// The same, for each remedy that would have been used.
    pub remedies: BTreeMap<Remedy, Effect>,
}

/// What a row is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Callee {
    #[default]
    Upstream,
    Service,
    /// A name that was looked up, or else an address.
    Host,
    /// Several that are not listed, summed.
    Others,
}

/// What the agent does to a call when it enforces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Remedy {
    Refuse,
    Cut,
    Steer,
    Reject,
}

/// The calls that one remedy would have struck.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Effect {
    pub calls: u64,
    pub harmed: u64,
    pub unseen: u64,
    pub saved_ms: u64,
}

/// Ordered so that the greatest speaks for several rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// It is enforced already, so there is nothing to judge.
    Enforcing,
    /// Too little has been seen.
    #[default]
    Unknown,
    Safe,
    Doubtful,
    Unsafe,
}

impl Report {
    /// Judges the rows, and then all of them together.
    pub fn of(since: String, now: String, rows: Vec<Safety>) -> Self {
        let mut upstreams: Vec<_> = rows.into_iter().map(Safety::judged).collect();
        upstreams.sort_by(|a, b| (a.kind, &a.name).cmp(&(b.kind, &b.name)));
        let verdict = upstreams.iter().map(|row| row.verdict).max().unwrap_or_default();
        let with = |verdict| upstreams.iter().filter(|row| row.verdict == verdict).count();
        let (safe, unknown) = (with(Verdict::Safe), with(Verdict::Unknown));
        let summary = match verdict {
            Verdict::Enforcing => {
                "Everything is enforced already, so there is nothing to judge.".into()
            }
            Verdict::Unknown => "There is no verdict yet: too little has been seen.".into(),
            Verdict::Safe if unknown > 0 => format!(
                "It is safe to enforce for {safe} of {}. Too little has been seen of the rest.",
                safe + unknown
            ),
            Verdict::Safe => {
                "It is safe to enforce: nothing that succeeded would have been stopped.".into()
            }
            Verdict::Doubtful => {
                "Enforcing may not be safe: look at the doubtful rows first.".into()
            }
            Verdict::Unsafe => {
                "It is not safe to enforce: calls that succeeded would have been stopped.".into()
            }
        };
        Self { since, now, verdict, summary, upstreams }
    }
}

impl Safety {
    /// Adds another row's counts, such as another agent's. The sum has to be judged anew.
    pub fn add(&mut self, other: &Self) {
        self.mode = if self.mode == other.mode { self.mode } else { Mode::Mixed };
        self.observed_ms = self.observed_ms.max(other.observed_ms);
        self.calls += other.calls;
        self.outages += other.outages;
        self.stopped += other.stopped;
        self.held += other.held;
        self.would_stop += other.would_stop;
        self.succeeded += other.succeeded;
        self.unseen += other.unseen;
        self.saved_ms += other.saved_ms;
        for (&remedy, effect) in &other.remedies {
            let sum = self.remedies.entry(remedy).or_default();
            sum.calls += effect.calls;
            sum.harmed += effect.harmed;
            sum.unseen += effect.unseen;
            sum.saved_ms += effect.saved_ms;
        }
    }

    /// With the verdict and the summary that follow from its counts.
    pub fn judged(self) -> Self {
        let Self { would_stop, succeeded, unseen, .. } = self;
        let observed = Duration::from_millis(self.observed_ms);
        let seen = format!(
            "{} and {} in {}",
            count(self.calls, "call"),
            count(self.outages, "outage"),
            rounded(observed)
        );
        let is_proven = self.calls >= QUIET_EVIDENCE.0 && observed >= QUIET_EVIDENCE.1;
        let would = self.describe_remedies();
        let (verdict, finding) = match succeeded {
            _ if self.mode == Mode::Enforcing => (
                Verdict::Enforcing,
                format!("It is enforced, and has had {} stopped.", count(self.stopped, "call")),
            ),
            0 if would.is_empty() && is_proven => {
                (Verdict::Safe, "Nothing would have been stopped.".into())
            }
            0 if would.is_empty() => (
                Verdict::Unknown,
                "Nothing would have been stopped so far, which is too little to judge by.".into(),
            ),
            0 if unseen > 0 => (Verdict::Doubtful, format!("{would}.")),
            0 if would_stop == 0 => (Verdict::Safe, format!("{would}.")),
            0 => (
                Verdict::Safe,
                format!("{would}, and none that would have been stopped succeeded."),
            ),
            _ if succeeded * 100 <= would_stop * TOLERATED_PERCENT => (
                Verdict::Doubtful,
                format!(
                    "{would}, and {succeeded} of them succeeded, as happens when an outage ends."
                ),
            ),
            _ => (Verdict::Unsafe, format!("{would}, and {succeeded} of them succeeded.")),
        };
        let saved = rounded(Duration::from_millis(self.saved_ms));
        let is_judged = verdict != Verdict::Enforcing;
        let sentences = [
            Some(finding),
            (is_judged && unseen > 0).then(|| {
                format!("The agent cannot tell how {unseen} of them ended: it saw no more than a handshake, or not even that.")
            }),
            (is_judged && self.saved_ms >= 500).then(|| format!("Enforcing would have saved {saved} of waiting.")),
            (verdict == Verdict::Unsafe).then(|| self.advice().into()),
            (is_judged && self.held > 0).then(|| {
                format!("An operator's hold would have stopped {}, which the verdict leaves out.", count(self.held, "call"))
            }),
            Some(format!("Seen: {seen}.")),
        ];
        Self {
            verdict,
            summary: sentences.into_iter().flatten().collect::<Vec<_>>().join(" "),
            ..self
        }
    }

    /// Such as `3 calls would have been refused, and 1 cut`. It is empty if none would have been struck.
    fn describe_remedies(&self) -> String {
        let parts = self.remedies.iter().map(|(remedy, effect)| {
            let done = match remedy {
                Remedy::Refuse => "refused",
                Remedy::Cut => "cut",
                Remedy::Steer => "steered",
                Remedy::Reject => "rejected",
            };
            (effect.calls, done)
        });
        let phrase = |(index, (calls, done))| match index {
            0 => format!("{} would have been {done}", count(calls, "call")),
            _ => format!("{calls} {done}"),
        };
        parts.enumerate().map(phrase).collect::<Vec<_>>().join(", ")
    }

    /// What to change about the remedy that would have done the most harm.
    fn advice(&self) -> &'static str {
        match self.remedies.iter().max_by_key(|(_, effect)| effect.harmed) {
            Some((Remedy::Cut, _)) => {
                "Its clients outwait its outages. Raise `failure_threshold` or `connect_timeout`, or for established connections `stall_timeout` or `max_wait`, before you enforce."
            }
            Some((Remedy::Reject, _)) => {
                "Raise `failure_threshold` or `slow_call`, shorten `reset_timeout`, or narrow `break_on`, before you enforce."
            }
            _ => "Raise `failure_threshold`, or narrow `break_on`, before you enforce.",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(would_stop: u64, succeeded: u64, unseen: u64) -> Safety {
        let effect = Effect { calls: would_stop, harmed: succeeded, unseen, saved_ms: 0 };
        let remedies = (would_stop > 0).then_some((Remedy::Refuse, effect)).into_iter().collect();
        Safety { would_stop, succeeded, unseen, remedies, ..Safety::default() }
    }

    #[test]
    fn the_verdict_follows_the_share_that_went_on_to_succeed() {
        let verdict = |row: Safety| row.judged().verdict;
        assert_eq!(verdict(row(100, 0, 0)), Verdict::Safe);
        assert_eq!(verdict(row(100, 0, 1)), Verdict::Doubtful);
        assert_eq!(verdict(row(100, 5, 0)), Verdict::Doubtful);
        assert_eq!(verdict(row(100, 6, 0)), Verdict::Unsafe);
        assert_eq!(verdict(Safety { mode: Mode::Enforcing, ..row(100, 6, 0) }), Verdict::Enforcing);
    }

    #[test]
    fn with_nothing_stopped_it_takes_both_calls_and_time_to_be_safe() {
        let verdict = |calls, minutes: u64| {
            Safety { calls, observed_ms: minutes * 60_000, ..row(0, 0, 0) }.judged().verdict
        };
        assert_eq!([verdict(0, 600), verdict(10_000, 1)], [Verdict::Unknown; 2]);
        assert_eq!(verdict(100, 60), Verdict::Safe);
        assert_eq!(Report::of(String::new(), String::new(), Vec::new()).verdict, Verdict::Unknown);
    }

    #[test]
    fn rows_of_several_agents_are_judged_by_their_sum() {
        let mut sum = row(1, 1, 0);
        sum.add(&row(99, 0, 0));
        let sum = sum.judged();
        assert_eq!((sum.verdict, sum.remedies[&Remedy::Refuse].calls), (Verdict::Doubtful, 100));
    }
}
