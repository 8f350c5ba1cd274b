//! Settings for npm, pnpm and Yarn. They read the same registries, so a mirror for one of them
//! serves the others too, unless they have their own.

use std::{fs, io, path::PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::{
    Choice, Mirror,
    flag::Tool,
    variables::{Variables, installation_of},
};
use crate::config::{Environment, Scheme};

const GLOBAL_CONFIG: &str = "npm_config_globalconfig";
const USER_CONFIG: &str = "npm_config_userconfig";
const REPLACE_HOST: &str = "npm_config_replace_registry_host";
const PLAIN_HTTP_HOSTS: &str = "YARN_UNSAFE_HTTP_WHITELIST";
const LOCKFILES: [&str; 2] = ["package-lock.json", "npm-shrinkwrap.json"];
/// A job may change to a project's folder before it installs.
const LOCKFILE_DEPTH: usize = 4;

/// Does nothing unless one of the three has a mirror.
pub fn set_up(
    variables: &mut Variables,
    choices: &[Choice],
    environment: &Environment,
) -> io::Result<()> {
    let own = |tool| choices.iter().find(|choice| choice.list.tool == tool);
    let Some(npm) = own(Tool::Npm).or(own(Tool::Pnpm)).or(own(Tool::Yarn)) else { return Ok(()) };
    let [pnpm, yarn] = [Tool::Pnpm, Tool::Yarn].map(|tool| own(tool).unwrap_or(npm).mirror());
    let get = |name: &str| environment.get(name).or(environment.get(&name.to_uppercase()));

    // Yarn 1, and pnpm before version 11, read npm's variable.
    variables.set("npm_config_registry", registry(npm.mirror()));
    variables.set("pnpm_config_registry", registry(pnpm));
    set_up_yarn(variables, yarn, environment);
    if let (None, Some(locked)) = (get(REPLACE_HOST), locked_mirror(npm)) {
        variables.set(REPLACE_HOST, locked);
    }

    let keys: String = [npm.mirror(), pnpm].into_iter().filter_map(login).collect();
    if !keys.is_empty() {
        let usual = || Some(installation_of("node", environment)?.join("etc/npmrc"));
        let original = get(GLOBAL_CONFIG).map(PathBuf::from).or_else(usual);
        extend_config(variables, GLOBAL_CONFIG, original, &keys)?;
    }
    // Yarn 1 lets a variable name only the user's own file. A copy of that hides what the job itself
    // adds to the original, so it is made only where Yarn is asked for by name.
    if let Some(keys) = own(Tool::Yarn).and_then(|_| login(npm.mirror())) {
        let usual = || Some(PathBuf::from(environment.get("HOME")?).join(".npmrc"));
        let original = get(USER_CONFIG).map(PathBuf::from).or_else(usual);
        let always = format!("{}:always-auth=true\n", key_of(npm.mirror()));
        extend_config(variables, USER_CONFIG, original, &(keys + &always))?;
    }
    Ok(())
}

/// Its URL without credentials. npm would not send those for tarballs, and pnpm would print them.
fn registry(mirror: &Mirror) -> String {
    if mirror.location.authorization.is_some() {
        mirror.plain_url() + "/"
    } else {
        mirror.url.clone()
    }
}

/// What begins the name of each setting that is for this registry alone.
fn key_of(mirror: &Mirror) -> String {
    format!("//{}{}/", mirror.location.authority, mirror.location.base)
}

/// The line of an `.npmrc` with its credentials. As a variable, `sh` would drop it for its slashes.
fn login(mirror: &Mirror) -> Option<String> {
    Some(format!("\n{}:_auth=\"{}\"\n", key_of(mirror), mirror.encoded_credentials()?))
}

/// Points `variable` at a copy of the `original` file, with more `lines`.
fn extend_config(
    variables: &mut Variables,
    variable: &str,
    original: Option<PathBuf>,
    lines: &str,
) -> io::Result<()> {
    let text = original.and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default();
    let copy = variables.path(variable)?;
    fs::write(&copy, text + lines)?;
    variables.set(variable, copy.to_string_lossy());
    Ok(())
}

/// For Yarn 2 and later.
fn set_up_yarn(variables: &mut Variables, mirror: &Mirror, environment: &Environment) {
    variables.set("YARN_NPM_REGISTRY_SERVER", mirror.plain_url());
    if let Some(pair) = mirror.encoded_credentials() {
        variables.set("YARN_NPM_AUTH_IDENT", pair);
        variables.set("YARN_NPM_ALWAYS_AUTH", "true");
    }
    if mirror.location.scheme == Scheme::Http {
        let hosts = environment.get(PLAIN_HTTP_HOSTS).into_iter();
        let hosts = Vec::from_iter(hosts.chain([mirror.location.authority.host()]));
        variables.set(PLAIN_HTTP_HOSTS, hosts.join(","));
    }
}

/// A mirror that was ruled out and that a lockfile links to, so that npm takes those links to the
/// chosen one. npm replaces just one host, by default the public registry's, so that stays otherwise.
fn locked_mirror(choice: &Choice) -> Option<String> {
    let (skipped, chosen) = (choice.split().0, &choice.mirror().location);
    skipped.first()?;
    let is_own = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        entry.depth() == 0 || !(name.starts_with('.') || name == "node_modules")
    };
    let entries = WalkDir::new(".").max_depth(LOCKFILE_DEPTH).into_iter().filter_entry(is_own);
    let is_lockfile = |entry: &DirEntry| {
        entry.file_type().is_file() && LOCKFILES.iter().any(|&name| entry.file_name() == name)
    };
    let lockfiles = entries.flatten().filter(is_lockfile);
    let locked = lockfiles.flat_map(|entry| fs::read_to_string(entry.path())).find_map(|text| {
        skipped.iter().find(|mirror| text.contains(&format!("\"{}/", mirror.plain_url())))
    })?;
    // Every npm can replace a host, but only a recent one can replace a path too.
    let keeps_path = locked.location.base == chosen.base;
    Some(if keeps_path { locked.location.authority.host().into() } else { locked.plain_url() })
}
