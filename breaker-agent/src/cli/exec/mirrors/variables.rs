//! Collects the variables that a job gets for its mirrors.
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

use tempfile::TempDir;

use crate::config::Environment;

/// The folder is removed when this is dropped.
#[derive(Default)]
pub struct Variables {
    values: BTreeMap<String, String>,
    folder: Option<TempDir>,
}

impl Variables {
    /// Sets the variables for `job`.
    pub fn apply_to(&self, job: &mut Command) {
        // npm and Yarn read a name in any case, so another spelling could win over ours.
        for (other, _) in std::env::vars_os() {
            let mut ours = self.values.keys().filter(|name| name.contains("npm_config_"));
            if ours.any(|name| other.eq_ignore_ascii_case(name)) {
                job.env_remove(other);
            }
        }
        job.envs(&self.values);
    }

    pub(super) fn set(&mut self, name: &str, value: impl Into<String>) {
        self.values.insert(name.into(), value.into());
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
