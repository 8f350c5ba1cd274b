//! The operators' holds that are in force, and which circuits they mean at this moment.
//!
//! A hold is stored with wall-clock times, and ends by the monotonic clock from when it arrives. The
//! loop compares what the holds want with what the model has, again and again, so a hold also
//! reaches a circuit that appears after it was given.

use std::{
    collections::{BTreeMap, HashMap},
    mem::take,
};

use breaker_core::{Command, Tables, Target, Time};
use jiff::Timestamp;

use crate::{
    api::{Held, Hold, HoldInForce},
    holds::{Reset, describe},
    routes::{Catalog, Directory, select},
};

#[derive(Default)]
pub struct Keeper {
    kept: Vec<Kept>,
    /// The fleet's resets that have been seen. `None` until its holds have been read.
    resets: Option<Vec<Reset>>,
    /// What the model was last told.
    pub forced: BTreeMap<Target, Command>,
}

struct Kept {
    hold: Hold,
    fleet: bool,
    ends: Time,
}

impl Kept {
    fn announce(&self, sentence: String) -> String {
        if self.fleet { format!("for the fleet, {sentence}") } else { sentence }
    }

    fn announce_end(&self, has_run_out: bool) -> String {
        let target = self.hold.target.as_deref().unwrap_or_default();
        let ended = match self.hold.state {
            Held::Paused => "resumed".into(),
            Held::Open => format!("{target} is no longer forced open"),
            Held::Closed => format!("{target} is no longer forced closed"),
        };
        self.announce(if has_run_out { ended + ", since the time is up" } else { ended })
    }
}

impl Keeper {
    /// Replaces this agent's own holds, or the fleet's. Returns a sentence for each start and end.
    pub fn replace(&mut self, holds: Vec<Hold>, fleet: bool, now: Time) -> Vec<String> {
        let mut before: Vec<_> = self.kept.extract_if(.., |it| it.fleet == fleet).collect();
        let (mut starts, wall) = (Vec::new(), Timestamp::now());
        for hold in holds.into_iter().filter(|it| it.until.is_none_or(|until| wall < until)) {
            let is_same = |it: &mut Kept| it.hold.target == hold.target;
            let earlier: Vec<_> = before.extract_if(.., is_same).collect();
            // Two different holds can be given within one millisecond.
            let terms = |it: &Hold| (it.since, it.until, it.state);
            let known = earlier.iter().find(|it| terms(&it.hold) == terms(&hold)).map(|it| it.ends);
            let left = hold.until.map(|until| until.duration_since(wall).unsigned_abs());
            let ends = known.or(left.map(|left| now + left)).unwrap_or(Time::NEVER);
            let kept = Kept { hold, fleet, ends };
            starts.extend(known.is_none().then(|| kept.announce(describe(&kept.hold))));
            self.kept.push(kept);
        }
        before.iter().map(|it| it.announce_end(false)).chain(starts).collect()
    }

    /// Returns the targets of those that are new. The first that are read are from before the agent.
    pub fn take_resets(&mut self, resets: Vec<Reset>) -> Vec<String> {
        let is_new = |it: &&Reset| self.resets.as_ref().is_some_and(|seen| !seen.contains(it));
        let new = resets.iter().filter(is_new).map(|it| it.target.clone()).collect();
        self.resets = Some(resets);
        new
    }

    /// The agent no longer follows a fleet.
    pub fn leave_fleet(&mut self, now: Time) -> Vec<String> {
        self.resets = None;
        self.replace(Vec::new(), true, now)
    }

    pub fn has_read_fleet(&self) -> bool {
        self.resets.is_some()
    }

    /// Returns a sentence for each that has ended.
    pub fn expire(&mut self, now: Time) -> Vec<String> {
        self.kept.extract_if(.., |it| it.ends <= now).map(|it| it.announce_end(true)).collect()
    }

    pub fn deadline(&self) -> Option<Time> {
        self.kept.iter().map(|it| it.ends).min()
    }

    pub fn is_paused(&self) -> bool {
        self.kept.iter().any(|it| it.hold.state == Held::Paused)
    }

    /// Works out [`Self::forced`] anew, and returns it as it was. Where two holds disagree about a
    /// circuit, the one that lets traffic by wins.
    pub fn plan(
        &mut self,
        catalog: &Catalog,
        tables: &Tables,
        directory: &Directory,
    ) -> BTreeMap<Target, Command> {
        let before = take(&mut self.forced);
        let mut kept: Vec<_> =
            self.kept.iter().filter(|it| it.hold.state != Held::Paused).collect();
        if kept.is_empty() {
            return before;
        }
        kept.sort_by_key(|it| (it.hold.state, it.ends));
        let endpoints: HashMap<_, _> =
            catalog.endpoints().map(|(_, it)| (&it.target, Target::Endpoint(it.id))).collect();
        for Kept { hold, ends, .. } in kept {
            let named =
                |it: &String| endpoints.get(it).copied().or(it.parse().ok().map(Target::Address));
            let mut targets: Vec<_> = hold.circuits.iter().filter_map(named).collect();
            if let Some(target) = hold.target.as_ref().filter(|_| hold.circuits.is_empty()) {
                targets.extend(
                    select(catalog, tables, directory, target).iter().flat_map(|it| it.targets()),
                );
            }
            let command =
                if hold.state == Held::Open { Command::ForceOpen } else { Command::ForceClosed };
            self.forced.extend(targets.into_iter().map(|it| (it, command(*ends))));
        }
        before
    }

    pub fn in_force(&self, now: Time) -> Vec<HoldInForce> {
        let show = |Kept { hold, fleet, ends }: &Kept| HoldInForce {
            hold: hold.clone(),
            fleet: *fleet,
            ends_in_ms: hold.until.map(|_| ends.since(now).as_millis() as u64),
        };
        self.kept.iter().map(show).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{clock, holds::Holds};

    #[test]
    fn a_second_hold_of_the_same_millisecond_has_its_own_end() {
        let endless = Holds::paused_because("an incident".into()).holds.remove(0);
        let until = Some(endless.since + jiff::SignedDuration::from_hours(1));
        let (mut keeper, now) = (Keeper::default(), clock::now());
        keeper.replace(vec![endless.clone()], false, now);
        let sentences = keeper.replace(vec![Hold { until, ..endless }], false, now);
        assert_eq!(sentences.len(), 1);
        assert!(keeper.deadline().unwrap() < Time::NEVER);
    }
}
