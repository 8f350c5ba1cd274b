//! `events`

use anyhow::Result;

use super::{
    args::{Global, Output},
    client::Client,
    text::{self, BOLD, DIM, PLAIN, paint},
};
use crate::{
    api::{Event, EventQuery},
    english::named,
};

pub fn events(global: &Global, follow: bool, output: Output) -> Result<()> {
    let agent = Client::new(global)?;
    let mut query = EventQuery::default();
    loop {
        let events: Vec<Event> = agent.get("/api/events", &query)?;
        for event in &events {
            text::print(&if output.json { text::json_line(event)? } else { line(event) })?;
            query.after = event.id;
        }
        if !follow {
            return Ok(text::print(if events.is_empty() && !output.json {
                "No events yet.\n"
            } else {
                ""
            })?);
        }
        query.wait = true;
    }
}

pub fn line(event: &Event) -> String {
    let parts = [
        Some(paint(&event.at, DIM)),
        event.target.as_ref().map(|target| paint(&named(target, &event.names), BOLD)),
        event.caller.describe().map(|who| paint(&who, PLAIN)),
        event.from.zip(event.to).map(|(from, to)| {
            format!("{from} -> {}", paint(&to.to_string(), text::state_style(to)))
        }),
        Some(paint(&event.reason, PLAIN)),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("  ") + "\n"
}
