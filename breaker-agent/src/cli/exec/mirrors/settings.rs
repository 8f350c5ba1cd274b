//! Points a job's tools at the chosen mirrors. Most tools take one variable, and npm's family and
//! Maven have modules of their own.

use std::process::Command;

use anyhow::{Context, Result};

use super::{Choice, flag::Tool, maven, npm, variables::Variables};
use crate::config::Environment;

/// Its files are removed when this is dropped, so keep it until the job ends.
pub struct Settings(Variables);

impl Settings {
    /// `environment` is the job's own, which some variables add to.
    pub fn of(choices: &[Choice], environment: &Environment) -> Result<Self> {
        let mut variables = Variables::default();
        for choice in choices {
            let (list, mirror) = (choice.list, choice.mirror());
            let url = match list.tool {
                // After a `|`, Go moves on to the next mirror at any error.
                Tool::Go => {
                    Vec::from_iter(choice.split().1.iter().map(|mirror| &*mirror.url)).join("|")
                }
                _ => mirror.url.clone(),
            };
            if let Some(name) = &list.variable {
                variables.set(name, url);
            }
            if list.tool == Tool::Maven {
                maven::set_up(&mut variables, mirror, environment)
                    .context("cannot write the settings for Maven's mirror")?;
            }
        }
        npm::set_up(&mut variables, choices, environment)
            .context("cannot write the credentials for npm's mirror")?;
        Ok(Self(variables))
    }

    /// Sets the variables for `job`.
    pub fn apply_to(&self, job: &mut Command) {
        self.0.apply_to(job);
    }
}
