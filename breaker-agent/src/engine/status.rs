//! The state of every circuit, as the API reports it.

use std::{net::SocketAddr, sync::atomic::Ordering::Relaxed, time::Duration};

use breaker_core::{AddressReport, Report, State as Phase, Time};

use super::{Engine, State, registry::Listed};
use crate::{api, clock::Moment};

/// For how long `/api/events?wait=true` waits.
const LONG_POLL: Duration = Duration::from_secs(25);

impl Engine {
    pub fn status(&self) -> api::Status {
        self.inspect(|state, now| {
            let moment = Moment::at(now);
            api::Status {
                enforcing: state.is_enforcing(),
                paused: state.breaker.is_paused(),
                version: env!("CARGO_PKG_VERSION").into(),
                now: moment.stamp_millis(now),
                started: moment.stamp(state.started),
                config_error: state.config_error.clone(),
                cgroup: state.attachment.cgroup.clone(),
                xdp: state.attachment.interfaces.clone(),
                pods: state.attachment.per_pod.then(|| state.pods.enrolled()),
                http_control: state.config.admin.token.is_some(),
                upstreams: state
                    .registry
                    .listed()
                    .map(|listed| state.upstream_status(listed, &moment))
                    .collect(),
                discovered: state
                    .breaker
                    .discovered()
                    .flat_map(|at| state.address_status(at, &moment))
                    .collect(),
            }
        })
    }

    pub async fn events(&self, query: &api::EventQuery) -> Vec<api::Event> {
        if query.wait {
            let mut newest = self.newest_event.subscribe();
            _ = tokio::time::timeout(LONG_POLL, newest.wait_for(|&id| id != query.after)).await;
        }
        self.update(|state, _| {
            // An id from the future is from before a restart.
            state.journal.after(if query.after > state.journal.newest() { 0 } else { query.after })
        })
    }

    pub fn recent_events(&self) -> Vec<api::Event> {
        self.update(|state, _| state.journal.after(0))
    }

    pub fn history(&self) -> Vec<api::Sample> {
        self.update(|state, now| {
            let moment = Moment::at(now);
            let sample = |&(at, stopped, would_stop): &(Time, u64, u64)| api::Sample {
                at: moment.stamp(at),
                stopped,
                would_stop,
            };
            state.ledger.samples.iter().map(sample).collect()
        })
    }

    /// Whether the hooks have seen a guarded process dial anything.
    pub fn saw_connect(&self) -> bool {
        self.update(|state, _| {
            state.maps.as_ref().is_some_and(|maps| maps.vitals().saw_connect != 0)
        })
    }
}

pub(super) fn circuit(report: &Report, moment: &Moment) -> api::Circuit {
    api::Circuit {
        state: report.state.into(),
        reason: report.reason.to_string(),
        since: moment.stamp(report.since),
        retry_in_ms: report.retry_at.map(|at| at.since(moment.now).as_millis() as u64),
        forced: report.forced,
    }
}

impl State {
    fn upstream_status(&self, listed: &Listed, moment: &Moment) -> api::Upstream {
        let mut active = vec![false; listed.endpoints.len()];
        listed
            .upstream
            .routing
            .load()
            .rotation
            .turns
            .iter()
            .for_each(|member| active[member.index] = true);
        let endpoints = listed.endpoints.iter().zip(&listed.config.endpoints).zip(active);
        let endpoints = endpoints.filter_map(|((endpoint, config), active)| {
            let addresses = self.breaker.addresses_of(endpoint.id).iter();
            Some(api::Endpoint {
                url: config.location.label.clone(),
                pool: if config.fallback { "fallback" } else { "default" }.into(),
                active,
                enabled: config.policy.enabled,
                circuit: circuit(&self.breaker.endpoint_report(endpoint.id, moment.now)?, moment),
                dns: self.registry.dns_problem(endpoint).map(String::from),
                addresses: addresses.flat_map(|&at| self.address_status(at, moment)).collect(),
            })
        });
        let proxy = &listed.upstream.stops.proxy;
        api::Upstream {
            name: listed.config.name.clone(),
            listen: listed.config.listen,
            rejected: proxy.stopped.load(Relaxed),
            would_reject: proxy.would_stop.load(Relaxed),
            endpoints: endpoints.collect(),
        }
    }

    fn address_status(
        &self,
        address: SocketAddr,
        moment: &Moment,
    ) -> impl Iterator<Item = api::Address> {
        self.breaker.address_reports(address).map(move |report| {
            // The hooks count for the address as a whole. `status TARGET` has each pod's share.
            let (refused, would_refuse) =
                if report.pod.is_none() { self.ledger.counts(address) } else { (0, 0) };
            api::Address {
                address,
                pod: report.pod.map(|pod| self.pods.name(pod)),
                circuit: circuit(&self.describe(&report, moment.now), moment),
                refusing: self.is_refusing(&report, moment.now),
                refused,
                would_refuse,
            }
        })
    }

    /// The circuit's own report, with its endpoints' reason if only they have it refused.
    pub(super) fn describe(&self, address: &AddressReport<'_>, now: Time) -> Report {
        let own = address.circuit.report(now);
        match address.held {
            Some(reason) if own.state != Phase::Open => Report {
                reason: format!("its endpoint is open: {reason}").into(),
                retry_at: address.gate.held_until.filter(|&until| until != Time::NEVER),
                ..own
            },
            _ => own,
        }
    }

    pub(super) fn is_refusing(&self, address: &AddressReport<'_>, now: Time) -> bool {
        self.maps.as_ref().is_some_and(|maps| !maps.lacks_rule(address.address, address.pod))
            && address.gate.enabled
            && !self.breaker.is_paused()
            && address.gate.is_shut(now)
    }
}
