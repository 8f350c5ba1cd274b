//! `status TARGET`

use super::text::{self, BAD, BOLD, Cell, DIM, PLAIN, ago, paint};
use crate::{
    api::{Caller, Explained, Explanation, State},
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
    if !explanation.enforcing {
        page += &format!(
            "Enforcement is off. With it on, {would_stop} more would have been stopped.\n"
        );
    }
    page.extend(explanation.circuits.iter().map(|circuit| render_circuit(circuit, now)));
    if !explanation.callers.is_empty() {
        let rows = explanation.callers.iter().map(|caller| caller_row(caller, now)).collect();
        page += "\nRefused processes:\n";
        page += &text::table(["PID", "COMMAND", "ADDRESS", "TIMES", "LAST", "POD"], rows, "  ");
    }
    page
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
    if explained.names.len() > 1 {
        field("names", explained.names.join(", "));
    }
    field("since", format!("{} ({})", circuit.since, ago(&circuit.since, now)));
    if circuit.retry_in_ms.is_some() {
        field(if circuit.forced { "ends" } else { "next trial" }, text::next_trial(circuit));
    } else if circuit.state == State::Open {
        field("ends", "with `reset`, or with the agent".into());
    }
    for (index, outcome) in explained.outcomes.iter().rev().enumerate() {
        field(
            if index == 0 { "outcomes" } else { "" },
            format!("{:<10} {}", ago(&outcome.at, now), outcome.what),
        );
    }
    lines
}

fn caller_row(caller: &Caller, now: &str) -> [Cell; 6] {
    let pod = caller.caller.pod.clone().unwrap_or("-".into());
    [
        caller.pid.to_string(),
        if caller.command.is_empty() { "?".into() } else { caller.command.clone() },
        caller.address.to_string(),
        caller.refused.to_string(),
        ago(&caller.last, now),
        pod,
    ]
    .map(Cell::from)
}
