//! Each circuit's calls over the last quarter of an hour, for its timeline.
//!
//! Following ten thousand circuits would cost a system call for each in every sample. So the first
//! few are followed from the start, and any other from when it is first in trouble.

use std::{
    collections::{HashMap, VecDeque},
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use breaker_core::{Scope, Tables, Time};
use tokio::sync::watch;

use super::kernel::Kernel;
use crate::{
    bpf::Maps,
    routes::Catalog,
    snapshot::{Calls, Series},
};

const FOLLOWED_FROM_START: usize = 128;
const MAX_FOLLOWED: usize = 256;
const SPAN: Duration = Duration::from_secs(900);

#[derive(Default)]
pub struct Traffic {
    pub points: watch::Sender<HashMap<Series, VecDeque<(Time, Calls)>>>,
    followed: HashMap<Series, Followed>,
}

/// Where the running totals are.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    catalog: &'a Catalog,
    maps: Option<&'a Maps>,
}

struct Followed {
    /// The running totals at the last sample. Calls from before it was followed belong to no one time.
    totals: Calls,
    /// The hooks keep no count of failed handshakes.
    failed_handshakes: u64,
    troubled: Time,
}

impl<'a> Sources<'a> {
    pub fn new(catalog: &'a Catalog, kernel: &'a Option<Kernel>) -> Self {
        Self { catalog, maps: kernel.as_ref().map(|kernel| &kernel.maps) }
    }
}

impl Traffic {
    /// Follows a healthy circuit, if it is among the first.
    pub fn on_listed(&mut self, series: Series, sources: Sources) {
        if self.followed.len() < FOLLOWED_FROM_START {
            self.follow(series, sources);
        }
    }

    fn follow(&mut self, series: Series, sources: Sources) -> &mut Followed {
        self.followed.entry(series).or_insert_with(|| Followed {
            totals: totals(series, 0, sources),
            failed_handshakes: 0,
            troubled: Time(0),
        })
    }

    /// If there is no room for it, it takes the place of the one that has been well for longest.
    pub fn on_trouble(
        &mut self,
        series: Series,
        failed_handshakes: u64,
        sources: Sources,
        now: Time,
    ) {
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

    pub fn sample(&mut self, tables: &Tables, sources: Sources, now: Time) {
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

fn totals(series: Series, failed_handshakes: u64, Sources { catalog, maps }: Sources) -> Calls {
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
