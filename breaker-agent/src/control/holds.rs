//! The one record of the operators' holds: this agent's own, and those of its fleet.
//!
//! It is handed commands, the time and what targets mean at this moment, and returns the events for
//! the model and the sentences for the journal. A hold ends by the monotonic clock alone. Its
//! wall-clock times are for people and for the state file, which only follows this record.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    mem::{replace, take},
    net::SocketAddr,
};

use breaker_core::{Command, CommandError, Event as Fact, Tables, Target, Time};
use jiff::{SignedDuration, Timestamp};
use tokio::sync::watch;

use crate::{
    api::{Held, Hold, HoldInForce},
    config::redact_target,
    holds::{Holds, Refusal, Request, check_room, describe, is_about},
    routes::{Catalog, Directory, Selection, select},
};

/// A smaller difference between the two clocks is only the time between reading them.
const CLOCK_STEP: SignedDuration = SignedDuration::from_secs(1);

/// What holds are applied to, and when.
pub struct Context<'a> {
    pub catalog: &'a Catalog,
    pub tables: &'a Tables,
    pub directory: &'a Directory,
    pub follows_fleet: bool,
    pub now: Time,
    pub wall: Timestamp,
}

/// What the control loop has to carry out, in this order.
#[derive(Debug, Default)]
pub struct Effects {
    pub facts: Vec<Fact>,
    pub sentences: Vec<String>,
}

pub struct HoldRecord {
    /// The oldest comes first.
    active: Vec<Active>,
    /// The fleet's holds as they were last read, with those that have ended since.
    fleet: Option<Holds>,
    /// What the model was last told.
    forced: BTreeMap<Target, Command>,
    /// The wall-clock time at which the monotonic clock read zero.
    origin: Timestamp,
    /// This agent's own holds, for the state file.
    stored: watch::Sender<Holds>,
}

struct Active {
    hold: Hold,
    fleet: bool,
    ends: Time,
}

impl HoldRecord {
    /// Takes over the holds in `stored`, and keeps that up to date from now on. Returns a sentence
    /// for each hold. They take effect at the first [`Self::reconcile`].
    pub fn restore(
        stored: watch::Sender<Holds>,
        now: Time,
        wall: Timestamp,
    ) -> (Self, Vec<String>) {
        let holds = stored.borrow().holds.clone();
        let active: Vec<_> =
            holds.into_iter().filter_map(|hold| Active::new(hold, false, now, wall)).collect();
        let sentences = active
            .iter()
            .map(|active| format!("from before the start: {}", describe(&active.hold)))
            .collect();
        let origin = origin(now, wall);
        (Self { active, fleet: None, forced: BTreeMap::new(), origin, stored }, sentences)
    }

    /// Carries out an operator's command, and returns the answer to it. A refused command changes
    /// nothing.
    pub fn on_request(
        &mut self,
        request: Request,
        context: &Context,
    ) -> Result<(String, Effects), Refusal> {
        self.follow_wall_clock(context);
        self.active.iter_mut().for_each(|active| active.resolve(context));
        let (mut sentences, mut resets) = (Vec::new(), BTreeSet::new());
        let answer = match request {
            Request::Pause(terms) => {
                let hold = terms.begin(Held::Paused, None, context.wall);
                self.add(hold.map_err(Refusal::Invalid)?, None, context, &mut sentences)?
            }
            Request::Force { target, state, terms } => {
                let state = Held::from(state);
                let selection = context.select(&target, command(state, Time::NEVER))?;
                let hold = terms.begin(state, Some(selection.name.clone()), context.wall);
                self.add(hold.map_err(Refusal::Invalid)?, Some(selection), context, &mut sentences)?
            }
            Request::Resume => {
                sentences = self.lift(None);
                "resumed".into()
            }
            Request::Reset(target) => {
                let name = redact_target(&target);
                sentences = self.lift(Some(&name));
                match context.select(&target, Command::Reset) {
                    // The target of a hold may have left the config since.
                    Err(_) if !sentences.is_empty() => format!("{name} is no longer forced"),
                    Err(refusal) => return Err(refusal),
                    Ok(selection) => {
                        let answer = format!("{} is closed and automatic again", selection.name);
                        sentences.extend(self.release(&selection, true, context));
                        sentences.push(answer.clone());
                        resets.extend(selection.targets());
                        answer
                    }
                }
            }
        };
        Ok((answer, self.settle(sentences, resets, context)))
    }

    /// Takes all the holds of the fleet, as its ConfigMap has them now.
    pub fn on_fleet(&mut self, new: Holds, context: &Context) -> Effects {
        let (mut sentences, mut resets) = (Vec::new(), BTreeSet::new());
        if !context.follows_fleet {
            return self.reconcile(context);
        }
        let old = self.fleet.replace(new.clone());
        // Two different holds can be given within one millisecond.
        let is_same = |a: &Hold, b: &Hold| {
            (&a.target, a.state, a.since, a.until) == (&b.target, b.state, b.since, b.until)
        };
        let is_gone = |active: &mut Active| {
            active.fleet && !new.holds.iter().any(|hold| is_same(hold, &active.hold))
        };
        for gone in self.active.extract_if(.., is_gone) {
            let is_replaced = new.holds.iter().any(|hold| hold.target == gone.hold.target);
            sentences.extend((!is_replaced).then(|| gone.describe_end()));
        }
        // A hold that was read before is not judged by the wall clock again, which may have stepped.
        let known = old.as_ref().map_or(&[][..], |old| &old.holds);
        for hold in new.holds.iter().filter(|hold| !known.iter().any(|old| is_same(old, hold))) {
            let active = Active::new(hold.clone(), true, context.now, context.wall);
            sentences.extend(active.as_ref().map(|active| active.scoped(describe(hold))));
            self.active.extend(active);
        }
        // The resets that are there at the first reading are from before this agent.
        let is_new = |reset: &_| old.as_ref().is_some_and(|old| !old.resets.contains(reset));
        for reset in new.resets.into_iter().filter(is_new) {
            let selection = context.select(&reset.target, Command::Reset);
            resets.extend(selection.iter().flat_map(Selection::targets));
            sentences.push(format!("for the fleet, {} is reset", reset.target));
        }
        self.settle(sentences, resets, context)
    }

    /// Ends the holds whose time is up, and brings the model in step with the others. Call it when
    /// a target may have come to mean other circuits, and when [`Self::is_due`].
    pub fn reconcile(&mut self, context: &Context) -> Effects {
        self.settle(Vec::new(), BTreeSet::new(), context)
    }

    /// Whether a hold has run out, or the wall clock has stepped.
    pub fn is_due(&self, now: Time, wall: Timestamp) -> bool {
        self.deadline().is_some_and(|ends| ends <= now) || self.clock_step(now, wall).is_some()
    }

    /// When the next hold runs out.
    pub fn deadline(&self) -> Option<Time> {
        self.active.iter().map(|active| active.ends).min()
    }

    /// Whether a new DNS answer for `name` may change what a hold covers.
    pub fn may_cover(&self, name: &str) -> bool {
        let mut targets = self.active.iter().filter_map(|active| active.hold.target.as_ref());
        targets.any(|target| target.to_lowercase().contains(name))
    }

    /// The holds as `status` shows them.
    pub fn in_force(&self, now: Time) -> Vec<HoldInForce> {
        let show = |Active { hold, fleet, ends }: &Active| HoldInForce {
            hold: hold.clone(),
            fleet: *fleet,
            ends_in_ms: hold.until.map(|_| ends.since(now).as_millis() as u64),
        };
        self.active.iter().map(show).collect()
    }

    /// The new hold replaces one with the same target, and takes its circuits from the others.
    fn add(
        &mut self,
        hold: Hold,
        selection: Option<Selection>,
        context: &Context,
        sentences: &mut Vec<String>,
    ) -> Result<String, Refusal> {
        let target = hold.target.as_deref();
        let others = self.own().filter(|own| !is_about(own, target));
        check_room(others.count()).map_err(Refusal::Conflict)?;
        self.lift(target);
        if let Some(selection) = selection {
            sentences.extend(self.release(&selection, hold.state == Held::Closed, context));
        }
        sentences.push(describe(&hold));
        let answer = describe(&Hold { by: None, reason: None, ..hold.clone() });
        self.active.extend(Active::new(hold, false, context.now, context.wall));
        Ok(answer)
    }

    /// Ends this agent's own hold with this very target, or with `None` its pause.
    fn lift(&mut self, target: Option<&str>) -> Vec<String> {
        let is_meant = |active: &mut Active| !active.fleet && is_about(&active.hold, target);
        self.active.extract_if(.., is_meant).map(|ended| ended.describe_end()).collect()
    }

    /// Takes the selection's circuits out of this agent's own holds. A hold ends with its last.
    fn release(
        &mut self,
        selection: &Selection,
        with_addresses: bool,
        context: &Context,
    ) -> Vec<String> {
        let mut circuits: HashSet<_> = selection.circuits().into_iter().collect();
        if with_addresses {
            circuits.extend(selection.addresses(context.tables).iter().map(SocketAddr::to_string));
        }
        let loses_all = |Active { hold, fleet, .. }: &mut Active| {
            let is_released = |circuit: &mut String| !*fleet && circuits.contains(circuit);
            let released: Vec<_> = hold.circuits.extract_if(.., is_released).collect();
            if released.is_empty() {
                return false;
            }
            hold.except.get_or_insert_default().extend(released);
            hold.circuits.is_empty()
        };
        self.active.extract_if(.., loses_all).map(|ended| ended.describe_end()).collect()
    }

    fn own(&self) -> impl Iterator<Item = &Hold> {
        self.active.iter().filter(|active| !active.fleet).map(|active| &active.hold)
    }

    /// Every change ends here, so the model and the state file never miss one.
    fn settle(
        &mut self,
        mut sentences: Vec<String>,
        resets: BTreeSet<Target>,
        context: &Context,
    ) -> Effects {
        if !context.follows_fleet && self.fleet.take().is_some() {
            let left = self.active.extract_if(.., |active| active.fleet);
            sentences.extend(left.map(|ended| ended.describe_end()));
        }
        let expired = self.active.extract_if(.., |active| active.ends <= context.now);
        sentences.extend(expired.map(|ended| ended.describe_end() + ", since the time is up"));
        self.follow_wall_clock(context);
        self.active.iter_mut().for_each(|active| active.resolve(context));
        let own: Vec<_> = self.own().cloned().collect();
        self.stored.send_if_modified(|stored| replace(&mut stored.holds, own) != stored.holds);

        // A fleet whose holds are unread may be paused.
        let paused = self.active.iter().any(|active| active.hold.state == Held::Paused)
            || context.catalog.config.observe_only
            || (context.follows_fleet && self.fleet.is_none());
        let switch = (paused != context.tables.is_paused()).then_some(Fact::Paused(paused));
        let facts = switch.into_iter().chain(self.commands(resets, context)).collect();
        Effects { facts, sentences }
    }

    /// The commands that carry out `resets`, and make the model's forced circuits those of the holds.
    fn commands(&mut self, mut resets: BTreeSet<Target>, context: &Context) -> Vec<Fact> {
        let wanted = self.wanted(context);
        let before = replace(&mut self.forced, wanted);
        for (target, command) in &before {
            // One whose time is up ends in the model by itself.
            let is_over = matches!(
                command,
                Command::ForceOpen(end) | Command::ForceClosed(end) if *end <= context.now
            );
            resets.extend((!is_over && !self.forced.contains_key(target)).then_some(*target));
        }
        // To reset an endpoint or force it closed resets its addresses. So endpoints, which sort
        // first, go first, and an address that has a hold of its own is then forced again.
        let addresses_of = |target| match target {
            Target::Endpoint(id) => context.tables.addresses_of(id),
            Target::Address(_) => &[],
        };
        let mut facts: Vec<_> =
            resets.iter().map(|&target| Fact::Command(target, Command::Reset)).collect();
        let mut cleared: HashSet<_> = resets.iter().copied().flat_map(addresses_of).collect();
        for (&target, &command) in &self.forced {
            let stands = before.get(&target) == Some(&command)
                && context.tables.forced(target).is_some()
                && !resets.contains(&target)
                && !matches!(target, Target::Address(at) if cleared.contains(&at));
            if !stands {
                facts.push(Fact::Command(target, command));
                if matches!(command, Command::ForceClosed(_)) {
                    cleared.extend(addresses_of(target));
                }
            }
        }
        facts
    }

    /// Where two holds disagree about a circuit, the one that lets traffic by wins.
    fn wanted(&self, context: &Context) -> BTreeMap<Target, Command> {
        let mut forces: Vec<_> =
            self.active.iter().filter(|active| !active.hold.circuits.is_empty()).collect();
        if forces.is_empty() {
            return BTreeMap::new();
        }
        forces.sort_by_key(|active| (active.hold.state, active.ends));
        let endpoints: HashMap<_, _> = context
            .catalog
            .endpoints()
            .map(|(_, endpoint)| (&endpoint.target, Target::Endpoint(endpoint.id)))
            .collect();
        let find = |circuit: &String| {
            endpoints.get(circuit).copied().or(circuit.parse().ok().map(Target::Address))
        };
        let mut wanted = BTreeMap::new();
        for Active { hold, ends, .. } in forces {
            let targets = hold.circuits.iter().filter_map(find);
            wanted.extend(targets.map(|target| (target, command(hold.state, *ends))));
        }
        wanted
    }

    fn clock_step(&self, now: Time, wall: Timestamp) -> Option<SignedDuration> {
        Some(origin(now, wall).duration_since(self.origin)).filter(|step| step.abs() > CLOCK_STEP)
    }

    /// Restates the times of this agent's own holds after a step of the wall clock, so that `status`
    /// and the next start both find the time that is really left.
    fn follow_wall_clock(&mut self, context: &Context) {
        let Some(step) = self.clock_step(context.now, context.wall) else { return };
        self.origin = origin(context.now, context.wall);
        let shift = |time: Timestamp| time.checked_add(step).unwrap_or(time);
        for Active { hold, .. } in self.active.iter_mut().filter(|active| !active.fleet) {
            if let Some(until) = hold.until {
                (hold.since, hold.until) = (shift(hold.since), Some(shift(until)));
            }
        }
    }
}

impl Active {
    /// `None` if the hold is over. A clock that is behind cannot make it last longer than was asked.
    fn new(hold: Hold, fleet: bool, now: Time, wall: Timestamp) -> Option<Self> {
        let ends = match hold.until {
            Some(until) => now + until.duration_since(wall.max(hold.since)).try_into().ok()?,
            None => Time::NEVER,
        };
        (ends > now).then_some(Self { hold, fleet, ends })
    }

    /// Brings the hold's circuits up to date with what its target means now.
    fn resolve(&mut self, Context { catalog, tables, directory, .. }: &Context) {
        let Hold { target: Some(target), circuits, except, .. } = &mut self.hold else { return };
        let address = |circuit: &String| circuit.parse::<SocketAddr>().ok();
        let Ok(mut selection) = select(catalog, tables, directory, target) else {
            // A name may not have been looked up since the start, so its last addresses stay held.
            // Those of a Service or a pod do not, once another has them.
            circuits.retain(|circuit| address(circuit).is_none_or(|at| !directory.knows(at.ip())));
            return;
        };
        // A name without a port selects only addresses that have a circuit, which a new one has not.
        if selection.endpoints.is_empty() {
            let ports: BTreeSet<_> =
                circuits.iter().filter_map(address).map(|at| at.port()).collect();
            for ip in tables.addresses_named(target.to_lowercase().trim_end_matches('.')) {
                selection.bare.extend(ports.iter().map(|&port| SocketAddr::new(ip, port)));
            }
            selection.bare.sort();
            selection.bare.dedup();
        }
        let (mut meant, before) = (selection.circuits(), take(circuits));
        // A stored hold that lists circuits but no exceptions was reset on those that it leaves out.
        let except = except.get_or_insert_with(|| {
            let (listed, left_out): (Vec<_>, _) =
                meant.iter().cloned().partition(|circuit| before.contains(circuit));
            if listed.is_empty() { Vec::new() } else { left_out }
        });
        meant.retain(|circuit| !except.contains(circuit));
        *circuits = meant;
    }

    fn scoped(&self, sentence: String) -> String {
        if self.fleet { format!("for the fleet, {sentence}") } else { sentence }
    }

    fn describe_end(&self) -> String {
        let target = self.hold.target.as_deref().unwrap_or_default();
        self.scoped(match self.hold.state {
            Held::Paused => "resumed".into(),
            Held::Open => format!("{target} is no longer forced open"),
            Held::Closed => format!("{target} is no longer forced closed"),
        })
    }
}

impl Context<'_> {
    /// The target's circuits, if `command` would have an effect on them.
    fn select(&self, target: &str, command: Command) -> Result<Selection<'_>, Refusal> {
        let selection =
            select(self.catalog, self.tables, self.directory, target).map_err(Refusal::NotFound)?;
        let name = &selection.name;
        let errors: Vec<_> =
            selection.targets().map(|target| self.tables.check(target, command).err()).collect();
        if errors.iter().any(|error| matches!(error, Some(CommandError::NeverRefused))) {
            return Err(Refusal::Conflict(format!(
                "{name} is never refused: it is DNS, link-local, the Kubernetes API, or in never_refuse"
            )));
        }
        if errors.iter().any(Option::is_none) {
            return Ok(selection);
        }
        Err(Refusal::NotFound(if errors.is_empty() {
            format!("no address of {name} has a circuit; add a port to name them all")
        } else {
            format!("{name} has no circuit, so this agent does not refuse it")
        }))
    }
}

fn command(state: Held, ends: Time) -> Command {
    if state == Held::Open { Command::ForceOpen(ends) } else { Command::ForceClosed(ends) }
}

fn origin(now: Time, wall: Timestamp) -> Timestamp {
    wall.checked_sub(now.since(Time(0))).unwrap_or(Timestamp::MIN)
}

#[cfg(test)]
mod tests;
