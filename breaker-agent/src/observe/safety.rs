//! Whether it is safe to enforce: how much of what would have been stopped went on to succeed.

use std::sync::atomic::Ordering::Relaxed;

use crate::{
    api::{Mode, Report, Safety, Verdict},
    english::count,
    routes::{Listed, Stops},
    snapshot::Snapshot,
};

/// No upstream's name can begin with a parenthesis.
pub const DISCOVERED: &str = "(discovered)";
/// The first call after an outage succeeds while the circuit is still open, so a few always do.
const TOLERATED_PERCENT: u64 = 5;

pub fn report(snapshot: &Snapshot) -> Report {
    let Snapshot { moment, catalog, condition, .. } = snapshot;
    let listed = catalog.listed.iter().map(|it| of_upstream(snapshot, it));
    let upstreams: Vec<_> = listed.chain(of_unlisted(snapshot)).collect();
    Report {
        since: moment.stamp(condition.started),
        now: moment.stamp_millis(moment.now),
        verdict: upstreams.iter().map(|it| it.verdict).max().unwrap_or(Verdict::Safe),
        upstreams,
    }
}

pub fn of_upstream(snapshot: &Snapshot, listed: &Listed) -> Safety {
    let mode = snapshot.mode_of(listed.endpoints.iter().map(|it| it.policy.enabled));
    judge(&listed.config.name, mode, &listed.upstream.counters.stops)
}

pub fn of_unlisted(snapshot: &Snapshot) -> Option<Safety> {
    let config = &snapshot.catalog.config;
    (snapshot.kernel.is_some() && config.has_unlisted()).then(|| {
        judge(DISCOVERED, snapshot.mode_of([config.defaults.enabled]), &snapshot.catalog.discovered)
    })
}

fn judge(name: &str, mode: Mode, stops: &Stops) -> Safety {
    let (would_stop, succeeded) = (stops.total(|it| &it.would_stop), stops.total(|it| &it.wrongly));
    let (stopped, unseen) = (stops.total(|it| &it.stopped), stops.xdp.would_stop.load(Relaxed));
    let would = format!("{} would have been stopped", count(would_stop, "call"));
    let (verdict, summary) = match succeeded {
        _ if mode == Mode::Enforcing => (
            Verdict::Enforcing,
            format!("It is enforced, and has had {} stopped.", count(stopped, "call")),
        ),
        0 if would_stop == 0 => (Verdict::Safe, "Nothing would have been stopped.".into()),
        0 if unseen > 0 => {
            (Verdict::Doubtful, format!("{would}. XDP cannot see how {unseen} of them ended."))
        }
        0 => (Verdict::Safe, format!("{would}, and none of them succeeded.")),
        _ if succeeded * 100 <= would_stop * TOLERATED_PERCENT => (
            Verdict::Doubtful,
            format!(
                "{would}, and {succeeded} of them succeeded, as happens when an outage ends. `recheck` or a shorter `reset_timeout` finds that sooner."
            ),
        ),
        _ => (
            Verdict::Unsafe,
            format!(
                "{would}, and {succeeded} of them succeeded. Raise `failure_threshold`, or narrow `break_on`, before you enforce."
            ),
        ),
    };
    Safety { name: name.into(), mode, verdict, stopped, would_stop, succeeded, unseen, summary }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verdict_follows_the_share_that_went_on_to_succeed() {
        let verdict = |mode, would_stop, succeeded, by_xdp| {
            let stops = Stops::default();
            stops.connect.would_stop.store(would_stop, Relaxed);
            stops.connect.wrongly.store(succeeded, Relaxed);
            stops.xdp.would_stop.store(by_xdp, Relaxed);
            judge("npm", mode, &stops).verdict
        };
        assert_eq!(verdict(Mode::Observing, 0, 0, 0), Verdict::Safe);
        assert_eq!(verdict(Mode::Observing, 100, 0, 0), Verdict::Safe);
        assert_eq!(verdict(Mode::Observing, 100, 0, 1), Verdict::Doubtful);
        assert_eq!(verdict(Mode::Mixed, 100, 5, 0), Verdict::Doubtful);
        assert_eq!(verdict(Mode::Paused, 100, 6, 0), Verdict::Unsafe);
        assert_eq!(verdict(Mode::Enforcing, 100, 6, 0), Verdict::Enforcing);
    }
}
