//! Answers "why was this refused?".

use std::{collections::BTreeMap, ffi::CStr, sync::atomic::Ordering::Relaxed};

use breaker_common::EVERYONE;
use breaker_core::{Circuit, PodId};

use super::{ControlError, Engine, State, status::circuit, target::Selection};
use crate::{api, clock::Moment};

const CALLERS_SHOWN: usize = 50;

impl Engine {
    pub fn explain(&self, target: &str) -> Result<api::Explanation, ControlError> {
        self.inspect(|state, now| Ok(state.explain(&state.select(target)?, &Moment::at(now))))
    }
}

impl State {
    fn explain(&self, selection: &Selection<'_>, moment: &Moment) -> api::Explanation {
        let now = moment.now;
        let addresses = self.addresses_in(selection);
        let behind_address =
            selection.address.into_iter().flat_map(|at| self.breaker.endpoints_at(at));
        let endpoints =
            selection.endpoints.iter().map(|(_, endpoint)| endpoint.id).chain(behind_address);
        let mut circuits: Vec<_> = endpoints
            .filter_map(|id| {
                Some(api::Explained {
                    target: self.registry.endpoint(id)?.target.clone(),
                    pod: None,
                    circuit: circuit(&self.breaker.endpoint_report(id, now)?, moment),
                    refusing: false,
                    outcomes: outcomes(self.breaker.endpoint_circuit_of(id)?, moment),
                })
            })
            .collect();
        let (mut refused, mut would_stop) = (0, 0);
        for &address in &addresses {
            let counts = self.ledger.counts(address);
            (refused, would_stop) = (refused + counts.0, would_stop + counts.1);
            circuits.extend(self.breaker.address_reports(address).map(|report| api::Explained {
                target: address.to_string(),
                pod: report.pod.map(|pod| self.pods.name(pod)),
                circuit: circuit(&self.describe(&report, now), moment),
                refusing: self.is_refusing(&report, now),
                outcomes: outcomes(report.circuit, moment),
            }));
        }
        let proxies: BTreeMap<_, _> = selection
            .endpoints
            .iter()
            .map(|(listed, _)| (&listed.config.name, &listed.upstream.stops.proxy))
            .collect();
        api::Explanation {
            target: selection.name.clone(),
            enforcing: self.is_enforcing(),
            now: moment.stamp_millis(now),
            since: moment.stamp(if refused > 0 {
                self.started
            } else {
                self.ledger.complete_since
            }),
            refused,
            rejected: proxies.values().map(|proxy| proxy.stopped.load(Relaxed)).sum(),
            would_stop: would_stop
                + proxies.values().map(|proxy| proxy.would_stop.load(Relaxed)).sum::<u64>(),
            circuits,
            callers: self.callers(|address| addresses.contains(address), moment),
        }
    }

    /// The latest first.
    fn callers(
        &self,
        wanted: impl Fn(&std::net::SocketAddr) -> bool,
        moment: &Moment,
    ) -> Vec<api::Caller> {
        let mut callers = self.maps.as_ref().map(|maps| maps.callers()).unwrap_or_default();
        callers.retain(|(caller, _)| wanted(&caller.key.address()));
        callers.sort_by_key(|(_, record)| std::cmp::Reverse(record.last));
        let shown = callers.iter().take(CALLERS_SHOWN).map(|(caller, record)| api::Caller {
            pid: caller.pid,
            command: CStr::from_bytes_until_nul(&record.command)
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
            pod: (caller.key.scope != EVERYONE).then(|| self.pods.name(PodId(caller.key.scope))),
            address: caller.key.address(),
            refused: record.refusals,
            last: moment.stamp(breaker_core::Time(record.last)),
        });
        shown.collect()
    }
}

fn outcomes(circuit: &Circuit, moment: &Moment) -> Vec<api::Outcome> {
    circuit
        .history()
        .map(|sample| api::Outcome {
            at: moment.stamp_millis(sample.at),
            what: sample.what.clone(),
        })
        .collect()
}
