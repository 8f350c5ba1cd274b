//! Takes the proxy's port out of the lockfiles that a job has written, since it ends with the job.
//!
//! Some tools record the index that they were given, or resolve its relative links against it. No
//! answer of the proxy's can prevent that, so the first mirror's URL is put in afterwards.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use walkdir::{DirEntry, WalkDir};

use super::mirrors::{Ports, origin};
use crate::config::Config;

const MAX_DEPTH: usize = 6;
/// A file's time comes from a coarser clock than ours.
const CLOCK_SLACK: Duration = Duration::from_secs(2);
const SKIPPED: [&str; 4] = ["node_modules", "site-packages", "target", "vendor"];

/// Looks under the working directory. Returns a line about each file that held a port.
pub fn repair(config: &Config, ports: &Ports, started: SystemTime) -> Vec<String> {
    let mut replacements = Vec::new();
    for upstream in config.upstreams.iter().filter(|it| it.mirror_of.is_some()) {
        let Some(&port) = ports.get(&upstream.name) else { continue };
        let first = &upstream.endpoints[0].location;
        // The path in the label may name a variable that holds a token. The token stays out.
        let site = first.label.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
        replacements.push((origin(port) + &upstream.mount, first.label.clone()));
        replacements.push((origin(port), site));
    }
    if replacements.is_empty() {
        return Vec::new();
    }
    let walk = WalkDir::new(".").max_depth(MAX_DEPTH).into_iter().filter_entry(is_worth_a_look);
    let is_new = |entry: &DirEntry| {
        let modified = entry.metadata().ok().and_then(|it| it.modified().ok());
        modified.is_some_and(|modified| modified + CLOCK_SLACK >= started)
    };
    let repair = |entry: DirEntry| {
        let (path, before) = (entry.path(), fs::read_to_string(entry.path()).ok()?);
        let after =
            replacements.iter().fold(before.clone(), |text, (ours, its)| text.replace(ours, its));
        (after != before).then(|| match fs::write(path, after) {
            Ok(()) => format!("{path:?} named the proxy's port, and now names the first mirror"),
            Err(error) => format!("{path:?} names the proxy's port, which is gone: {error}"),
        })
    };
    walk.flatten().filter(|it| it.file_type().is_file() && is_new(it)).filter_map(repair).collect()
}

fn is_worth_a_look(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    if entry.file_type().is_dir() {
        return entry.depth() == 0 || !(name.starts_with('.') || SKIPPED.contains(&&*name));
    }
    let is_list = ["requirements", "constraints"]
        .iter()
        .any(|it| entry.path().to_string_lossy().contains(it));
    name.contains("lock")
        || name.contains("shrinkwrap")
        || name == "Pipfile"
        || (is_list && name.ends_with(".txt"))
}
