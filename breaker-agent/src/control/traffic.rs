//! Each circuit's calls over the last quarter of an hour, for its timeline.
//!
//! Following ten thousand circuits would cost a system call for each in every sample. So the first
//! few are followed from the start, and any other from when it is first in trouble.

use std::{
    collections::{HashMap, VecDeque},
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use breaker_core::{Plan, Scope, Subject, Tables, Time};
use tokio::sync::watch;

use super::counts::Totals;
use crate::snapshot::{Calls, Series};

const FOLLOWED_FROM_START: usize = 128;
const MAX_FOLLOWED: usize = 256;
const SPAN: Duration = Duration::from_secs(900);

#[derive(Default)]
pub struct Traffic {
    pub points: watch::Sender<HashMap<Series, VecDeque<(Time, Calls)>>>,
    followed: HashMap<Series, Followed>,
}

struct Followed {
    /// The running totals at the last sample. Calls from before it was followed belong to no one time.
    totals: Calls,
    /// The hooks keep no count of failed handshakes.
    failed_handshakes: u64,
    troubled: Time,
}

impl Traffic {
    /// Follows a healthy circuit, if it is among the first.
    pub fn on_listed(&mut self, series: Series, sources: Totals) {
        if self.followed.len() < FOLLOWED_FROM_START {
            self.follow(series, sources);
        }
    }

    fn follow(&mut self, series: Series, sources: Totals) -> &mut Followed {
        self.followed.entry(series).or_insert_with(|| Followed {
            totals: totals(series, 0, sources),
            failed_handshakes: 0,
            troubled: Time(0),
        })
    }

    /// Follows each circuit that the plan shows to be in trouble.
    pub fn apply(&mut self, plan: &Plan, sources: Totals, now: Time) {
        for &(at, _) in &plan.failed_handshakes {
            self.on_trouble(Series::Address(at), 1, sources, now);
        }
        for transition in &plan.transitions {
            let series = match transition.subject {
                Subject::Address(at, _) => vec![Series::Address(at)],
                Subject::Endpoint(id) => {
                    let upstream =
                        sources.catalog.endpoint(id).map(|endpoint| endpoint.upstream_id);
                    upstream
                        .map(Series::Upstream)
                        .into_iter()
                        .chain([Series::Endpoint(id)])
                        .collect()
                }
            };
            series.into_iter().for_each(|series| self.on_trouble(series, 0, sources, now));
        }
    }

    /// If there is no room for it, it takes the place of the one that has been well for longest.
    fn on_trouble(&mut self, series: Series, failed_handshakes: u64, sources: Totals, now: Time) {
        if self.followed.len() >= MAX_FOLLOWED && !self.followed.contains_key(&series) {
            let calmest = self.followed.iter().min_by_key(|(_, it)| it.troubled);
            // In a wide outage they would only push each other out.
            match calmest.filter(|(_, it)| it.troubled == Time(0) || now.since(it.troubled) > SPAN)
            {
                Some((&calmest, _)) => self.followed.remove(&calmest),
                None => return,
            };
        }
        let followed = self.follow(series, sources);
        followed.failed_handshakes += failed_handshakes;
        followed.troubled = now;
    }

    pub fn sample(&mut self, tables: &Tables, sources: Totals, now: Time) {
        let listed = sources.catalog.endpoints().flat_map(|(listed, endpoint)| {
            let addresses = tables.addresses_of(endpoint.id).iter().copied().map(Series::Address);
            addresses.chain([Series::Upstream(listed.upstream.id), Series::Endpoint(endpoint.id)])
        });
        for series in listed.take(FOLLOWED_FROM_START) {
            if self.followed.len() < MAX_FOLLOWED {
                self.follow(series, sources);
            }
        }
        self.points.send_modify(|all| {
            all.retain(|series, points| {
                points.retain(|(at, _)| now.since(*at) <= SPAN);
                !points.is_empty() && self.followed.contains_key(series)
            });
            for (&series, followed) in &mut self.followed {
                let totals = totals(series, followed.failed_handshakes, sources);
                let before = std::mem::replace(&mut followed.totals, totals);
                let calls: Calls = std::array::from_fn(|it| totals[it].saturating_sub(before[it]));
                if calls != [0; 4] {
                    all.entry(series).or_default().push_back((now, calls));
                }
            }
        });
    }
}

fn totals(series: Series, failed_handshakes: u64, Totals { catalog, maps }: Totals) -> Calls {
    let totals = match series {
        Series::Upstream(id) => catalog.upstream(id).map(|listed| {
            let proxy = &listed.upstream.counters.stops.proxy;
            [0, 0, proxy.stopped.load(Relaxed), proxy.would_stop.load(Relaxed)]
        }),
        Series::Endpoint(id) => catalog.endpoint(id).map(|endpoint| {
            let (succeeded, failed) = endpoint.state.outcomes.totals();
            [succeeded, failed, 0, 0]
        }),
        Series::Address(at) => {
            let it = maps.map(|maps| maps.counters(at, Scope::Shared)).unwrap_or_default();
            let (stopped, would_stop) =
                (it.refused + it.xdp_reset, it.would_refuse + it.xdp_would_reset);
            Some([it.successes, failed_handshakes, stopped, would_stop])
        }
    };
    totals.unwrap_or_default()
}
