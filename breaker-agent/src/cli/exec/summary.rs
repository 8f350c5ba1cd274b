//! Tells a job's report: on standard error, and in the files of `--report`.

use std::{ffi::OsString, fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::{
    api::{FailedUpstream, JobReport},
    english::count,
};

const MAX_LINES: usize = 10;
const MAX_ROWS: usize = 100;
/// These hand their work to a daemon.
const DAEMON_CLIENTS: [&str; 4] = ["docker", "docker-compose", "buildctl", "nerdctl"];

/// It has nothing to say if all was well, or if the job passed despite a few failures.
pub fn lines(report: &JobReport, command: &[OsString]) -> Vec<String> {
    let told = report.upstreams.iter().filter(|it| it.is_outage() || report.exit_code != 0);
    let mut lines: Vec<_> = told.map(line).collect();
    if lines.len() > MAX_LINES {
        let more = lines.split_off(MAX_LINES).len();
        lines.push(format!("and {more} more"));
    }
    let stopped = report.upstreams.iter().find(|it| it.refused + it.freed + it.steered > 0);
    lines.extend(stopped.and_then(|it| it.addresses.first()).map(|at| {
        format!("if the job is meant to time out there, as a test may be, add --never-refuse {at}")
    }));
    let mut words =
        command.iter().filter_map(|it| it.to_str()).flat_map(|it| it.split([' ', '/', '\n', ';']));
    if report.guarded && !report.saw_connection && words.any(|it| DAEMON_CLIENTS.contains(&it)) {
        lines.push("saw no TCP connection from the command; to guard the work that it hands to a daemon, add --whole-cgroup --cgroup /sys/fs/cgroup/system.slice".into());
    }
    lines
}

fn line(upstream: &FailedUpstream) -> String {
    let FailedUpstream { name, cause, first_failure, .. } = upstream;
    let places = places(upstream);
    let places = if places == *name { String::new() } else { format!(" ({places})") };
    let parts = [
        Some(format!("{name}{places} failed at {}: {cause}", clock(first_failure))),
        Some(effects(upstream)).filter(|it| !it.is_empty()),
        Some(callers(upstream)).filter(|it| !it.is_empty()).map(|it| format!("called by {it}")),
        upstream.recovered.as_deref().map(|at| format!("back at {}", clock(at))),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ").replace(char::is_control, "?")
}

/// With no report, the files are emptied.
pub fn write(files: &[PathBuf], report: Option<&JobReport>) -> Result<()> {
    files.iter().try_for_each(|file| {
        let text = match report {
            None => String::new(),
            Some(it) if file.extension().is_some_and(|it| it.eq_ignore_ascii_case("md")) => {
                markdown(it)
            }
            Some(it) => serde_json::to_string_pretty(it)? + "\n",
        };
        fs::write(file, text).with_context(|| format!("cannot write the report {}", file.display()))
    })
}

fn markdown(report: &JobReport) -> String {
    let mut page = String::from("### breaker-agent\n\n");
    if let Some(problem) = &report.problem {
        page += &format!("**The job was not guarded:** {}\n\n", verbatim(problem));
    }
    if report.upstreams.is_empty() {
        return page
            + if report.guarded { "No upstream failed.\n" } else { "No failure was seen.\n" };
    }
    page += &format!("**{} failed.**\n\n", count(report.upstreams.len() as u64, "upstream"));
    page += "| Upstream | Where | When (UTC) | Why | Called by | What was done |\n|---|---|---|---|---|---|\n";
    let mut notes = Vec::new();
    for it in report.upstreams.iter().take(MAX_ROWS) {
        let end =
            it.recovered.as_deref().map_or(String::new(), |at| format!(", back at {}", clock(at)));
        let when = clock(&it.first_failure).to_owned() + &end;
        let [name, places, cause, callers] =
            [&it.name, &places(it), &it.cause, &callers(it)].map(|text| cell(text, &mut notes));
        page += &format!("| {} |\n", [name, places, when, cause, callers, effects(it)].join(" | "));
    }
    page.extend(notes);
    if report.truncated || report.upstreams.len() > MAX_ROWS {
        page += "\nMore failed than are listed here.\n";
    }
    page
}

/// Keeps `text` from being read as Markdown, since a job chooses the names of its processes and of
/// the hosts that it looks up. Backslashes would do that too, but a runner masks only exact copies
/// of a secret, and a code span leaves every character as it is.
fn verbatim(text: &str) -> String {
    let text = text.replace(char::is_control, "?");
    let is_inert = |c: char| c.is_alphanumeric() || " .,:;-()'".contains(c);
    // GitHub makes a link of `www.`, and an emoji of a word between colons.
    if text.chars().all(is_inert) && !text.contains("www.") && text.matches(':').count() < 2 {
        return text;
    }
    let fence = "`".repeat(text.split(|c| c != '`').map(str::len).max().unwrap_or(0) + 1);
    let padding = if fence.len() > 1 { " " } else { "" };
    format!("{fence}{padding}{text}{padding}{fence}")
}

/// A `|` ends a cell even inside a code span, so such a text goes among the `notes` below the table.
fn cell(text: &str, notes: &mut Vec<String>) -> String {
    if !text.contains('|') {
        return verbatim(text);
    }
    notes.push(format!("\nNote {}: {}\n", notes.len() + 1, verbatim(text)));
    format!("see note {}", notes.len())
}

/// The time of day, from RFC 3339.
fn clock(stamp: &str) -> &str {
    stamp.get(11..19).unwrap_or(stamp)
}

fn places(upstream: &FailedUpstream) -> String {
    let addresses = upstream.addresses.iter().map(ToString::to_string);
    let others = addresses.filter(|at| !upstream.urls.iter().any(|url| url == at));
    upstream.urls.iter().cloned().chain(others).take(4).collect::<Vec<_>>().join(", ")
}

fn callers(upstream: &FailedUpstream) -> String {
    upstream.callers.iter().map(|it| it.command.as_str()).collect::<Vec<_>>().join(", ")
}

fn effects(it: &FailedUpstream) -> String {
    let all = [
        ("refused", it.refused, "connection", ""),
        ("freed", it.freed, "waiting connection", ""),
        ("steered", it.steered, "connection", ""),
        ("rejected", it.rejected, "request", ""),
        ("moved", it.fallback, "request", " to a fallback"),
        ("retried", if it.fallback == 0 { it.retried } else { 0 }, "request", ""),
    ];
    let done = all.into_iter().filter(|&(_, times, ..)| times > 0);
    let done = done.map(|(verb, times, what, how)| format!("{verb} {}{how}", count(times, what)));
    done.collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markdown_has_a_users_text_unaltered_and_inert() {
        for (text, written) in [
            ("pypi.example.com", "pypi.example.com"),
            ("tok_SECRET_1", "`tok_SECRET_1`"),
            ("`a`` <b>", "``` `a`` <b> ```"),
            ("www.example.com", "`www.example.com`"),
            ("a\n# b", "`a?# b`"),
        ] {
            assert_eq!(verbatim(text), written);
        }
    }
}
