//! `kubectl breaker status`

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
};

use anyhow::{Result, bail};
use futures_util::StreamExt;
use jiff::Timestamp;

use super::{
    agents::{Agents, NODES_SHOWN, Unanswered, holds_in, plain, some},
    merge::Merger,
};
use crate::{
    api::{self, Explanation, Fleet, HoldInForce, Remark, State, Waits},
    cli::{
        args::{Output, UsageError},
        explain,
        text::{self, BAD, BOLD, Cell, DOUBTFUL, PLAIN, line},
        waits,
    },
    english::{count, named},
};

/// The text lists so many of the callers, those that were hit worst.
const CALLERS_SHOWN: usize = 10;

pub async fn status(agents: &Agents, output: Output) -> Result<()> {
    let mut merger = Merger::default();
    let mut listed = agents.list().await?;
    let mut answers = pin!(agents.ask(listed.clone(), "/api/status"));
    while let Some((node, answer)) = answers.next().await {
        match answer {
            Ok(status) => merger.add(node, status),
            Err(Unanswered::NotFound(why) | Unanswered::Silent(why)) => {
                merger.add_silent(node, why)
            }
        }
    }
    listed.retain(|agent| merger.has_answered(&agent.node));
    let mut answers = pin!(agents.ask(listed, "/api/waits"));
    while let Some((node, answer)) = answers.next().await {
        answer.into_iter().for_each(|waits| merger.add_waits(&node, waits));
    }
    let mut fleet = merger.finish(agents.wanted());
    for name in agents.holds().filter_map(|it| it.1) {
        let stored = agents.config_maps().get(name).await.map_err(|it| plain(it).to_string());
        match stored.and_then(|it| holds_in(&it)) {
            Ok(stored) => {
                let new = stored
                    .holds
                    .into_iter()
                    .filter(|it| fleet.holds.iter().all(|known| known.hold != *it));
                let new: Vec<_> = new.filter_map(in_force).collect();
                fleet.holds.extend(new);
            }
            Err(why) => {
                let text = format!("cannot read the ConfigMap {name}: {why}");
                fleet.problems.push(Remark { text, nodes: BTreeSet::new() });
            }
        }
    }
    Ok(text::print(&if output.json { text::json_line(&fleet)? } else { render(&fleet) })?)
}

/// `None` if its time is up.
fn in_force(hold: api::Hold) -> Option<HoldInForce> {
    let left =
        hold.until.map(|until| u64::try_from(until.duration_since(Timestamp::now()).as_millis()));
    Some(HoldInForce { hold, fleet: true, ends_in_ms: left.transpose().ok()? })
}

fn render(fleet: &Fleet) -> String {
    let modes: Vec<_> =
        fleet.modes.iter().map(|(mode, nodes)| format!("{} {mode}", nodes.len())).collect();
    let modes = if modes.is_empty() { String::new() } else { format!(": {}", modes.join(", ")) };
    let style = if fleet.answered < fleet.agents { BAD } else { BOLD };
    let mut page = line(
        &format!("{} of {} answered{modes}.", fleet.answered, count(fleet.agents as u64, "agent")),
        style,
    );
    page += &text::holds(&fleet.holds);
    page.extend(
        fleet
            .silent
            .iter()
            .map(|it| line(&format!("No answer from {}: {}", some(&it.nodes), it.text), BAD)),
    );
    if !fleet.guarding_nothing.is_empty() {
        page += &line(&format!("Guarding nothing: {}", some(&fleet.guarding_nothing)), DOUBTFUL);
    }
    page.extend(fleet.problems.iter().map(|it| match it.nodes.is_empty() {
        true => line(&format!("Problem: {}", it.text), DOUBTFUL),
        false => line(&format!("On {}: {}", some(&it.nodes), it.text), DOUBTFUL),
    }));
    let now = Timestamp::now().to_string();
    let rows = fleet.down.iter().map(|it| {
        let service =
            it.backend_of.as_ref().map_or(String::new(), |it| format!(", a backend of {it}"));
        let state = if it.backend_of.is_some() && it.state != State::Open {
            Cell("failing".into(), DOUBTFUL)
        } else {
            Cell(it.state.to_string(), text::state_style(it.state))
        };
        let nodes = format!("{} of {}", it.nodes.len(), fleet.answered);
        [
            (named(&it.target, &it.names) + &service).into(),
            state,
            nodes.into(),
            text::ago(&it.since, &now).into(),
            it.reason.clone().into(),
        ]
    });
    page += &match rows.len() {
        0 if fleet.answered == 0 => String::new(),
        0 if fleet.hanging.is_empty() => "\nNothing is down.\n".into(),
        0 => "\nNo circuit is open, and no backend is avoided.\n".into(),
        _ => format!(
            "\n{}",
            text::table(["DOWN", "STATE", "NODES", "SINCE", "REASON"], rows.collect(), "")
        ),
    };
    if !fleet.untried.is_empty() {
        let untried = some(&fleet.untried);
        page += &line(&format!("Failed earlier, and nobody has called since: {untried}"), PLAIN);
    }
    if !fleet.hanging.is_empty() {
        let waits: Vec<_> = fleet.hanging.iter().map(|it| it.item.clone()).collect();
        page += "\nCallers whose connections hang (`kubectl breaker waits` has all the waits):\n";
        page += &waits::render(&Waits { total: waits.len(), waits });
    }
    let mut callers: Vec<_> = fleet.callers.iter().map(|it| it.item.clone()).collect();
    callers.sort_by_key(|it| std::cmp::Reverse((it.refused + it.freed, it.steered)));
    let more = callers.split_off(callers.len().min(CALLERS_SHOWN)).len();
    page += &text::callers(&callers, &now);
    page + &if more > 0 {
        line(&format!("  --json has {more} more."), PLAIN)
    } else {
        String::new()
    }
}

/// The JSON has every node's explanation. The text has those of the nodes that are worst off.
pub async fn explain(agents: &Agents, target: &str, output: Output) -> Result<()> {
    let route = format!(
        "/api/explain?{}",
        serde_urlencoded::to_string(api::Target { target: target.into() })?
    );
    let (mut all, mut silent, mut unknown) =
        (BTreeMap::<_, Explanation>::new(), BTreeSet::new(), None);
    let mut answers = pin!(agents.ask(agents.list().await?, &route));
    while let Some((node, answer)) = answers.next().await {
        match answer {
            Ok(explanation) => _ = all.insert(node, explanation),
            Err(Unanswered::NotFound(why)) => unknown = Some(why),
            Err(Unanswered::Silent(_)) => _ = silent.insert(node),
        }
    }
    match unknown {
        Some(why) if all.is_empty() => bail!(UsageError(why)),
        None if all.is_empty() => bail!("no agent has answered; `kubectl breaker status` says why"),
        _ if output.json => return Ok(text::print(&text::json_line(&all)?)?),
        _ => {}
    }
    let mut all: Vec<_> = all.into_iter().collect();
    all.sort_by_key(|(_, it)| {
        std::cmp::Reverse(it.refused + it.rejected + it.steered + it.would_stop)
    });
    let shown = all.iter().take(NODES_SHOWN);
    let mut parts: Vec<_> =
        shown.map(|(node, it)| line(&format!("== {node}"), BOLD) + &explain::render(it)).collect();
    parts.extend(
        (all.len() > NODES_SHOWN)
            .then(|| line(&format!("--json has all {} nodes.", all.len()), PLAIN)),
    );
    parts.extend(
        (!silent.is_empty()).then(|| line(&format!("No answer from {}.", some(&silent)), BAD)),
    );
    Ok(text::print(&parts.join("\n"))?)
}
