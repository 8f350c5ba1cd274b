//! The variables that point a job's tools at the chosen mirrors.
//!
//! What a tool cannot take from a variable goes into a file in a private temporary folder, which a
//! variable names. None of the user's own files is changed.

use std::{
    collections::BTreeMap,
    fs::Permissions,
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::{Choice, flag::Tool, maven, npm};
use crate::config::Environment;

/// The folder is removed when this is dropped, so keep it until the job ends.
#[derive(Default)]
pub struct Settings {
    variables: BTreeMap<String, String>,
    folder: Option<TempDir>,
}

impl Settings {
    /// `environment` is the job's own, which some variables add to.
    pub fn of(choices: &[Choice], environment: &Environment) -> Result<Self> {
        let mut settings = Self::default();
        for choice in choices {
            let (list, mirror) = (choice.list, choice.mirror());
            let url = match list.tool {
                // After a `|`, Go moves on to the next mirror at any error.
                Tool::Go => {
                    Vec::from_iter(choice.split().1.iter().map(|mirror| &*mirror.url)).join("|")
                }
                _ => mirror.url.clone(),
            };
            settings.variables.extend(list.variable.clone().map(|name| (name, url)));
            if list.tool == Tool::Maven {
                maven::set_up(&mut settings, mirror, environment)
                    .context("cannot write the settings for Maven's mirror")?;
            }
        }
        npm::set_up(&mut settings, choices, environment)
            .context("cannot write the credentials for npm's mirror")?;
        Ok(settings)
    }

    /// Sets the variables for `job`.
    pub fn apply_to(&self, job: &mut Command) {
        // npm and Yarn read a name in any case, so another spelling could win over ours.
        for (other, _) in std::env::vars_os() {
            let mut ours = self.variables.keys().filter(|name| name.contains("npm_config_"));
            if ours.any(|name| other.eq_ignore_ascii_case(name)) {
                job.env_remove(other);
            }
        }
        job.envs(&self.variables);
    }

    pub(super) fn set(&mut self, name: &str, value: impl Into<String>) {
        self.variables.insert(name.into(), value.into());
    }

    /// A place for a file that only the job's user can read.
    pub(super) fn path(&mut self, name: &str) -> io::Result<PathBuf> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("breaker-mirrors-").permissions(Permissions::from_mode(0o700));
        let folder = self.folder.take().map_or_else(|| builder.tempdir(), Ok)?;
        Ok(self.folder.insert(folder).path().join(name))
    }
}

/// The folder above the `bin` that holds `program`, once links are followed.
pub(super) fn installation_of(program: &str, environment: &Environment) -> Option<PathBuf> {
    let mut folders = environment.get("PATH")?.split(':');
    let file = folders.find_map(|folder| Path::new(folder).join(program).canonicalize().ok())?;
    Some(file.parent()?.parent()?.into())
}
