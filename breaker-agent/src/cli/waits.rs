//! `waits`: answers "why is my job stuck?" with a table of the connections that are waited on.

use std::time::Duration;

use anyhow::Result;

use super::{
    args::{Global, Output},
    client::Client,
    text::{self, Cell, DIM, DOUBTFUL},
};
use crate::{
    api::{Wait, Waits},
    english::named,
};

pub fn waits(global: &Global, output: Output) -> Result<()> {
    let waits: Waits = Client::new(global)?.get("/api/waits", &())?;
    Ok(text::print(&if output.json { text::json_line(&waits)? } else { render(&waits) })?)
}

/// The table, or a sentence if it would be empty.
pub fn render(Waits { waits, total }: &Waits) -> String {
    if waits.is_empty() {
        return "No guarded program has been waiting on a connection for 5 s or more.\n".into();
    }
    let heading = ["PID", "PROGRAM", "POD", "WAITING FOR", "SINCE", "STATE"];
    let table = text::table(heading, waits.iter().map(row).collect(), "");
    match total.saturating_sub(waits.len()) {
        0 => table,
        more => table + &text::line(&format!("and {more} more"), DIM),
    }
}

fn row(wait: &Wait) -> [Cell; 6] {
    let or_dash = |text: Option<String>| Cell::from(text.unwrap_or("-".into()));
    [
        or_dash(wait.pid.map(|pid| pid.to_string())),
        or_dash(wait.program.clone()),
        or_dash(wait.pod.clone()),
        named(wait.address, &wait.names).into(),
        format!("{} ago", text::duration(Duration::from_secs(wait.waited_ms / 1_000))).into(),
        Cell(wait.describe_state(), if wait.may_be_idle { DIM } else { DOUBTFUL }),
    ]
}
