//! The budget for the agent's own dials to one address, from one scope.
//!
//! Firewalls ban hosts that dial too often, and keep the ban up for as long as the dials go on. So
//! the agent dials once a second only for a few seconds after the trouble begins, and after each
//! caller that it has refused, steered or cut, whose own SYNs were saved. Beyond that an address
//! gets four dials, after quiet gaps that double. Real clients bring every other recovery.

use std::time::Duration;

use crate::Time;

/// The least time from one dial to the next.
const GAP: Duration = Duration::from_secs(1);
/// Dials may begin for so long after the trouble does. They send three SYNs in all.
const FIRST_WINDOW: Duration = Duration::from_millis(2_500);
/// And for so long after a caller was turned away. Its kernel would have sent as many SYNs.
const SAVED_WINDOW: Duration = Duration::from_millis(3_900);
/// The quiet before the first of the spare dials, and how many there are.
const SPARE: (Duration, u32) = (Duration::from_secs(9), 4);
/// A dial ends before the kernel would send its SYN again.
const ONE_SYN: Duration = Duration::from_millis(900);
/// One dial in eight waits longer, so that a slow link is not taken for a dead one. The kernel sends
/// its SYN again meanwhile, in the place of the next two dials.
const THREE_SYNS: (Duration, u32) = (Duration::from_millis(2_800), 8);

/// Which dials go first when there are more than the agent may make.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    /// A caller is waiting for the address, or has just been turned away.
    Awaited,
    Idle,
}

/// A dial that the budget allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dial {
    pub due: Time,
    pub urgency: Urgency,
    pub lifetime: Duration,
    is_spare: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Dials {
    is_running: bool,
    /// When the last one began, and when it ended.
    last: Option<(Time, Time)>,
    /// Dials may begin until then, and whether that is for a caller's sake.
    window: (Time, bool),
    /// Since the trouble began: all the dials, and the spare ones.
    made: (u32, u32),
    /// The running total of the callers that were turned away, as it was last read.
    turned_away: u64,
}

impl Dial {
    /// How many SYNs it sends if nothing answers.
    pub fn syns(&self) -> u32 {
        self.lifetime.as_secs() as u32 + 1
    }
}

impl Dials {
    /// New trouble has begun, and earns the first few dials.
    pub fn on_trouble(&mut self, now: Time) {
        self.window.0 = self.window.0.max(now + FIRST_WINDOW);
        self.made = (0, 0);
    }

    /// The running total of the callers that were turned away, as it was last taken in.
    pub fn turned_away(&self) -> u64 {
        self.turned_away
    }

    /// That total has risen.
    pub fn on_turned_away(&mut self, total: u64, now: Time) {
        (self.turned_away, self.window) = (total, (now + SAVED_WINDOW, true));
    }

    /// The next dial for an address that is in trouble. `active` is when a client last tried it.
    pub fn next(&self, active: Time, now: Time) -> Option<Dial> {
        let (until, is_awaited) = self.window;
        let urgency = if is_awaited { Urgency::Awaited } else { Urgency::Idle };
        let spare = || {
            let quiet_since = active.max(self.last.map_or(until, |(_, ended)| ended));
            let due = quiet_since + SPARE.0 * (1 << self.made.1.min(SPARE.1));
            let dial = Dial { due, urgency: Urgency::Idle, lifetime: ONE_SYN, is_spare: true };
            (self.made.1 < SPARE.1 && !self.is_running).then_some(dial)
        };
        self.within((now, until), now).map(|dial| Dial { urgency, ..dial }).or_else(spare)
    }

    /// The next dial between two times, in which a client is waiting and sending packets itself.
    pub fn within(&self, (from, until): (Time, Time), now: Time) -> Option<Dial> {
        // The kernel sent the last dial's SYN again after each whole second.
        let last_syn =
            |(began, ended): (Time, Time)| began + GAP * ended.since(began).as_secs() as u32;
        let due = self.last.map_or(from, |last| from.max(last_syn(last) + GAP));
        let left = until.since(due.max(now));
        let is_patient = self.made.0.is_multiple_of(THREE_SYNS.1) && left >= GAP * 2;
        let lifetime = if is_patient { THREE_SYNS.0 } else { ONE_SYN };
        (!self.is_running && !left.is_zero()).then_some(Dial {
            due,
            urgency: Urgency::Awaited,
            lifetime,
            is_spare: false,
        })
    }

    /// The dial is being made.
    pub fn on_began(&mut self, dial: Dial, now: Time) {
        self.is_running = true;
        self.last = Some((now, now));
        self.made = (self.made.0.wrapping_add(1), self.made.1 + u32::from(dial.is_spare));
    }

    /// It has ended, however that was.
    pub fn on_ended(&mut self, now: Time) {
        self.is_running = false;
        self.last = self.last.map(|(began, _)| (began, now));
    }
}
