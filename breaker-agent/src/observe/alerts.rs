//! The bodies that the webhook posts: events with a text for a chat, or alerts for Alertmanager.
//!
//! Alertmanager wants to be told what is true now, again and again, and not what has changed. An
//! alert that is not renewed lapses, so those of an agent that has ended do not fire for ever.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    api::{Batch, Event, Outage, State},
    english::{count, named},
};

/// How often the alerts are sent again. Each lapses after three times this.
pub const RENEWAL: Duration = Duration::from_secs(60);
const MAX_ALERTS: usize = 1_000;
const MAX_LINES: usize = 20;

/// Alertmanager's alerts, by target.
pub type Alerts = BTreeMap<String, Value>;

/// Transitions, for a program of the user's own or a Slack-style webhook.
pub fn batch<'a>(agent: &'a str, started: &'a str, events: &'a [Event]) -> Batch<'a> {
    let line = |Event { target, names, caller, to, reason, .. }: &Event| {
        let target = named(target.as_deref().unwrap_or_default(), names);
        let whose = caller.describe().map_or(String::new(), |who| format!(" for {who}"));
        let state = match to {
            Some(State::Closed) => "is closed again",
            Some(State::HalfOpen) => "is half-open",
            _ => "is open",
        };
        plain(&format!("{agent}: the circuit of {target}{whose} {state}: {reason}"))
    };
    let mut lines: Vec<_> = events.iter().take(MAX_LINES).map(line).collect();
    let more = events.len().saturating_sub(MAX_LINES) as u64;
    lines.extend((more > 0).then(|| format!("and {}", count(more, "more change"))));
    let text = lines.join("\n");
    Batch { version: 1, agent, started, text, mrkdwn: false, unfurl_links: false, events }
}

/// An alert for each outage. Its labels stay the same for as long as the outage lasts.
pub fn firing(agent: &str, outages: &[Outage], now: Timestamp) -> Alerts {
    let alert = |Outage { name, target, circuit, effect, callers, .. }: &Outage| {
        let stopped = match callers.is_empty() {
            true => String::new(),
            false => format!(" Affected: {}.", callers.join(", ")),
        };
        let alert = json!({
            "labels": {
                "alertname": "BreakerUpstreamDown",
                "severity": "warning",
                "instance": plain(agent),
                "target": plain(target),
            },
            "annotations": {
                "summary": plain(&format!("{name} is down")),
                "description": plain(&format!("{}. {effect}{stopped}", circuit.reason)),
            },
            "startsAt": circuit.since,
            "endsAt": now + RENEWAL * 3,
        });
        (target.clone(), alert)
    };
    outages.iter().take(MAX_ALERTS).map(alert).collect()
}

/// The alerts that are `firing`, and the end of each that was `before` and is no longer.
pub fn update(firing: &Alerts, before: &Alerts, now: Timestamp) -> Vec<Value> {
    let over = before.iter().filter(|(target, _)| !firing.contains_key(*target));
    let resolved = over.map(|(_, alert)| {
        let mut alert = alert.clone();
        alert["endsAt"] = json!(now);
        alert
    });
    firing.values().cloned().chain(resolved).collect()
}

/// Tenants and jobs choose the names of hosts and processes, and the text may end up in a chat or
/// a mail. So it can hold no link, mention, tag or line of its own.
fn plain(text: &str) -> String {
    let harmless = text.replace('<', "\u{2039}").replace('>', "\u{203a}").replace('@', "@\u{200b}");
    harmless.replace(char::is_control, " ")
}
