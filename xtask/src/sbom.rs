//! A software bill of materials in CycloneDX: what the binary and its hooks are made of.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Value, json};
use xshell::{Shell, cmd};

/// The version of the dashboard's one library.
pub const PREACT: &str = "11.3.0";

pub fn build(sh: &Shell) -> Result<String> {
    let mut crates = BTreeSet::new();
    for manifest in ["breaker-agent/Cargo.toml", "breaker-ebpf/Cargo.toml"] {
        let format = "{p}|{l}";
        let tree = cmd!(sh, "cargo tree --locked --manifest-path {manifest} --edges normal,no-proc-macro --prefix none --format {format}").read()?;
        crates.extend(tree.lines().map(|line| line.trim_end_matches(" (*)").to_owned()));
    }
    let preact = json!({
        "type": "library",
        "name": "preact",
        "version": PREACT,
        "purl": format!("pkg:npm/preact@{PREACT}"),
        "licenses": [{"expression": "MIT"}],
    });
    let document = json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {"component": {"type": "application", "name": "breaker-agent", "version": env!("CARGO_PKG_VERSION")}},
        "components": crates.iter().filter_map(|line| component(line)).chain([preact]).collect::<Vec<_>>(),
    });
    Ok(format!("{document:#}\n"))
}

/// From `NAME vVERSION (PATH)|LICENCE`. Some crates still write `MIT/Apache-2.0`.
fn component(line: &str) -> Option<Value> {
    let (package, licence) = line.rsplit_once('|')?;
    let mut words = package.split(' ');
    let (name, version) = (words.next()?, words.next()?.strip_prefix('v')?);
    Some(json!({
        "type": "library",
        "name": name,
        "version": version,
        "purl": format!("pkg:cargo/{name}@{}", version.replace('+', "%2B")),
        "licenses": [{"expression": licence.replace(" / ", "/").replace('/', " OR ")}],
    }))
}
