//! Steps the model, and carries out its plan.

use std::net::SocketAddr;

use breaker_core::{
    Event as Fact, Observation, Plan, Scope, State, Subject, Target, Time, Transition,
};
use jiff::Timestamp;

use super::{
    holds::{Context, Effects, HoldRecord},
    state::Control,
    traffic::Sources,
};
use crate::{
    bpf::Settings,
    clock, net,
    snapshot::{Attachment, Series},
};

impl Control {
    pub(super) fn step(&mut self, fact: Fact) {
        if let Fact::RequestEnded { endpoint, observation: Observation::Fault(fault), .. } = &fact
            && self.catalog.endpoint(*endpoint).is_some_and(|it| it.policy.break_on.counts(fault))
        {
            let target = Target::Endpoint(*endpoint);
            self.recorder.on_failure(target, fault, self.model.tables(), clock::now());
        }
        let plan = self.model.handle(fact, clock::now());
        self.apply(plan);
    }

    /// The kernel is told first, then the proxy, and people last.
    pub(super) fn apply(&mut self, plan: Plan) {
        let (catalog, tables) = (&*self.catalog, self.model.tables());
        if let Some(kernel) = &mut self.kernel {
            for &(at, scope, rule) in &plan.rules {
                let target = Target::Address(at);
                match rule {
                    None if scope == Scope::Shared => {
                        self.recorder.on_forgotten(target, || kernel.tally(at, catalog));
                    }
                    // It may be refused or steered from with no failure of its own.
                    Some(rule) if rule.held_until.is_some() || rule.steer_to.is_some() => {
                        self.recorder.open(target, tables, clock::now());
                    }
                    _ => {}
                }
            }
            kernel.apply(&plan, catalog, tables, &mut self.journal);
        }
        for (id, published) in plan.endpoints {
            if let Some(endpoint) = catalog.endpoint(id) {
                endpoint.state.publish(published);
            }
        }
        plan.rotations.into_iter().for_each(|(id, rotation)| catalog.publish(id, rotation));
        plan.rechecks.into_iter().for_each(|(at, recheck)| self.rechecks.set(at, recheck));
        plan.dials
            .into_iter()
            .for_each(|(service, pod, all)| self.backend_dials.start(service, pod, all));
        for (at, fault) in plan.failed_handshakes {
            let sources = Sources::new(catalog, &self.kernel);
            self.traffic.on_trouble(Series::Address(at), 1, sources, clock::now());
            let owner = catalog.owner(tables.endpoints_at(at));
            catalog.stops_of(owner).failed_handshakes.count_fault(&fault);
            self.recorder.on_failure(Target::Address(at), &fault, tables, clock::now());
        }
        // An endpoint is as healthy as its healthiest address, so when one of them opens, it
        // matters whether the others can be tried at all.
        let mut siblings = Vec::new();
        for Transition { subject, to, .. } in &plan.transitions {
            if let (&Subject::Address(at, Scope::Shared), State::Open) = (subject, to.state) {
                let all = tables.endpoints_at(at).flat_map(|id| tables.addresses_of(id));
                siblings.extend(all.filter(|&&sibling| sibling != at));
            }
        }
        plan.transitions.into_iter().for_each(|transition| self.announce(transition));
        plan.steering.into_iter().for_each(|(at, scope, to)| self.announce_steering(at, scope, to));
        plan.targets.into_iter().for_each(|(at, scope, _)| self.announce_targets(at, scope));
        self.check_routes(siblings);
    }

    pub(super) fn check_routes(&mut self, addresses: Vec<SocketAddr>) {
        addresses.into_iter().for_each(|at| self.step(Fact::Routable(at, net::has_route(at))));
    }

    pub(super) fn configure(&mut self) {
        let Attachment { per_pod, interfaces, .. } = &self.condition.attachment;
        let layout = self.catalog.layout(*per_pod, !interfaces.is_empty());
        self.move_addresses(Fact::Configured(Box::new(layout)));
        self.apply_holds();
        self.renew_lease();
    }

    pub(super) fn holds_in_context(&mut self) -> (&mut HoldRecord, Context<'_>) {
        let Self { holds, catalog, model, directory, condition, .. } = self;
        let follows_fleet =
            condition.attachment.per_pod && catalog.config.kubernetes.holds.is_some();
        let (tables, now, wall) = (model.tables(), clock::now(), Timestamp::now());
        (holds, Context { catalog, tables, directory, follows_fleet, now, wall })
    }

    /// Brings the model in step with the holds.
    pub(super) fn apply_holds(&mut self) {
        let (holds, context) = self.holds_in_context();
        let effects = holds.reconcile(&context);
        self.carry_out(effects);
    }

    pub(super) fn expire_holds(&mut self, now: Time) {
        if self.holds.is_due(now, Timestamp::now()) {
            self.apply_holds();
        }
    }

    pub(super) fn carry_out(&mut self, Effects { facts, sentences }: Effects) {
        for fact in facts {
            // The hooks learn of a pause with their lease.
            let is_switch = matches!(fact, Fact::Paused(_));
            self.step(fact);
            if is_switch {
                self.renew_lease();
            }
        }
        self.announce_control(sentences);
    }

    pub(super) fn on_resolved(&mut self, host: String) {
        let endpoints = self.catalog.endpoints_named(&host);
        let answers = endpoints.map(|it| (it.id, it.connector.addresses())).collect();
        if self.catalog.config.kernel.never_refuse.names.iter().any(|it| it.name == host) {
            self.configure();
        } else {
            self.move_addresses(Fact::Resolved(answers));
        }
        let sources = Sources::new(&self.catalog, &self.kernel);
        for endpoint in self.catalog.endpoints_named(&host) {
            for &at in self.model.tables().addresses_of(endpoint.id) {
                self.traffic.on_listed(Series::Address(at), sources);
            }
        }
    }

    /// Takes a step after which an address may belong to another upstream.
    fn move_addresses(&mut self, fact: Fact) {
        self.step(fact);
        if let Some(kernel) = &mut self.kernel {
            kernel.reassign(&self.catalog, self.model.tables());
        }
    }

    pub(super) fn renew_lease(&mut self) {
        let config = &self.catalog.config;
        let settings = Settings {
            discover: config.kernel.discover || self.directory.opted_in() > 0,
            paused: self.model.tables().is_paused(),
            notes_programs: config.is_for_job,
            slow: config.defaults.slow_after(),
        };
        if let Some(kernel) = &mut self.kernel {
            kernel.renew_lease(settings, &mut self.journal);
        }
    }
}
