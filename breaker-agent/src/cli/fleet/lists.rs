//! `kubectl breaker events` and `waits`: every agent's list, as one.
//!
//! Each is cut to its bound as the answers arrive, so a large fleet takes no more memory.

use std::{cmp::Reverse, collections::HashMap, time::Duration};

use anyhow::Result;

use super::agents::Agents;
use crate::{
    api::{Event, FleetWaits, OnNode, Waits},
    cli::{
        args::Output,
        events,
        text::{self, DIM},
        waits,
    },
};

/// The latest events that one round shows, and the longest waits.
const SHOWN: usize = 1_000;
/// With `--follow`, the agents are asked again after this long.
const ROUND: Duration = Duration::from_secs(2);

pub async fn events(agents: &Agents, follow: bool, output: Output) -> Result<()> {
    // An agent that restarts numbers its events anew, so the time comes first.
    let mut seen = HashMap::<String, (String, u64)>::new();
    loop {
        let mut all = Vec::new();
        let add = |node: String, events: Vec<Event>| {
            let place = |event: &Event| (event.at.clone(), event.id);
            let last = seen.entry(node.clone()).or_default();
            let new: Vec<_> = events.into_iter().filter(|event| place(event) > *last).collect();
            new.last().into_iter().for_each(|event| *last = place(event));
            all.extend(new.into_iter().map(|item| OnNode { node: node.clone(), item }));
            all.sort_by(|a, b| a.item.at.cmp(&b.item.at));
            all.drain(..all.len().saturating_sub(SHOWN));
        };
        agents.ask_all("/api/events", add).await?;
        for event in &all {
            let line =
                || format!("{}  {}", text::paint(&event.node, DIM), events::line(&event.item));
            text::print(&if output.json { text::json_line(event)? } else { line() })?;
        }
        if !follow {
            return Ok(text::print(if all.is_empty() && !output.json {
                "No events yet.\n"
            } else {
                ""
            })?);
        }
        tokio::time::sleep(ROUND).await;
    }
}

pub async fn waits(agents: &Agents, output: Output) -> Result<()> {
    let mut all = FleetWaits::default();
    let add = |node: String, Waits { waits, total }| {
        all.total += total;
        all.waits.extend(waits.into_iter().map(|item| OnNode { node: node.clone(), item }));
        all.waits.sort_by_key(|wait| (wait.item.may_be_idle, Reverse(wait.item.waited_ms)));
        all.waits.truncate(SHOWN);
    };
    agents.ask_all("/api/waits", add).await?;
    if output.json {
        return Ok(text::print(&text::json_line(&all)?)?);
    }
    let waits = all.waits.into_iter().map(|wait| wait.item).collect();
    Ok(text::print(&waits::render(&Waits { waits, total: all.total }))?)
}
