//! What `exec` says when its job has ended.

use std::collections::BTreeMap;

use crate::{
    agent::Agent,
    api,
    english::{count, named},
    observe,
};

const MAX_LINES: usize = 10;

pub async fn summary(agent: &Agent) -> Vec<String> {
    let snapshot = agent.snapshot().await;
    let hooks_saw_one = snapshot.kernel.as_ref().is_some_and(|it| it.vitals.saw_connect != 0);
    if !hooks_saw_one && !agent.proxy_saw_connection() {
        return vec!["saw no TCP connection from the command; work that it hands to a daemon, such as dockerd, is not guarded".into()];
    }
    let (status, events) = (observe::status(&snapshot), agent.recent_events());
    // By now the circuit may have closed again, so the reason is that of its last opening.
    let why = |target: &str, circuit: &api::Circuit| {
        let opening = events.iter().rfind(|event| {
            event.to == Some(api::State::Open) && event.target.as_deref() == Some(target)
        });
        opening.map_or(&circuit.reason, |event| &event.reason).clone()
    };
    let mut lines = Vec::new();
    let mut listed = BTreeMap::new();
    for upstream in &status.upstreams {
        let (name, endpoint) = (&upstream.name, &upstream.endpoints[0]);
        if upstream.rejected > 0 {
            let why = why(&format!("{name}:{}", endpoint.url), &endpoint.circuit);
            lines.push(format!(
                "rejected {} for {name}: {why}",
                count(upstream.rejected, "request")
            ));
        }
        for address in upstream.endpoints.iter().flat_map(|endpoint| &endpoint.addresses) {
            listed.entry(address.address).or_insert((address, format!(" ({name})")));
        }
    }
    let discovered = status.discovered.iter().map(|address| (address, String::new()));
    let mut first_refused = None;
    for (address, upstream) in listed.into_values().chain(discovered) {
        let (at, name) = (address.address, named(address.address, &address.names));
        let done =
            [("refused", address.refused), ("freed", address.freed), ("steered", address.steered)];
        for (verb, times) in done.into_iter().filter(|&(_, times)| times > 0) {
            let why = why(&at.to_string(), &address.circuit);
            lines.push(format!("{verb} {} to {name}{upstream}: {why}", count(times, "connection")));
            first_refused.get_or_insert(at);
        }
    }
    if lines.len() > MAX_LINES {
        let more = lines.split_off(MAX_LINES).len();
        lines.push(format!("and {more} more"));
    }
    lines.extend(first_refused.map(|at| {
        format!("if the job is meant to time out there, as a test may be, add --never-refuse {at}")
    }));
    lines
}
