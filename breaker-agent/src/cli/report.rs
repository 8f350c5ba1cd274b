//! `report`: says whether it is safe to enforce, with a row for each upstream, Service and host.

use std::time::Duration;

use anyhow::Result;

use super::{
    args::{Global, Output},
    client::Client,
    text::{self, BAD, BOLD, Cell, DIM, DOUBTFUL, GOOD},
};
use crate::{
    api::{Report, Safety, Verdict},
    english::rounded,
};

pub fn report(global: &Global, output: Output) -> Result<()> {
    let report: Report = Client::new(global)?.get("/api/report", &())?;
    Ok(text::print(&if output.json { text::json_line(&report)? } else { render(&report) })?)
}

/// The verdict, and a table with the worst rows first.
pub fn render(Report { since, now, summary, upstreams, .. }: &Report) -> String {
    let span = format!(
        "This goes back to {since} ({}). A row starts afresh when its settings change.",
        text::ago(since, now)
    );
    let mut rows: Vec<_> = upstreams.iter().collect();
    rows.sort_by_key(|row| std::cmp::Reverse(row.verdict));
    let heading = ["UPSTREAM", "MODE", "WOULD STOP", "SUCCEEDED", "SAVES", "VERDICT", "WHY"];
    let table = text::table(heading, rows.into_iter().map(row).collect(), "");
    text::line(summary, BOLD) + &text::line(&span, DIM) + "\n" + &table
}

fn row(row: &Safety) -> [Cell; 7] {
    let verdict = match row.verdict {
        Verdict::Enforcing => "-".into(),
        Verdict::Unknown => Cell("unknown".into(), DIM),
        Verdict::Safe => Cell("safe".into(), GOOD),
        Verdict::Doubtful => Cell("doubtful".into(), DOUBTFUL),
        Verdict::Unsafe => Cell("unsafe".into(), BAD),
    };
    [
        Cell(row.name.clone(), BOLD),
        row.mode.to_string().into(),
        row.would_stop.to_string().into(),
        row.succeeded.to_string().into(),
        rounded(Duration::from_millis(row.saved_ms)).into(),
        verdict,
        row.summary.clone().into(),
    ]
}
