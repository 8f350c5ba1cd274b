//! `status TARGET`

use super::text::{self, BAD, BOLD, Cell, DIM, PLAIN, ago, paint};
use crate::{
    api::{Explained, Explanation, Mode, Outage, Policy, State},
    english::{count, named},
};

pub fn render(explanation: &Explanation) -> String {
    let Explanation { target, since, now, refused, rejected, would_stop, .. } = explanation;
    let verdict = match (refused, rejected) {
        (0, 0) => format!("This agent has refused nothing to {target} since {since}."),
        (_, 0) => {
            format!("The kernel has refused {refused} connection(s) to {target} since {since}.")
        }
        (0, _) => {
            format!("The proxy has rejected {rejected} request(s) for {target} since {since}.")
        }
        _ => format!(
            "The kernel has refused {refused} connection(s) to {target}, and the proxy {rejected} request(s), since {since}."
        ),
    };
    let mut page = paint(&verdict, BOLD) + "\n";
    if explanation.steered > 0 {
        page +=
            &format!("It has steered {} elsewhere.\n", count(explanation.steered, "connection"));
    }
    if explanation.freed > 0 {
        page += &format!("It has freed {}.\n", count(explanation.freed, "waiting connection"));
    }
    if matches!(explanation.mode, Mode::Observing | Mode::Paused) {
        page += &format!(
            "Enforcement is off. With it on, {would_stop} more would have been stopped.\n"
        );
    }
    if explanation.mode == Mode::Unguarded {
        page += "The hooks are off, so no connection is refused now.\n";
    }
    if explanation.mode == Mode::Mixed {
        page +=
            &format!("It is only partly enforced, or {would_stop} more would have been stopped.\n");
    }
    page.extend(explanation.notes.iter().map(|note| text::line(note, PLAIN)));
    for Outage { name, effect, circuit, .. } in &explanation.down {
        let began = ago(&circuit.since, now);
        page += &text::line(&format!("{name} went down {began}. {effect}"), PLAIN);
    }
    page += &text::holds(&explanation.holds);
    page.extend(explanation.circuits.iter().map(|circuit| render_circuit(circuit, now)));
    page += &text::callers(&explanation.callers, now);
    page.extend(explanation.policies.iter().map(render_policy));
    page
}

/// Only the keys that somebody has set, since `check` and the dashboard show them all.
fn render_policy(Policy { targets, settings }: &Policy) -> String {
    let set = settings.iter().filter(|it| it.origin != "default");
    let rows: Vec<_> = set
        .map(|it| [it.key.clone(), it.value.to_string(), it.origin.clone()].map(Cell::from))
        .collect();
    let others =
        if targets.len() > 1 { format!(" and {} more", targets.len() - 1) } else { String::new() };
    match targets.first().filter(|_| !rows.is_empty()) {
        Some(first) => {
            let title = text::line(
                &format!("Policy of {first}{others}, where it is not the default:"),
                PLAIN,
            );
            format!("\n{title}{}", text::table(["KEY", "VALUE", "FROM"], rows, "  "))
        }
        None => String::new(),
    }
}

fn render_circuit(explained: &Explained, now: &str) -> String {
    let circuit = &explained.circuit;
    let Cell(state, style) = text::state_cell(circuit);
    let who = explained.caller.describe().map_or(String::new(), |who| format!(" for {who}"));
    let refusing =
        if explained.refusing { paint(", and the kernel refuses it", BAD) } else { String::new() };
    let mut lines = format!(
        "\n{} is {}{refusing}\n",
        paint(&format!("{}{who}", named(&explained.target, &explained.names)), BOLD),
        paint(&state, style)
    );
    let mut field = |name: &str, value: String| {
        lines += &format!("  {} {}\n", paint(&format!("{name:<11}"), DIM), paint(&value, PLAIN))
    };
    if !circuit.reason.is_empty() {
        field("why", circuit.reason.clone());
    }
    if let Some(other) = explained.steered_to {
        field("steered to", other.to_string());
    }
    if let Some(backends) = &explained.backends {
        field("backends", text::backends(backends));
        for it in &backends.failed {
            field(
                "",
                format!(
                    "{} is {}: {}",
                    named(it.address, &it.names),
                    it.circuit.state,
                    it.circuit.reason
                ),
            );
        }
    }
    if explained.names.len() > 1 {
        field("names", explained.names.join(", "));
    }
    // A circuit that has never changed has only the time at which it was made.
    if !circuit.reason.is_empty() {
        field("since", format!("{} ({})", circuit.since, ago(&circuit.since, now)));
    }
    if circuit.retry_in_ms.is_some() {
        field(if circuit.forced { "ends" } else { "next trial" }, text::next_trial(circuit));
    } else if circuit.state == State::Open {
        field("ends", "with `reset`".into());
    }
    for (index, outcome) in explained.outcomes.iter().rev().enumerate() {
        field(
            if index == 0 { "outcomes" } else { "" },
            format!("{:<10} {}", ago(&outcome.at, now), outcome.what),
        );
    }
    lines
}
