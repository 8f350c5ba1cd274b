//! Operators' pauses and forced states, as they are stored: in an agent's state file, and for a
//! fleet in a ConfigMap.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::{Held, Hold};

/// Of the stored format.
const VERSION: u32 = 1;
/// The key of a fleet's ConfigMap that has them.
pub const FLEET_KEY: &str = "holds.json";
const MAX_HOLDS: usize = 1_000;
const MAX_TEXT_CHARS: usize = 500;
/// An agent that has heard nothing from the API server for longer misses a reset.
const RESETS_KEPT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holds {
    version: u32,
    /// The oldest first.
    pub holds: Vec<Hold>,
    /// A fleet's recent resets. Each agent carries out those that are new to it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resets: Vec<Reset>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reset {
    pub target: String,
    pub at: Timestamp,
}

impl Default for Holds {
    fn default() -> Self {
        Self { version: VERSION, holds: Vec::new(), resets: Vec::new() }
    }
}

/// What an operator gives with a hold.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    pub lasts: Option<Duration>,
    pub reason: Option<String>,
    pub by: Option<String>,
}

impl Terms {
    /// A hold that begins now.
    pub fn begin(self, state: Held, target: Option<String>) -> Result<Hold, String> {
        let tidy = |text: Option<String>| match text.as_deref().map(str::trim) {
            None | Some("") => Ok(None),
            Some(text) if text.chars().count() <= MAX_TEXT_CHARS => Ok(Some(text.to_owned())),
            Some(_) => {
                Err(format!("a reason, name or target has at most {MAX_TEXT_CHARS} characters"))
            }
        };
        let since = Timestamp::from_millisecond(Timestamp::now().as_millisecond());
        let since = since.map_err(|error| error.to_string())?;
        Ok(Hold {
            state,
            target: tidy(target)?,
            circuits: Vec::new(),
            since,
            until: self.lasts.and_then(|lasts| since.checked_add(lasts).ok()),
            reason: tidy(self.reason)?,
            by: tidy(self.by)?,
        })
    }
}

impl Holds {
    pub fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let text = text.trim_start_matches('\u{feff}');
        match serde_json::from_str(text).map_err(|error| error.to_string())? {
            Versioned { version: VERSION } => {
                serde_json::from_str(text).map_err(|it| it.to_string())
            }
            Versioned { version } => {
                Err(format!("it has format version {version}, and this program reads {VERSION}"))
            }
        }
    }

    /// Those that stand in for holds that cannot be read, which may have had a pause among them.
    pub fn paused_because(reason: String) -> Self {
        let pause = Terms::default().begin(Held::Paused, None);
        let holds = pause.into_iter().map(|it| Hold { reason: Some(reason.clone()), ..it });
        Self { holds: holds.collect(), ..Self::default() }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("holds are plain data") + "\n"
    }

    /// It replaces an earlier pause, or what earlier holds say about the same circuits.
    pub fn add(&mut self, hold: Hold) -> Result<(), String> {
        self.forget_past();
        self.lift_circuits(|circuit| hold.circuits.iter().any(|it| it == circuit));
        self.holds.retain(|it| !(it.circuits.is_empty() && is_about(it, hold.target.as_deref())));
        if self.holds.len() >= MAX_HOLDS {
            return Err(format!("there are {MAX_HOLDS} holds already; reset some first"));
        }
        self.holds.push(hold);
        Ok(())
    }

    /// Lifts the holds that were given with this very target, or with `None` the pause. Says whether
    /// there was one.
    pub fn lift(&mut self, target: Option<&str>) -> bool {
        self.forget_past();
        self.holds.extract_if(.., |it| is_about(it, target)).count() > 0
    }

    /// A hold ends with the last of its circuits.
    pub fn lift_circuits(&mut self, is_meant: impl Fn(&str) -> bool) {
        self.holds.retain_mut(|hold| {
            let lifted = hold.circuits.extract_if(.., |it| is_meant(it)).count();
            lifted == 0 || !hold.circuits.is_empty()
        });
    }

    fn forget_past(&mut self) {
        let now = Timestamp::now();
        self.holds.retain(|it| it.until.is_none_or(|until| now < until));
        self.resets.retain(|it| it.at > now - RESETS_KEPT);
    }
}

fn is_about(hold: &Hold, target: Option<&str>) -> bool {
    hold.target.as_deref().map(str::to_lowercase) == target.map(|it| it.trim().to_lowercase())
}

/// Such as `npm is forced open for 10m (by ana: a migration)`.
pub fn describe(hold: &Hold) -> String {
    let lasts = hold.until.map(|until| until.duration_since(hold.since).unsigned_abs());
    let how_long = |command| match lasts {
        Some(lasts) => format!("for {}", humantime::format_duration(lasts)),
        None => format!("until `{command}`"),
    };
    let target = hold.target.as_deref().unwrap_or_default();
    let effect = match hold.state {
        Held::Paused => format!("paused: nothing is refused or rejected {}", how_long("resume")),
        Held::Open => format!("{target} is forced open {}", how_long("reset")),
        Held::Closed => format!("{target} is forced closed {}", how_long("reset")),
    };
    match (&hold.by, &hold.reason) {
        (Some(by), Some(reason)) => format!("{effect} (by {by}: {reason})"),
        (Some(by), None) => format!("{effect} (by {by})"),
        (None, Some(reason)) => format!("{effect} ({reason})"),
        (None, None) => effect,
    }
}
