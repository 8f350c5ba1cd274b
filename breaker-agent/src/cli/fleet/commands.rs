//! `pause`, `resume`, `force` and `reset` for the whole fleet.

use std::pin::pin;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::{Api, api::PostParams};
use serde::de::IgnoredAny;

use super::agents::{Agents, Unanswered, holds_in, plain};
use crate::{
    api::{self, Done, Held},
    cli::args::{Control, HoldTerms, UsageError},
    config::redact_target,
    holds::{FLEET_KEY, Holds, Reset, Terms, describe},
};

/// How often a write is tried while somebody else's gets in between.
const TRIES: usize = 5;

pub async fn give(fleet: &Agents, command: Control) -> Result<Done> {
    let unheld = fleet.holds().filter(|(_, holds)| holds.is_none());
    let mut notes: Vec<_> = unheld
        .map(|(set, _)| format!("This does not reach {set}; upgrade it with holds.enabled=true."))
        .collect();
    ensure!(
        fleet.holds().any(|it| it.1.is_some()),
        "these agents follow no holds; upgrade the chart with holds.enabled=true"
    );
    let begin = async |state, target, HoldTerms { lasts, reason }| {
        let terms = Terms { lasts, reason, by: user(fleet).await };
        terms.begin(state, target, Timestamp::now()).map_err(UsageError)
    };
    let message = match command {
        Control::Pause { terms, .. } => {
            let hold = begin(Held::Paused, None, terms).await?;
            change(fleet, false, |holds| holds.add(hold.clone())).await?;
            describe(&hold)
        }
        Control::Resume(_) => {
            change(fleet, true, |holds| {
                holds.lift(None);
                Ok(())
            })
            .await?;
            "resumed".into()
        }
        Control::Force { state, target, terms, .. } => {
            let target = redact_target(&target);
            notes.extend(check(fleet, &target).await?);
            let hold = begin(state.into(), Some(target), terms).await?;
            change(fleet, false, |holds| holds.add(hold.clone())).await?;
            describe(&hold)
        }
        Control::Reset { target, .. } => {
            let (target, mut was_held, mut others) = (redact_target(&target), false, Vec::new());
            change(fleet, false, |holds| {
                was_held |= holds.lift(Some(&target));
                others = holds.holds.iter().filter_map(|it| it.target.clone()).collect();
                holds.resets.push(Reset { target: target.clone(), at: Timestamp::now() });
                Ok(())
            })
            .await?;
            if !was_held {
                notes.extend(check(fleet, &target).await?);
            }
            notes.extend(
                (!others.is_empty())
                    .then(|| format!("These are still forced: {}.", others.join(", "))),
            );
            format!("{target} is closed and automatic again")
        }
    };
    notes.push("`kubectl breaker status` shows whether every agent has followed.".into());
    Ok(Done { message: format!("for the fleet, {message}"), notes })
}

/// The user's name in the cluster. Its audit log has the proof.
async fn user(fleet: &Agents) -> Option<String> {
    let api = Api::<SelfSubjectReview>::all(fleet.client.clone());
    api.create(&PostParams::default(), &SelfSubjectReview::default())
        .await
        .ok()?
        .status?
        .user_info?
        .username
}

/// Refuses a target that no agent knows, since a slip would hold nothing. If no agent can be asked,
/// it returns a note instead.
async fn check(fleet: &Agents, target: &str) -> Result<Option<String>> {
    let query = serde_urlencoded::to_string(api::Target { target: target.into() })?;
    let (route, mut unknown) = (format!("/api/explain?{query}"), None);
    let mut answers = pin!(fleet.ask::<IgnoredAny>(fleet.list().await.unwrap_or_default(), &route));
    while let Some((_, answer)) = answers.next().await {
        match answer {
            Ok(_) => return Ok(None),
            Err(Unanswered::NotFound(why)) => unknown = Some(why),
            Err(Unanswered::Silent(_)) => {}
        }
    }
    match unknown {
        Some(why) => bail!(UsageError(why)),
        None => Ok(Some(format!("No agent could be asked whether it knows {target}."))),
    }
}

/// Edits the holds of each DaemonSet. With `mends`, holds that cannot be read are replaced.
async fn change(
    fleet: &Agents,
    mends: bool,
    mut edit: impl FnMut(&mut Holds) -> Result<(), String>,
) -> Result<()> {
    let api = fleet.config_maps();
    for name in fleet.holds().filter_map(|it| it.1) {
        let mut write = async || {
            for _ in 0..TRIES {
                let mut config_map = api.get(name).await.map_err(plain)?;
                let holds = holds_in(&config_map)
                    .or_else(|why| if mends { Ok(Holds::default()) } else { Err(why) });
                let mut holds = holds.map_err(|why| {
                    anyhow!("it cannot be read, so the fleet is paused; `resume` empties it: {why}")
                })?;
                edit(&mut holds).map_err(UsageError)?;
                config_map.data.get_or_insert_default().insert(FLEET_KEY.into(), holds.to_json());
                // It carries the version that was read, so it cannot undo somebody else's write.
                match api.replace(name, &PostParams::default(), &config_map).await {
                    Err(kube::Error::Api(status)) if status.code == 409 => {}
                    result => return result.map(drop).map_err(plain),
                }
            }
            bail!("somebody else keeps changing it")
        };
        write().await.with_context(|| format!("cannot change the ConfigMap {name}"))?;
    }
    Ok(())
}
