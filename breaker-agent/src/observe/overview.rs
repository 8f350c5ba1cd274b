//! Cuts the status and the report down to what the dashboard shows.
//!
//! With 500 upstreams the whole status is most of a megabyte, which takes longer to send over a slow
//! link than it stays true. So the filter is applied here, and not in the browser.

use std::cmp::Reverse;

use super::{safety, status::status, waits::waits};
use crate::{
    api::{Address, Circuit, LeftOut, Overview, State, Status, Verdict},
    snapshot::Snapshot,
};

/// Of the outages, the report's rows and the waits.
const ITEMS_SHOWN: usize = 20;
/// Of the endpoints, and again of the discovered addresses.
const CIRCUITS_SHOWN: usize = 40;

/// `filter` is as the user has typed it.
pub fn overview(snapshot: &Snapshot, filter: &str, last_event: u64) -> Overview {
    let (mut status, mut report) = (status(snapshot), safety::report(snapshot));
    keep_matching(&mut status, &Filter(filter.trim().to_lowercase()));
    status.pods = None;
    status.holds.iter_mut().for_each(|held| held.hold.circuits.clear());
    let (mut room, mut circuits) = (CIRCUITS_SHOWN, cut(&mut status.discovered, CIRCUITS_SHOWN));
    for upstream in &mut status.upstreams {
        circuits += cut(&mut upstream.endpoints, room);
        room -= upstream.endpoints.len();
    }
    status.upstreams.retain(|upstream| !upstream.endpoints.is_empty());
    report.upstreams.retain(|row| row.verdict != Verdict::Enforcing);
    report.upstreams.sort_by_key(|row| Reverse((row.verdict, row.held > 0)));
    let left_out = LeftOut {
        down: cut(&mut status.down, ITEMS_SHOWN),
        circuits,
        report: cut(&mut report.upstreams, ITEMS_SHOWN),
    };
    Overview { status, report, waits: waits(snapshot, ITEMS_SHOWN), left_out, last_event }
}

/// Returns how many it has dropped.
fn cut<T>(items: &mut Vec<T>, most: usize) -> usize {
    items.drain(most.min(items.len())..).count()
}

/// Keeps all that is below a match, and all that is above one.
fn keep_matching(status: &mut Status, filter: &Filter) {
    status.discovered.retain(|address| filter.finds_address(address));
    for upstream in status.upstreams.iter_mut().filter(|it| !filter.finds_text(&it.name)) {
        upstream.endpoints.retain_mut(|endpoint| {
            let target = format!("{}:{}", upstream.name, endpoint.url);
            filter.finds_text(&target) || filter.finds_state(&endpoint.circuit, false) || {
                endpoint.addresses.retain(|address| filter.finds_address(address));
                !endpoint.addresses.is_empty()
            }
        });
    }
}

/// In lower case.
struct Filter(String);

impl Filter {
    fn finds_text(&self, text: &str) -> bool {
        text.to_lowercase().contains(&self.0)
    }

    fn finds_state(&self, Circuit { state, forced, .. }: &Circuit, is_stopped: bool) -> bool {
        match self.0.as_str() {
            "down" | "tripped" => *state != State::Closed || is_stopped,
            "open" => *state != State::Closed,
            "half-open" | "half_open" => *state == State::HalfOpen,
            "closed" => *state == State::Closed && !is_stopped,
            "forced" => *forced,
            _ => false,
        }
    }

    fn finds_address(&self, address: &Address) -> bool {
        let mut failed = address.backends.iter().flat_map(|backends| &backends.failed);
        let mut names = address.names.iter().chain(&address.caller.pod);
        self.finds_text(&address.address.to_string())
            || names.any(|name| self.finds_text(name))
            || self.finds_state(&address.circuit, address.refusing)
            || (address.refusing && self.0 == "refused")
            || failed.any(|backend| {
                self.finds_state(&backend.circuit, true)
                    || self.finds_text(&backend.address.to_string())
                    || backend.names.iter().any(|name| self.finds_text(name))
            })
    }
}
