//! `--mirror`: chooses the first of a tool's mirrors that works, and points the tool at it.
//!
//! The tool gets the mirror's real URL, so its credentials, caches and lockfiles are what they would
//! be with the variable set by hand. Relaying through a local port was rejected: tools key their
//! caches and tokens by the URL, and write it into the user's files.

mod check;
mod flag;
mod maven;
mod npm;
mod settings;
mod variables;

use std::time::Duration;

use check::Checker;
pub use flag::{Mirror, MirrorList, parse};
use futures_util::future::join_all;
pub use settings::Settings;
use tokio::{task::spawn_local, time::timeout};

use crate::{
    api::{ChosenMirror, SkippedMirror},
    config::Environment,
};

/// The first mirror has this long to itself, so that on a healthy day the others hear nothing.
const HEAD_START: Duration = Duration::from_millis(250);

/// Asks mirrors whether they work.
pub struct Chooser(std::rc::Rc<Checker>);

/// What came of asking one tool's mirrors.
pub struct Choice<'a> {
    pub list: &'a MirrorList,
    /// Why each mirror before the chosen one was ruled out. If none works, that is all of them.
    faults: Vec<String>,
}

impl Chooser {
    /// A mirror has `patience` to answer. It is reached through the proxy that `environment` names.
    pub fn new(environment: &Environment, patience: Duration) -> Self {
        Self(Checker::new(environment, patience).into())
    }

    /// Chooses for all tools side by side. A lone mirror leaves nothing to choose, and is not asked.
    pub async fn choose_all<'a>(&self, lists: &'a [MirrorList]) -> Vec<Choice<'a>> {
        let choose = async |list: &'a MirrorList| match list.mirrors.len() {
            1 => Choice { list, faults: Vec::new() },
            _ => self.choose(list).await,
        };
        join_all(lists.iter().map(choose)).await
    }

    /// Returns as soon as a mirror works and all before it are ruled out.
    pub async fn choose<'a>(&self, list: &'a MirrorList) -> Choice<'a> {
        let ask = |mirror: &Mirror| {
            let (checker, location) = (self.0.clone(), mirror.location.clone());
            spawn_local(async move { checker.fault_of(&location).await })
        };
        let mut first = ask(&list.mirrors[0]);
        let early = timeout(HEAD_START, &mut first).await.ok();
        let mut faults = Vec::new();
        if let Some(Ok(None)) = early {
            return Choice { list, faults };
        }
        let mut others: Vec<_> = list.mirrors[1..].iter().map(ask).collect();
        let mut answer = match early {
            Some(answer) => answer,
            None => first.await,
        };
        let mut waiting = others.iter_mut();
        while let Ok(Some(fault)) = answer {
            faults.push(fault);
            let Some(next) = waiting.next() else { break };
            answer = next.await;
        }
        others.iter().for_each(|request| request.abort());
        Choice { list, faults }
    }

    /// Why `mirror` does not work now, if it does not.
    pub async fn fault_of(&self, mirror: &Mirror) -> Option<String> {
        self.0.fault_of(&mirror.location).await
    }
}

impl<'a> Choice<'a> {
    /// Why the chosen mirror does not work. Then none does, and the first was kept.
    pub fn fault(&self) -> Option<&String> {
        self.faults.first().filter(|_| self.faults.len() == self.list.mirrors.len())
    }

    /// The mirrors that were passed over, and those from the chosen one on.
    fn split(&self) -> (&'a [Mirror], &'a [Mirror]) {
        self.list.mirrors.split_at(if self.fault().is_some() { 0 } else { self.faults.len() })
    }

    /// The one that the tool is pointed at.
    pub fn mirror(&self) -> &'a Mirror {
        &self.split().1[0]
    }

    /// The choice as a job's report tells it.
    pub fn report(&self) -> ChosenMirror {
        let faults = self.list.mirrors.iter().zip(&self.faults);
        let describe = |(mirror, cause): (&Mirror, &String)| SkippedMirror {
            url: mirror.origin(),
            cause: cause.clone(),
        };
        ChosenMirror {
            tool: self.list.name.clone(),
            url: self.mirror().origin(),
            works: self.fault().is_none(),
            skipped: faults.map(describe).collect(),
        }
    }
}
