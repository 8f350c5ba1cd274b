//! The one Closed / Open / HalfOpen machine, which every endpoint and every address uses.
//!
//! It is handed outcomes, probe results and commands, and its policy says what they mean. HalfOpen
//! is not stored: it is Open past its deadline. The kernel's hook and the agent therefore agree on
//! it with no message between them.

mod cause;
mod liveness;
mod outcome;
mod policy;

use std::{collections::VecDeque, sync::Arc, time::Duration};

pub use cause::Cause;
use liveness::Memory;
pub use outcome::{BreakOn, Ending, Fault, Observation, Outcome};
pub use policy::{Leaky, Liveness, Policy, Rate, Refuse};

use crate::{Command, Time, outages::APART};

/// A failed probe holds a circuit open until so long after the next one was due, and no longer.
const PROBE_GRACE: Duration = Duration::from_secs(60);
/// A slot whose trial never reports is freed this long after the trial must have timed out.
pub(crate) const SLOT_GRACE: Duration = Duration::from_secs(1);
/// Backed-off waits are shortened by up to this share, so that a fleet does not retry in step.
const JITTER: f64 = 0.1;
/// Outcomes kept for explaining a circuit.
const HISTORY: usize = 8;

/// Ordered from healthy to stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Closed,
    HalfOpen,
    Open,
}

/// What an attempt carries from its admission to its outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    /// Rises on each opening and closing. An outcome with an old one is ignored.
    pub generation: u32,
    /// For a trial, when it was admitted.
    pub trial: Option<Time>,
}

/// The result of one active check.
#[derive(Clone, Debug, PartialEq)]
pub enum ProbeResult {
    Passed,
    Failed(Fault),
    /// It could not even connect.
    Unreachable(Fault),
    /// It failed for a reason on our side, such as a certificate that we do not trust.
    Void,
}

impl ProbeResult {
    /// A registry answers 401 to everyone without a token. That is a mistake in the config and no
    /// outage, so such a probe opens nothing.
    pub fn looks_mistaken(&self, ever_passed: bool) -> bool {
        !ever_passed
            && matches!(self, Self::Failed(fault) if matches!(fault.status(), Some(400..500)))
    }
}

/// A circuit as an operator sees it.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub state: State,
    pub cause: Cause,
    /// When it last closed or was forced, or else the first failure of its outage.
    pub since: Time,
    /// When a trial is next due. `None` when Closed, or forced Open with no end.
    pub retry_at: Option<Time>,
    pub forced: bool,
    /// It has tripped, and nothing since speaks for a recovery: no first trial runs, and none passed.
    pub down: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub at: Time,
    pub what: Sampled,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Sampled {
    Attempt(Observation),
    Trial(Observation),
    Probe(Observation),
    Successes(u64),
}

#[derive(Clone, Debug)]
pub struct Circuit {
    policy: Arc<Policy>,
    phase: Phase,
    generation: u32,
    since: Time,
    cause: Cause,
    probes: Probes,
    /// The running total of successes that has been taken into account.
    successes: u64,
    history: VecDeque<Sample>,
    /// When the unbroken run of failures began that the history ends with.
    failing_since: Option<Time>,
    jitter: fastrand::Rng,
}

#[derive(Clone, Debug)]
enum Phase {
    Closed(Memory),
    Tripped(Trip),
    Forced { state: State, until: Time },
}

#[derive(Clone, Debug)]
struct Trip {
    /// The first of the failures that led to it. Failed trials do not move it.
    began: Time,
    opened: Time,
    until: Time,
    /// `/health` often answers while real requests fail, so probes cannot close such a trip.
    by_status: bool,
    failed_trials: u32,
    passed_trials: u32,
    /// When the proxy's running trial was admitted.
    slot: Option<Time>,
    /// Trials that began before this are over, though they did not decide the circuit.
    trials_over: Time,
}

#[derive(Clone, Debug, Default)]
struct Probes {
    failures: u32,
    passes_since_opening: u32,
    ever_passed: bool,
    /// While the latest has failed, when the next is due.
    failing: Option<Time>,
    unreachable: bool,
}

impl Circuit {
    /// A Closed circuit. `seed` feeds the jitter of its waits.
    pub(crate) fn new(policy: Arc<Policy>, seed: u64, now: Time) -> Self {
        Self {
            phase: Phase::Closed(Memory::new(policy.liveness)),
            policy,
            generation: 0,
            since: now,
            cause: Cause::Initial,
            probes: Probes::default(),
            successes: 0,
            history: VecDeque::new(),
            failing_since: None,
            jitter: fastrand::Rng::with_seed(seed),
        }
    }

    /// The settings that it runs under.
    pub fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }

    /// The state and its deadline stay, unless the new rule never opens a circuit.
    pub(crate) fn set_policy(&mut self, policy: Arc<Policy>, now: Time) {
        let new_rule = policy.liveness != self.policy.liveness;
        self.policy = policy;
        match &mut self.phase {
            Phase::Closed(memory) if new_rule => *memory = Memory::new(self.policy.liveness),
            Phase::Tripped(_) if self.policy.liveness == Liveness::Ignore => {
                self.close(Cause::LivenessIgnored, now);
            }
            _ => {}
        }
    }

    /// The number that attempts are stamped with now.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// Its state at `now`, which may have changed with no event.
    pub fn state(&self, now: Time) -> State {
        match self.open_until() {
            None => State::Closed,
            Some(until) if now < until => State::Open,
            Some(_) => State::HalfOpen,
        }
    }

    /// `None` while Closed.
    pub(crate) fn open_until(&self) -> Option<Time> {
        match &self.phase {
            Phase::Closed(_) | Phase::Forced { state: State::Closed, .. } => None,
            Phase::Tripped(trip) if self.probes.failing.is_none() => Some(trip.until),
            // A forced state ends in Closed, never in a trial.
            Phase::Tripped(_) | Phase::Forced { .. } => Some(Time::NEVER),
        }
    }

    /// From when the trial slot may be claimed. `None` while Closed.
    pub(crate) fn trials_from(&self) -> Option<Time> {
        let over = if let Phase::Tripped(trip) = &self.phase { trip.trials_over } else { Time(0) };
        self.open_until().map(|until| until.max(over))
    }

    /// When it last opened, while it has not closed since.
    pub(crate) fn opened_at(&self) -> Option<Time> {
        if let Phase::Tripped(trip) = &self.phase { Some(trip.opened) } else { None }
    }

    /// Why it is in its state.
    pub(crate) fn cause(&self) -> &Cause {
        &self.cause
    }

    /// When it last closed, or first opened after that.
    pub(crate) fn since(&self) -> Time {
        self.since
    }

    /// While it has tripped, when the failures began that led to that.
    pub(crate) fn began(&self) -> Option<Time> {
        if let Phase::Tripped(trip) = &self.phase { Some(trip.began) } else { None }
    }

    /// The state that an operator holds it in, if one does.
    pub(crate) fn forced(&self) -> Option<State> {
        if let Phase::Forced { state, .. } = self.phase { Some(state) } else { None }
    }

    /// Whether its latest probe has failed.
    pub(crate) fn probes_fail(&self) -> bool {
        self.probes.failing.is_some()
    }

    /// Whether its latest probe got no connection at all.
    pub(crate) fn probes_cannot_connect(&self) -> bool {
        self.probes_fail() && self.probes.unreachable
    }

    /// What an operator is told about it.
    pub fn report(&self, now: Time) -> Report {
        let (retry_at, down) = match &self.phase {
            Phase::Closed(_) | Phase::Forced { state: State::Closed, .. } => (None, false),
            Phase::Forced { until, .. } => ((*until != Time::NEVER).then_some(*until), true),
            Phase::Tripped(trip) => (
                Some(trip.until.max(self.probes.failing.unwrap_or_default())),
                trip.passed_trials == 0 && (trip.failed_trials > 0 || trip.slot.is_none()),
            ),
        };
        Report {
            state: self.state(now),
            cause: self.cause.clone(),
            since: self.began().unwrap_or(self.since),
            retry_at,
            forced: self.forced().is_some(),
            down,
        }
    }

    /// The last few outcomes, oldest first.
    pub fn history(&self) -> impl Iterator<Item = &Sample> {
        self.history.iter()
    }

    /// When time alone next changes it.
    pub(crate) fn deadline(&self, now: Time) -> Option<Time> {
        let of_phase = match &self.phase {
            Phase::Closed(_) => None,
            Phase::Forced { until, .. } => (*until != Time::NEVER).then_some(*until),
            Phase::Tripped(trip) => {
                Some(trip.slot.map_or(trip.until, |slot| slot + self.slot_ttl()))
                    .filter(|&deadline| deadline > now)
            }
        };
        of_phase.into_iter().chain(self.probes.failing.map(|due| due + PROBE_GRACE)).min()
    }

    /// Ends a forced state whose time is up, and the hold of a probe that was never followed up.
    pub(crate) fn on_deadline(&mut self, now: Time) {
        self.probes.failing.take_if(|due| now >= *due + PROBE_GRACE);
        if matches!(self.phase, Phase::Forced { until, .. } if now >= until) {
            self.close(Cause::ForceExpired, now);
        }
    }

    /// A request may spend `connect_timeout` on TCP and again on TLS before `timeout` begins.
    pub(crate) fn slot_ttl(&self) -> Duration {
        self.policy.connect_timeout * 2 + self.policy.timeout + SLOT_GRACE
    }

    /// Whether it is HalfOpen with the trial slot free.
    pub(crate) fn awaits_trial(&self, now: Time) -> bool {
        self.state(now) == State::HalfOpen
            && matches!(&self.phase, Phase::Tripped(trip)
                if trip.slot.is_none_or(|slot| now >= slot + self.slot_ttl()))
    }

    /// A proxied request has claimed the trial slot.
    pub(crate) fn on_trial_began(&mut self, stamp: Stamp) {
        if let (true, Phase::Tripped(trip)) = (self.heeds(stamp), &mut self.phase) {
            trip.slot = stamp.trial;
        }
    }

    /// Takes in the successes that were only counted, given their running total.
    pub(crate) fn on_successes(&mut self, total: u64, now: Time) {
        let new = total.saturating_sub(self.successes);
        if new == 0 {
            return;
        }
        self.successes = total;
        if let Phase::Closed(memory) = &mut self.phase {
            memory.on_successes(new, &self.policy, now);
        }
        self.remember(Sampled::Successes(new), now);
    }

    /// Whether an outcome with this stamp would be heeded.
    pub(crate) fn heeds(&self, stamp: Stamp) -> bool {
        stamp.generation == self.generation
            && match self.phase {
                Phase::Closed(_) => true,
                Phase::Tripped(_) => stamp.trial.is_some(),
                Phase::Forced { .. } => false,
            }
    }

    /// Counts what an attempt came to, unless its stamp is out of date.
    pub(crate) fn on_outcome(&mut self, stamp: Stamp, observation: &Observation, now: Time) {
        if !self.heeds(stamp) {
            return;
        }
        let outcome = self.policy.break_on.judge(observation);
        if stamp.trial.is_some() {
            self.remember(Sampled::Trial(observation.clone()), now);
        } else if outcome != Outcome::Void {
            self.remember(Sampled::Attempt(observation.clone()), now);
        }
        match (&mut self.phase, outcome, observation) {
            (_, Outcome::Failure, Observation::Fault(fault)) => self.on_failure(fault, now),
            (Phase::Closed(memory), Outcome::Success, _) => {
                memory.on_successes(1, &self.policy, now)
            }
            (Phase::Tripped(trip), ..) => {
                // A trial that outlived its slot still counts, but the slot is its successor's.
                trip.slot = trip.slot.filter(|&slot| Some(slot) != stamp.trial);
                let began = stamp.trial.unwrap_or_default();
                trip.trials_over = trip.trials_over.max(began + Duration::from_nanos(1));
                trip.passed_trials += u32::from(outcome != Outcome::Void);
                if trip.passed_trials >= self.policy.success_threshold {
                    let cause = Cause::TrialsPassed(trip.passed_trials);
                    self.close(cause, now);
                }
            }
            _ => {}
        }
    }

    fn on_failure(&mut self, fault: &Fault, now: Time) {
        let requested = self.policy.break_on.requested_wait(fault);
        let cause = match (&mut self.phase, requested) {
            (Phase::Closed(Memory::Ignore), _) => None,
            (_, Some(wait)) => Some(Cause::PauseRequested { wait, by: fault.clone() }),
            (Phase::Closed(memory), None) => memory.on_failure(fault.clone(), &self.policy, now),
            (_, None) => Some(Cause::TrialFailed(fault.clone())),
        };
        if let Some(cause) = cause {
            self.open(cause, fault.status().is_some(), requested, now);
        }
    }

    /// Counts a probe. One that fails holds the circuit open until the next, which is `next_due`.
    pub(crate) fn on_probe(&mut self, probe: &ProbeResult, next_due: Time, now: Time) {
        let fault = match probe {
            ProbeResult::Passed => return self.on_probe_passed(now),
            // The last failure is out of date, so real clients have to be let in to find out.
            ProbeResult::Void => return self.probes.failing = None,
            ProbeResult::Failed(fault) | ProbeResult::Unreachable(fault) => fault,
        };
        if probe.looks_mistaken(self.probes.ever_passed) {
            self.probes = Probes::default();
            return;
        }
        self.remember(Sampled::Probe(Observation::Fault(fault.clone())), now);
        self.probes.failures = self.probes.failures.saturating_add(1);
        self.probes.passes_since_opening = 0;
        self.probes.unreachable = matches!(probe, ProbeResult::Unreachable(_));
        let opens = match self.phase {
            Phase::Closed(Memory::Ignore) | Phase::Forced { .. } => None,
            Phase::Closed(_) => {
                (self.probes.failures >= self.policy.failure_threshold).then_some(false)
            }
            Phase::Tripped(ref trip) => {
                (self.state(now) == State::HalfOpen).then_some(trip.by_status)
            }
        };
        if let Some(by_status) = opens {
            let cause = Cause::ProbesFailed { probes: self.probes.failures, last: fault.clone() };
            self.open(cause, by_status, None, now);
        }
        self.probes.failing = Some(next_due);
    }

    fn on_probe_passed(&mut self, now: Time) {
        let passes = self.probes.passes_since_opening.saturating_add(1);
        if self.probes.failures > 0 {
            self.remember(Sampled::Probe(Observation::Success), now);
        }
        self.probes =
            Probes { passes_since_opening: passes, ever_passed: true, ..Probes::default() };
        if passes >= self.policy.success_threshold
            && matches!(&self.phase, Phase::Tripped(trip) if !trip.by_status)
        {
            self.close(Cause::ProbesPassed(passes), now);
        }
    }

    /// For an endpoint whose probe was taken out of the config.
    pub(crate) fn forget_probes(&mut self) {
        self.probes = Probes::default();
    }

    /// Opens a Closed circuit on evidence from elsewhere.
    pub(crate) fn trip(&mut self, cause: Cause, now: Time) {
        if matches!(&self.phase, Phase::Closed(memory) if !matches!(memory, Memory::Ignore)) {
            self.open(cause, false, None, now);
        }
    }

    /// Admits no trial before then.
    pub(crate) fn postpone_trials(&mut self, until: Time) {
        if let Phase::Tripped(trip) = &mut self.phase {
            trip.until = trip.until.max(until);
        }
    }

    /// Admits a trial from then at the latest.
    pub(crate) fn advance_trials(&mut self, until: Time) {
        if let Phase::Tripped(trip) = &mut self.phase {
            trip.until = trip.until.min(until);
        }
    }

    /// Opens it, or opens it again as after a failed trial, on evidence that is no outcome.
    pub(crate) fn trip_or_reopen(&mut self, cause: Cause, now: Time) {
        match self.phase {
            Phase::Tripped(_) if self.state(now) == State::HalfOpen => {
                self.open(cause, false, None, now)
            }
            _ => self.trip(cause, now),
        }
    }

    /// Closes a tripped circuit on evidence from elsewhere.
    pub(crate) fn recover(&mut self, cause: Cause, now: Time) {
        if matches!(self.phase, Phase::Tripped(_)) {
            self.close(cause, now);
        }
    }

    /// Carries out an operator's command.
    pub(crate) fn on_command(&mut self, command: Command, now: Time) {
        let (state, until, cause) = match command {
            Command::ForceOpen(until) => (State::Open, until, Cause::ForcedOpen),
            Command::ForceClosed(until) => (State::Closed, until, Cause::ForcedClosed),
            Command::Reset => return self.close(Cause::Reset, now),
        };
        self.enter(Phase::Forced { state, until }, cause, now);
    }

    fn open(&mut self, cause: Cause, by_status: bool, wait: Option<Duration>, now: Time) {
        let (failed_trials, since, began) = match &self.phase {
            Phase::Tripped(trip) => (trip.failed_trials.saturating_add(1), self.since, trip.began),
            _ => (0, now, self.failing_since.unwrap_or(now)),
        };
        let until = now + wait.unwrap_or_else(|| self.backoff(failed_trials));
        let (passed_trials, slot, trials_over) = Default::default();
        let trip = Trip {
            began,
            opened: now,
            until,
            by_status,
            failed_trials,
            passed_trials,
            slot,
            trials_over,
        };
        self.enter(Phase::Tripped(trip), cause, now);
        self.since = since;
        self.probes.passes_since_opening = 0;
    }

    fn backoff(&mut self, failed_trials: u32) -> Duration {
        let (first, most) = (self.policy.reset_timeout, self.policy.max_reset_timeout);
        let wait = first.saturating_mul(1 << failed_trials.min(31)).min(most);
        wait.mul_f64(1.0 - JITTER * self.jitter.f64()).max(first)
    }

    fn close(&mut self, cause: Cause, now: Time) {
        self.failing_since = None;
        self.enter(Phase::Closed(Memory::new(self.policy.liveness)), cause, now);
        self.probes = Probes { ever_passed: self.probes.ever_passed, ..Probes::default() };
    }

    fn enter(&mut self, phase: Phase, cause: Cause, now: Time) {
        self.phase = phase;
        self.generation = self.generation.wrapping_add(1);
        self.since = now;
        self.cause = cause;
    }

    fn remember(&mut self, what: Sampled, now: Time) {
        let has_failed = matches!(
            what,
            Sampled::Attempt(Observation::Fault(_)) | Sampled::Probe(Observation::Fault(_))
        );
        let goes_on = self.history.back().is_some_and(|last| now.since(last.at) <= APART);
        self.failing_since =
            has_failed.then(|| self.failing_since.filter(|_| goes_on).unwrap_or(now));
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back(Sample { at: now, what });
    }
}
