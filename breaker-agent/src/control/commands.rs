//! Keeps the model in step with what operators have paused, forced and reset.

use breaker_core::{Command, Event as Fact, Time};

use super::state::Control;
use crate::{clock, holds::Holds, routes::select};

impl Control {
    pub(super) fn on_holds(&mut self, Holds { holds, resets, .. }: Holds, fleet: bool) {
        let sentences = self.holds.replace(holds, fleet, clock::now());
        for target in if fleet { self.holds.take_resets(resets) } else { Vec::new() } {
            let selection = select(&self.catalog, self.model.tables(), &self.directory, &target);
            let targets: Vec<_> = selection.iter().flat_map(|it| it.targets()).collect();
            targets.into_iter().for_each(|it| self.step(Fact::Command(it, Command::Reset)));
            self.announce_control([format!("for the fleet, {target} is reset")]);
        }
        self.apply_holds();
        self.announce_control(sentences);
    }

    pub(super) fn expire_holds(&mut self, now: Time) {
        let ended = self.holds.expire(now);
        if !ended.is_empty() {
            self.apply_holds();
            self.announce_control(ended);
        }
    }

    pub(super) fn follows_fleet(&self) -> bool {
        self.condition.attachment.per_pod && self.catalog.config.kubernetes.holds.is_some()
    }

    /// Brings the model in step with the holds. A fleet whose holds are unread may be paused.
    pub(super) fn apply_holds(&mut self) {
        let paused = self.holds.is_paused()
            || self.catalog.config.observe_only
            || (self.follows_fleet() && !self.holds.has_read_fleet());
        if paused != self.model.tables().is_paused() {
            self.step(Fact::Paused(paused));
            self.renew_lease();
        }
        let before = self.holds.plan(&self.catalog, self.model.tables(), &self.directory);
        for (&target, &command) in &before {
            // One whose time is up ends in the model by itself.
            let is_over = matches!(command, Command::ForceOpen(end) | Command::ForceClosed(end) if end <= clock::now());
            if !is_over && !self.holds.forced.contains_key(&target) {
                self.step(Fact::Command(target, Command::Reset));
            }
        }
        // Endpoints come first, since a command to one resets its addresses.
        for (target, command) in self.holds.forced.clone() {
            if before.get(&target) != Some(&command) || self.model.tables().forced(target).is_none()
            {
                self.step(Fact::Command(target, command));
            }
        }
    }
}
