//! `kubectl breaker report`: sums the agents' rows, and judges the sums as one agent judges its own.

use std::collections::BTreeMap;

use anyhow::Result;

use super::agents::Agents;
use crate::{
    api::{Callee, Report, Safety},
    cli::{args::Output, report, text},
};

pub async fn report(agents: &Agents, output: Output) -> Result<()> {
    let (mut rows, mut span) = (BTreeMap::<_, Safety>::new(), None::<(String, String)>);
    let add = |_, Report { since, now, upstreams, .. }| {
        let (earliest, latest) = span.take().unwrap_or((since.clone(), now.clone()));
        span = Some((earliest.min(since), latest.max(now)));
        for row in upstreams {
            rows.entry((row.kind, row.name.clone())).and_modify(|sum| sum.add(&row)).or_insert(row);
        }
    };
    agents.ask_all("/api/report", add).await?;
    // An agent that has met nothing yet sends an empty row in the place of those that others have.
    if rows.keys().any(|(kind, _)| matches!(kind, Callee::Service | Callee::Host)) {
        rows.retain(|_, row| {
            row.kind != Callee::Others || row.calls + row.stopped + row.would_stop > 0
        });
    }
    let (since, now) = span.unwrap_or_default();
    let sum = Report::of(since, now, rows.into_values().collect());
    Ok(text::print(&if output.json { text::json_line(&sum)? } else { report::render(&sum) })?)
}
