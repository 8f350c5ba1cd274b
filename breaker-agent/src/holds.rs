//! Operators' pauses and forced states: the commands that give them, and the format in which an
//! agent's state file and a fleet's ConfigMap store them. Which are in force is the business of
//! `control/holds.rs`.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::{Forced, Held, Hold};

/// Of the stored format.
const VERSION: u32 = 1;
/// The key of a fleet's ConfigMap that has them.
pub const FLEET_KEY: &str = "holds.json";
const MAX_HOLDS: usize = 1_000;
const MAX_TEXT_CHARS: usize = 500;
/// The monotonic clock counts nanoseconds in 64 bits, which last for five centuries.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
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

/// An operator's command to one agent.
#[derive(Clone, Debug)]
pub enum Request {
    Pause(Terms),
    Resume,
    Force { target: String, state: Forced, terms: Terms },
    Reset(String),
}

/// Why a command changed nothing, as a sentence for the operator.
#[derive(Debug)]
pub enum Refusal {
    Invalid(String),
    NotFound(String),
    Conflict(String),
}

/// What an operator gives with a hold.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    pub lasts: Option<Duration>,
    pub reason: Option<String>,
    pub by: Option<String>,
}

impl Terms {
    /// A hold that begins at `now`. The error is a sentence for the operator.
    pub fn begin(
        self,
        state: Held,
        target: Option<String>,
        now: Timestamp,
    ) -> Result<Hold, String> {
        let tidy = |text: Option<String>| match text.as_deref().map(str::trim) {
            None | Some("") => Ok(None),
            Some(text) if text.chars().count() <= MAX_TEXT_CHARS => Ok(Some(text.to_owned())),
            Some(_) => {
                Err(format!("a reason, name or target has at most {MAX_TEXT_CHARS} characters"))
            }
        };
        if self.lasts.is_some_and(|lasts| lasts.is_zero() || lasts > LONGEST) {
            return Err("a hold lasts from 1 ms to 100 years; give no duration for no end".into());
        }
        let target = tidy(target)?;
        if target.is_none() && state != Held::Paused {
            return Err("the target is empty; give one as `status` lists them".into());
        }
        let since = Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now);
        let until = self.lasts.map(|lasts| since.checked_add(lasts)).transpose();
        Ok(Hold {
            state,
            target,
            circuits: Vec::new(),
            except: None,
            since,
            until: until.map_err(|error| error.to_string())?,
            reason: tidy(self.reason)?,
            by: tidy(self.by)?,
        })
    }
}

impl Holds {
    /// Reads the stored format. The error says what is wrong with the text.
    pub fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let text = text.trim_start_matches('\u{feff}');
        match serde_json::from_str(text).map_err(|error| error.to_string())? {
            Versioned { version: VERSION } => {
                serde_json::from_str(text).map_err(|error| error.to_string())
            }
            Versioned { version } => {
                Err(format!("it has format version {version}, and this program reads {VERSION}"))
            }
        }
    }

    /// Those that stand in for holds that cannot be read, which may have had a pause among them.
    pub fn paused_because(reason: String) -> Self {
        let pause = Terms::default().begin(Held::Paused, None, Timestamp::now());
        let holds = pause.into_iter().map(|hold| Hold { reason: Some(reason.clone()), ..hold });
        Self { holds: holds.collect(), ..Self::default() }
    }

    /// Writes the stored format.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("holds are plain data") + "\n"
    }

    /// Adds a hold to a fleet's, in place of an earlier one with the same target.
    pub fn add(&mut self, hold: Hold) -> Result<(), String> {
        self.lift(hold.target.as_deref());
        check_room(self.holds.len())?;
        self.holds.push(hold);
        Ok(())
    }

    /// Lifts the fleet's hold with this very target, or with `None` its pause, and says whether there
    /// was one. What is over is dropped too, since no agent writes the ConfigMap.
    pub fn lift(&mut self, target: Option<&str>) -> bool {
        let now = Timestamp::now();
        self.holds.retain(|hold| hold.until.is_none_or(|until| now < until));
        self.resets.retain(|reset| reset.at > now - RESETS_KEPT);
        self.holds.extract_if(.., |hold| is_about(hold, target)).count() > 0
    }
}

/// Fails if there is no room for a hold beside so many others.
pub fn check_room(others: usize) -> Result<(), String> {
    if others >= MAX_HOLDS {
        return Err(format!("there are {MAX_HOLDS} holds already; reset some first"));
    }
    Ok(())
}

/// Whether the hold was given with this very target. A pause has none.
pub fn is_about(hold: &Hold, target: Option<&str>) -> bool {
    let tidy = |target: &str| target.trim().to_lowercase();
    hold.target.as_deref().map(tidy) == target.map(tidy)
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
