//! `report`

use anyhow::Result;

use super::{
    args::{Global, Output},
    client::Client,
    text::{self, BAD, BOLD, Cell, DIM, DOUBTFUL, GOOD},
};
use crate::api::{Report, Safety, Verdict};

pub fn report(global: &Global, output: Output) -> Result<()> {
    let report: Report = Client::new(global)?.get("/api/report", &())?;
    Ok(text::print(&if output.json { text::json_line(&report)? } else { render(&report) })?)
}

fn render(Report { since, now, verdict, upstreams }: &Report) -> String {
    let headline = match verdict {
        Verdict::Enforcing => "Everything is enforced already, so there is nothing to judge.",
        Verdict::Safe => "It is safe to enforce: nothing that succeeded would have been stopped.",
        Verdict::Doubtful => {
            "Enforcing is probably safe, but look at the doubtful upstreams first."
        }
        Verdict::Unsafe => {
            "It is not safe to enforce: calls that succeeded would have been stopped."
        }
    };
    let span = format!("This covers the time since {since} ({}).", text::ago(since, now));
    let heading = ["UPSTREAM", "MODE", "WOULD STOP", "SUCCEEDED", "VERDICT", "WHY"];
    let table = text::table(heading, upstreams.iter().map(row).collect(), "");
    text::line(headline, BOLD) + &text::line(&span, DIM) + "\n" + &table
}

fn row(it: &Safety) -> [Cell; 6] {
    let verdict = match it.verdict {
        Verdict::Enforcing => "-".into(),
        Verdict::Safe => Cell("safe".into(), GOOD),
        Verdict::Doubtful => Cell("doubtful".into(), DOUBTFUL),
        Verdict::Unsafe => Cell("unsafe".into(), BAD),
    };
    let [mode, would_stop, succeeded] =
        [it.mode.to_string(), it.would_stop.to_string(), it.succeeded.to_string()].map(Cell::from);
    [Cell(it.name.clone(), BOLD), mode, would_stop, succeeded, verdict, it.summary.clone().into()]
}
