//! Puts a job's report into words: lines for standard error, and a page of Markdown.

use std::ffi::OsString;

use crate::{
    api::{ChosenMirror, FailedLookup, FailedUpstream, Findings, JobReport, LookupProblem, Wait},
    english::{count, named},
};

const MAX_LINES: usize = 10;
const MAX_ROWS: usize = 100;
/// These hand their work to a daemon.
const DAEMON_CLIENTS: [&str; 4] = ["docker", "docker-compose", "buildctl", "nerdctl"];

/// What to say after a run, and whether each line tells of an outage. There is nothing if all was
/// well, or if the run `passed` despite a few failures.
pub fn lines(findings: &Findings, passed: bool, command: &[OsString]) -> Vec<(String, bool)> {
    let told = findings.upstreams.iter().filter(|upstream| upstream.was_acted_on() || !passed);
    let mut lines: Vec<_> = told.map(|upstream| (line(upstream), upstream.is_outage())).collect();
    let lookups = findings.lookups.iter().filter(|_| !passed);
    lines.extend(lookups.map(|lookup| (lookup_line(lookup), false)));
    if lines.len() > MAX_LINES {
        let more = lines.split_off(MAX_LINES).len();
        lines.push((format!("and {more} more"), false));
    }
    let mut upstreams = findings.upstreams.iter();
    let stopped =
        upstreams.find(|upstream| upstream.refused + upstream.freed + upstream.steered > 0);
    if let Some(at) = stopped.and_then(|upstream| upstream.addresses.first()) {
        let hint = "if the job is meant to time out there, as a test may be, add --never-refuse";
        lines.push((format!("{hint} {at}"), false));
    }
    let arguments = command.iter().filter_map(|argument| argument.to_str());
    let mut words = arguments.flat_map(|argument| argument.split([' ', '/', '\n', ';']));
    if findings.guarded
        && !findings.saw_connection
        && words.any(|word| DAEMON_CLIENTS.contains(&word))
    {
        lines.push(("saw no TCP connection from the command; to guard the work that it hands to a daemon, add --whole-cgroup --cgroup /sys/fs/cgroup/system.slice".into(), false));
    }
    lines
}

/// There is nothing to say if the first mirror works.
pub fn mirror_line(ChosenMirror { tool, url, works, skipped }: &ChosenMirror) -> Option<String> {
    let faults = skipped.iter().map(|mirror| format!("{}: {}", mirror.url, mirror.cause));
    let faults = Vec::from_iter(faults).join("; ").replace(char::is_control, "?");
    match works {
        _ if skipped.is_empty() => None,
        true => Some(format!("{tool} uses {url}, the first of its mirrors that works ({faults})")),
        false => Some(format!("{tool} keeps {url}, since none of its mirrors works ({faults})")),
    }
}

/// The workflow command that shows `line` on the page of a GitHub run. The runner undoes the
/// escaping before it masks secrets.
pub fn annotation(line: &str) -> String {
    format!("::warning title=breaker-agent::{}", line.replace('%', "%25"))
}

/// Who waits for what, for how long, and what TCP shows.
pub fn wait_line(wait: &Wait) -> String {
    let who = wait
        .program
        .as_ref()
        .zip(wait.pid)
        .map_or("the job".into(), |(program, pid)| format!("{program} (pid {pid})"));
    let (seconds, host) = (wait.waited_ms / 1_000, named(wait.address, &wait.names));
    format!("{who} has waited {seconds} s for {host}: {}", wait.describe_state())
        .replace(char::is_control, "?")
}

fn lookup_line(FailedLookup { name, problem, count: queries }: &FailedLookup) -> String {
    let problem = match problem {
        LookupProblem::NoAnswer => "no answer",
        LookupProblem::ServerFailure => "a server failure",
    };
    format!("the look-up of {name} got {problem} ({queries} sent)").replace(char::is_control, "?")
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
        (upstream.got_past == Some(true)).then(|| "the job got past it".into()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ").replace(char::is_control, "?")
}

/// The whole report, as a step summary shows it.
pub fn markdown(report: &JobReport) -> String {
    let mut page = String::from("### breaker-agent\n\n");
    if let Some(problem) = &report.problem {
        page += &format!("**The job was not guarded:** {}\n\n", verbatim(problem));
    }
    if report.exit_code.is_none() {
        page += "The job had not ended when this was written.\n\n";
    }
    if report.observe_only {
        page += "The agent only observed, and stopped nothing.\n\n";
    }
    // The report's own findings are those of the latest run, which may or may not be in the list yet.
    let is_listed = report
        .runs
        .last()
        .is_some_and(|run| report.exit_code.is_some() || run.findings == report.findings);
    let ended = report.runs.len() - usize::from(is_listed);
    for (number, run) in (1..).zip(&report.runs[..ended]) {
        page += &format!("#### Run {number}, which exited with {}\n\n", run.exit_code);
        page += &(section(&run.findings, &run.mirrors) + "\n");
    }
    if ended > 0 {
        page += &format!("#### Run {}\n\n", ended + 1);
    }
    page + &section(&report.findings, &report.mirrors)
}

fn section(findings: &Findings, mirrors: &[ChosenMirror]) -> String {
    let waits = findings.waiting.iter().take(MAX_LINES);
    let lookups = findings.lookups.iter().take(MAX_LINES).map(lookup_line);
    let lines = mirrors.iter().filter_map(mirror_line).chain(waits.map(wait_line)).chain(lookups);
    let mut page: String = lines.map(|line| verbatim(&line) + "\n\n").collect();
    page += &match (findings.upstreams.is_empty(), page.is_empty()) {
        (true, true) => "No failure was seen.\n".into(),
        (true, false) => "No other failure was seen.\n".into(),
        (false, _) => failures(findings),
    };
    if !findings.reached.is_empty() {
        let hosts: Vec<_> = findings.reached.iter().map(|host| verbatim(host)).collect();
        page += &format!("\nThe job reached {}.\n", hosts.join(", "));
    }
    if findings.guarded {
        page += "\nThe agent sees how connections fare. Answers inside TLS, and any HTTP error that did not pass its proxy, are hidden from it.\n";
    }
    page
}

fn failures(report: &Findings) -> String {
    let mut page = format!("**{} failed.**\n\n", count(report.upstreams.len() as u64, "upstream"));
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
    if report.upstreams.len() > MAX_ROWS {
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
        ("would have refused", it.would_refuse, "connection", ""),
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
