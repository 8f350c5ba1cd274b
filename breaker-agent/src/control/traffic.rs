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

#[derive(Default)]
struct Followed {
    /// The running totals at the last sample.
    totals: Option<Calls>,
    /// The hooks keep no count of failed handshakes.
    failed_handshakes: u64,
    troubled: Time,
}

impl Traffic {
    /// If there is no room for it, it takes the place of the one that has been well for longest.
    pub fn on_trouble(&mut self, series: Series, failed_handshakes: u64, now: Time) {
        if self.followed.len() >= MAX_FOLLOWED && !self.followed.contains_key(&series) {
            let calmest = self.followed.iter().min_by_key(|(_, it)| it.troubled);
            // In a wide outage they would only push each other out.
            match calmest.filter(|(_, it)| it.troubled == Time(0) || now.since(it.troubled) > SPAN)
            {
                Some((&calmest, _)) => self.followed.remove(&calmest),
                None => return,
            };
        }
        let followed = self.followed.entry(series).or_default();
        followed.failed_handshakes += failed_handshakes;
        followed.troubled = now;
    }

    pub fn sample(&mut self, catalog: &Catalog, tables: &Tables, maps: Option<&Maps>, now: Time) {
        let listed = catalog.endpoints().flat_map(|(listed, endpoint)| {
            let addresses = tables.addresses_of(endpoint.id).iter().copied().map(Series::Address);
            addresses.chain([Series::Upstream(listed.upstream.id), Series::Endpoint(endpoint.id)])
        });
        for series in listed.take(FOLLOWED_FROM_START) {
            if self.followed.len() < MAX_FOLLOWED {
                self.followed.entry(series).or_default();
            }
        }
        self.points.send_modify(|all| {
            all.retain(|series, points| {
                points.retain(|(at, _)| now.since(*at) <= SPAN);
                !points.is_empty() && self.followed.contains_key(series)
            });
            for (&series, followed) in &mut self.followed {
                let totals = totals(series, followed.failed_handshakes, catalog, maps);
                // The calls that an old circuit had before it was followed belong to no one time.
                let is_new = matches!(series, Series::Address(at) if tables.endpoints_at(at).next().is_none());
                let unseen = if is_new { [0; 4] } else { [totals[0], totals[1] - followed.failed_handshakes, totals[2], totals[3]] };
                let before = followed.totals.replace(totals).unwrap_or(unseen);
                let calls: Calls = std::array::from_fn(|it| totals[it].saturating_sub(before[it]));
                if calls != [0; 4] {
                    all.entry(series).or_default().push_back((now, calls));
                }
            }
        });
    }
}

fn totals(series: Series, failed_handshakes: u64, catalog: &Catalog, maps: Option<&Maps>) -> Calls {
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
