//! `status TARGET`

use std::collections::BTreeMap;

use super::text::{self, BAD, BOLD, Cell, DIM, PLAIN, ago, paint};
use crate::{
    api::{Backend, Explained, Explanation, Mode, Outage, Policy, State},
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
    let mut page = failing_backends(explanation) + &paint(&verdict, BOLD) + "\n";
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
    // Of the pods that have found the same of an address, the first stands for all.
    let mut alike = BTreeMap::<_, u64>::new();
    let finding = |it: &Explained| {
        let failed = it.backends.iter().flat_map(|it| &it.failed).map(|it| it.address);
        it.caller
            .pod
            .as_ref()
            .map(|_| (it.target.clone(), it.circuit.state as u8, Vec::from_iter(failed)))
    };
    explanation
        .circuits
        .iter()
        .filter_map(finding)
        .for_each(|key| *alike.entry(key).or_default() += 1);
    // Where a backend is the answer, a closed circuit that has nothing to say of one is left out.
    let has_backends = explanation.circuits.iter().any(|it| it.backends.is_some());
    let is_telling = |it: &&Explained| {
        !has_backends
            || it.backends.is_some()
            || it.circuit.state != State::Closed
            || it.circuit.forced
    };
    for circuit in explanation.circuits.iter().filter(is_telling) {
        if let Some(all) = finding(circuit).map_or(Some(1), |key| alike.remove(&key)) {
            page += &render_circuit(circuit, all - 1, now);
        }
    }
    page += &text::callers(&explanation.callers, now);
    page.extend(explanation.policies.iter().map(render_policy));
    page
}

/// A line for each backend that pods avoid, which is what most who ask about a Service want to know.
fn failing_backends(Explanation { circuits, now, .. }: &Explanation) -> String {
    let mut pods = BTreeMap::new();
    for backend in circuits.iter().flat_map(|it| &it.backends).flat_map(|it| &it.failed) {
        pods.entry(backend.address).or_insert((backend, 0)).1 += 1;
    }
    let sentence = |(backend, pods): (&Backend, u64)| {
        let (name, since) =
            (named(backend.address, &backend.names), ago(&backend.circuit.since, now));
        let (pods, why) = (count(pods, "pod"), &backend.circuit.reason);
        text::line(&format!("The backend {name} is failing for {pods}, since {since}: {why}."), BAD)
    };
    pods.into_values().map(sentence).collect()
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

fn render_circuit(explained: &Explained, others: u64, now: &str) -> String {
    let circuit = &explained.circuit;
    let Cell(state, style) = text::state_cell(circuit);
    let mut who = explained.caller.describe().map_or(String::new(), |who| format!(" for {who}"));
    who.extend((others > 0).then(|| format!(" and {}", count(others, "other pod"))));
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
                    text::backend_state(&it.circuit).0,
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
