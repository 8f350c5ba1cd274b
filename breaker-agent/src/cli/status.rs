//! `status`

use std::{
    io::{IsTerminal, Write, stdout},
    time::Duration,
};

use anyhow::Result;
use serde_json::Value;

use super::{
    args::{Global, Output},
    client::Client,
    explain,
    text::{self, BAD, BOLD, Cell, DOUBTFUL, GOOD, PLAIN, paint},
};
use crate::{
    api::{Address, Circuit, Mode, State, Status, Target, Upstream},
    english::{self, named},
};

const REFRESH: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[2J";

pub fn status(global: &Global, target: Option<&str>, watch: bool, output: Output) -> Result<()> {
    let agent = Client::new(global)?;
    let snapshot = || match (target.map(|target| Target { target: target.into() }), output.json) {
        (None, true) => text::json_line(&agent.get::<Value>("/api/status", &())?),
        (None, false) => Ok(render(&agent.get("/api/status", &())?)),
        (Some(target), true) => text::json_line(&agent.get::<Value>("/api/explain", &target)?),
        (Some(target), false) => Ok(explain::render(&agent.get("/api/explain", &target)?)),
    };
    let mut shown = snapshot()?;
    let redraws = watch && !output.json && stdout().is_terminal();
    loop {
        if redraws {
            stdout().write_all(CLEAR_SCREEN)?;
        }
        text::print(&shown)?;
        if !watch {
            return Ok(());
        }
        std::thread::sleep(REFRESH);
        // On a screen, the watch outlasts a restart of the agent.
        shown = snapshot().or_else(|error| {
            if redraws { Ok(paint(&format!("{error:#}"), BAD) + "\n") } else { Err(error) }
        })?;
    }
}

fn render(status: &Status) -> String {
    let enforcement = match status.mode {
        Mode::Paused => paint("off (paused; `resume` ends that)", DOUBTFUL),
        Mode::Mixed => paint("partly on (some upstreams or pods are only observed)", DOUBTFUL),
        Mode::Enforcing => paint("on", GOOD),
        Mode::Unguarded => paint("off (the hooks are not attached)", BAD),
        Mode::Observing if status.observe_only => paint("off (observe_only = true)", DOUBTFUL),
        Mode::Observing => paint("off (enabled = false: observing only)", DOUBTFUL),
    };
    let scope = [
        Some(
            status.cgroup.as_ref().map_or("no cgroup".into(), |cgroup| format!("cgroup {cgroup}")),
        ),
        status.pods.as_ref().map(|pods| format!("{} pods", pods.len())),
        status
            .services
            .as_ref()
            .map(|it| format!("{} guarded", english::count(it.opted_in as u64, "Service"))),
        (!status.xdp.is_empty()).then(|| format!("XDP on {}", status.xdp.join(", "))),
    ];
    let scope = scope.into_iter().flatten().collect::<Vec<_>>().join(", ");
    let mut page = format!("Enforcement is {enforcement}; {}.\n", paint(&scope, PLAIN));
    if let Some(error) = &status.config_error {
        page += &(paint(
            &format!("The config file is broken, and an older one is running: {error}"),
            BAD,
        ) + "\n");
    }
    page.extend(status.problems.iter().map(|it| paint(&format!("Problem: {it}"), BAD) + "\n"));
    page += &text::holds(&status.holds);
    for it in status.services.iter().flat_map(|it| &it.left_alone) {
        page += &text::line(
            &format!("The backends of {} are left alone, since {}.", it.name, it.why),
            PLAIN,
        );
    }
    let is_mixed = status.mode == Mode::Mixed;
    let count = |stopped: u64, would: u64| match status.enforcing {
        _ if is_mixed => Cell::from(format!("{stopped} ({would})")),
        true => stopped.to_string().into(),
        false => would.to_string().into(),
    };
    let mode = |mode: Mode| Cell::from(if is_mixed { mode.to_string() } else { String::new() });
    let mut rows: Vec<_> =
        status.upstreams.iter().flat_map(|it| upstream_rows(it, mode(it.mode), &count)).collect();
    if !status.discovered.is_empty() {
        let mode = mode(status.unlisted.as_ref().map_or(status.mode, |unlisted| unlisted.mode));
        rows.push([Cell("discovered".into(), BOLD), mode, "".into(), "".into(), "".into()]);
        rows.extend(rows_of_addresses(&status.discovered, "  ", &count));
    }
    if rows.is_empty() {
        return page
            + "No circuits yet: no upstream is listed, and no address has been discovered.\n";
    }
    let counted = match status.enforcing {
        _ if is_mixed => "STOPPED (WOULD STOP)",
        true => "STOPPED",
        false => "WOULD STOP",
    };
    page + "\n" + &text::table(["CIRCUIT", "STATE", "NEXT TRIAL", counted, "REASON"], rows, "")
}

fn upstream_rows(
    upstream: &Upstream,
    mode: Cell,
    count: &impl Fn(u64, u64) -> Cell,
) -> Vec<[Cell; 5]> {
    let (title, rejected) = match upstream.listen {
        Some(listen) => (
            format!("{} (proxy {listen})", upstream.name),
            count(upstream.rejected, upstream.would_reject),
        ),
        None => (upstream.name.clone(), "".into()),
    };
    let mut rows = vec![[Cell(title, BOLD), mode, "".into(), rejected, "".into()]];
    for endpoint in &upstream.endpoints {
        let pool = match (endpoint.pool.as_str(), endpoint.active) {
            ("fallback", true) => " (fallback, in use)",
            ("fallback", false) => " (fallback)",
            _ => "",
        };
        let circuit = &endpoint.circuit;
        let reason = [Some(reason(circuit)), endpoint.dns.as_deref()]
            .into_iter()
            .flatten()
            .filter(|text| !text.is_empty());
        let reason = reason.collect::<Vec<_>>().join("; ");
        rows.push([
            format!("  {}{pool}", endpoint.url).into(),
            text::state_cell(circuit),
            text::next_trial(circuit).into(),
            "".into(),
            reason.into(),
        ]);
        rows.extend(rows_of_addresses(&endpoint.addresses, "    ", count));
    }
    rows
}

/// Why a circuit closed is history, and would distract from those that are open.
fn reason(circuit: &Circuit) -> &str {
    if circuit.state == State::Closed && !circuit.forced { "" } else { &circuit.reason }
}

/// Pods that have found the same of an address share their rows, and those that have found nothing have none.
fn rows_of_addresses(
    addresses: &[Address],
    indent: &str,
    count: &impl Fn(u64, u64) -> Cell,
) -> Vec<[Cell; 5]> {
    let finding = |it: &Address| {
        let failed = it.backends.iter().flat_map(|it| &it.failed).map(|it| it.address);
        (it.address, it.circuit.state, it.steered_to, failed.collect::<Vec<_>>())
    };
    let mut groups: Vec<(&Address, u64)> = Vec::new();
    for address in addresses {
        let (is_pods, own) = (address.caller.pod.is_some(), finding(address));
        let same_address =
            groups.iter_mut().rev().take_while(|(first, _)| first.address == address.address);
        match same_address
            .filter(|(first, _)| is_pods && first.caller.pod.is_some())
            .find(|(first, _)| finding(first) == own)
        {
            Some((_, others)) => *others += 1,
            None if is_pods && own == (address.address, State::Closed, None, Vec::new()) => {}
            None => groups.push((address, 0)),
        }
    }
    let rows = |(first, others): (&Address, u64)| {
        let mut rows = address_rows(first, indent, count);
        if others > 0 {
            rows[0][0].0 += &format!(" and {}", english::count(others, "other pod"));
        }
        rows
    };
    groups.into_iter().flat_map(rows).collect()
}

/// The address and, for a Service, the backends that have failed.
fn address_rows(
    address: &Address,
    indent: &str,
    count: &impl Fn(u64, u64) -> Cell,
) -> Vec<[Cell; 5]> {
    let failed = address.backends.iter().flat_map(|it| &it.failed).map(|it| {
        let name = format!("{indent}  backend {}", named(it.address, &it.names));
        [
            name.into(),
            text::backend_state(&it.circuit),
            "".into(),
            "".into(),
            it.circuit.reason.clone().into(),
        ]
    });
    std::iter::once(address_row(address, indent, count)).chain(failed).collect()
}

fn address_row(address: &Address, indent: &str, count: &impl Fn(u64, u64) -> Cell) -> [Cell; 5] {
    let circuit = &address.circuit;
    let who = address.caller.pod.clone().or(address.caller.describe());
    let held = address.refusing && circuit.state != State::Open;
    let why = match if held { &circuit.reason } else { reason(circuit) } {
        "" if address.set_aside => "it failed the proxy, which prefers the other addresses",
        reason => reason,
    };
    let notes = [
        (!why.is_empty()).then(|| why.to_owned()),
        address.steered_to.map(|other| format!("steering to {other}")),
        address.backends.as_ref().map(text::backends),
        (address.steered > 0).then(|| format!("{} steered", address.steered)),
        (address.freed > 0).then(|| format!("{} freed", address.freed)),
    ];
    [
        format!(
            "{indent}{}{}",
            named(address.address, &address.names),
            who.as_ref().map_or(String::new(), |who| format!(" for {who}"))
        )
        .into(),
        if held { Cell("refused".into(), BAD) } else { text::state_cell(circuit) },
        text::next_trial(circuit).into(),
        if who.is_none() { count(address.refused, address.would_refuse) } else { "".into() },
        notes.into_iter().flatten().collect::<Vec<_>>().join("; ").into(),
    ]
}
