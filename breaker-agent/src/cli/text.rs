//! Text for people: tables, colour and times.

use std::{
    io::{self, Write},
    time::Duration,
};

use anstyle::{AnsiColor, Style};
use serde::Serialize;

use crate::{
    api::{Backends, Caller, Circuit, Done, Hold, HoldInForce, Layer, State},
    english::{count, named},
    holds::describe,
};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

/// Colour is kept only for a terminal, and not under `NO_COLOR`.
pub fn print(text: &str) -> io::Result<()> {
    anstream::stdout().write_all(text.as_bytes())
}

pub fn json_line(value: &impl Serialize) -> anyhow::Result<String> {
    Ok(serde_json::to_string(value)? + "\n")
}

pub fn print_done(done: &Done, json: bool) -> anyhow::Result<()> {
    let notes = done.notes.iter().map(|note| line(note, DIM));
    let plain = line(&done.message, PLAIN) + &notes.collect::<String>();
    Ok(print(&if json { json_line(done)? } else { plain })?)
}

pub fn line(text: &str, style: Style) -> String {
    paint(text, style) + "\n"
}

/// Process names and upstreams' errors are other people's text, and must not steer the terminal.
pub fn paint(text: &str, style: Style) -> String {
    let text: String = text.chars().map(|c| if c.is_control() { '\u{fffd}' } else { c }).collect();
    format!("{style}{text}{style:#}")
}

pub struct Cell(pub String, pub Style);

impl<T: Into<String>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self(text.into(), PLAIN)
    }
}

pub fn state_style(state: State) -> Style {
    match state {
        State::Closed => GOOD,
        State::HalfOpen => DOUBTFUL,
        State::Open => BAD,
    }
}

pub fn state_cell(circuit: &Circuit) -> Cell {
    Cell(
        format!("{}{}", circuit.state, if circuit.forced { " (forced)" } else { "" }),
        state_style(circuit.state),
    )
}

/// A backend is avoided well before its circuit opens, if that ever does.
pub fn backend_state(circuit: &Circuit) -> Cell {
    if circuit.state != State::Open {
        Cell("failing".into(), DOUBTFUL)
    } else {
        state_cell(circuit)
    }
}

/// Aligns every column but the last, which may be long.
pub fn table<const N: usize>(heading: [&str; N], rows: Vec<[Cell; N]>, indent: &str) -> String {
    let rows: Vec<_> =
        std::iter::once(heading.map(|title| Cell(title.into(), DIM))).chain(rows).collect();
    let width = |cell: &Cell| cell.0.chars().count();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| width(&row[column])).max().unwrap_or(0));
    let line = |row: &[Cell; N]| {
        let filled = row.iter().rposition(|cell| !cell.0.is_empty()).unwrap_or(0);
        let padding = |column: usize| {
            if column < filled { widths[column] - width(&row[column]) + 2 } else { 0 }
        };
        let cells = row[..=filled]
            .iter()
            .enumerate()
            .map(|(column, cell)| paint(&cell.0, cell.1) + &" ".repeat(padding(column)));
        format!("{indent}{}\n", cells.collect::<String>())
    };
    rows.iter().map(line).collect()
}

pub fn duration(duration: Duration) -> String {
    humantime::format_duration(duration).to_string().replace(' ', "")
}

pub fn next_trial(circuit: &Circuit) -> String {
    match circuit.retry_in_ms {
        None => "-".into(),
        Some(0) => "now".into(),
        Some(millis) => format!("in {}", duration(Duration::from_secs(millis.div_ceil(1000)))),
    }
}

/// How long before `now` the time `then` was. Both are the agent's.
pub fn ago(then: &str, now: &str) -> String {
    let parse = |time| humantime::parse_rfc3339(time).ok();
    let elapsed = parse(now)
        .zip(parse(then))
        .and_then(|(now, then)| now.duration_since(then).ok())
        .unwrap_or_default();
    format!("{} ago", duration(Duration::from_secs(elapsed.as_secs())))
}

/// A line for each, with when it ends.
pub fn holds(holds: &[HoldInForce]) -> String {
    let sentence = |HoldInForce { hold, fleet, ends_in_ms }: &HoldInForce| {
        let Hold { since, until, .. } = hold;
        let ends = until.zip(*ends_in_ms).map_or(String::new(), |(until, millis)| {
            format!(
                ", ends in {} at {until:.0}",
                duration(Duration::from_secs(millis.div_ceil(1000)))
            )
        });
        let scope = if *fleet { "Hold on the fleet" } else { "Hold" };
        line(&format!("{scope}: {}; since {since:.0}{ends}", describe(hold)), DOUBTFUL)
    };
    holds.iter().map(sentence).collect()
}

/// Such as `1 of 3 backends failed; steering to 2`.
pub fn backends(Backends { total, steered_to, failed }: &Backends) -> String {
    let steering =
        if *steered_to > 0 { format!("; steering to {steered_to}") } else { String::new() };
    format!("{} of {} failed{steering}", failed.len(), count(*total as u64, "backend"))
}

/// Who was refused, steered or freed. It is empty if nobody was.
pub fn callers(callers: &[Caller], now: &str) -> String {
    if callers.is_empty() {
        return String::new();
    }
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    let row = |it: &Caller| {
        let command = match (it.layer, it.source) {
            (Layer::Xdp, Some(source)) => format!("{source} (XDP)"),
            (_, Some(source)) => format!("{source} (proxy)"),
            _ if it.command.is_empty() => "?".into(),
            _ => it.command.clone(),
        };
        [
            or_dash((it.pid != 0).then(|| match it.processes {
                0 | 1 => it.pid.to_string(),
                all => format!("{} +{}", it.pid, all - 1),
            })),
            command,
            or_dash(it.user.clone()),
            or_dash(it.address.map(|at| named(at, &it.names))),
            it.refused.to_string(),
            it.steered.to_string(),
            it.freed.to_string(),
            ago(&it.last, now),
            or_dash(it.caller.pod.clone().or(it.unit.clone()).or(it.cgroup.clone())),
        ]
        .map(Cell::from)
    };
    let heading = [
        "PID",
        "COMMAND",
        "USER",
        "ADDRESS",
        "REFUSED",
        "STEERED",
        "FREED",
        "LAST",
        "POD, UNIT OR CGROUP",
    ];
    "\nCallers:\n".to_owned() + &table(heading, callers.iter().map(row).collect(), "  ")
}
