//! This module works out the path that a request has at an endpoint.
//!
//! As a rule that is the client's path after the endpoint's own, byte for byte. The exception is
//! for npm, whose links to tarballs already hold the path of whichever mirror gave them.

use hyper::{HeaderMap, header::USER_AGENT};

use crate::config::Upstream;

/// Returns what follows the endpoint's own path.
pub fn after_base<'a>(upstream: &'a Upstream, path: &'a str, headers: &HeaderMap) -> &'a str {
    let bases = upstream.endpoints.iter().map(|endpoint| endpoint.location.base.as_str());
    let is_npm =
        || headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"npm/"));
    if path.ends_with(".tgz") && is_npm() { tarball(bases, path) } else { path }
}

/// `--replace-registry-host` keeps the whole path of a link. The `/-/` right after a base shows that
/// it is no base at all, but a package of the same name.
fn tarball<'a>(bases: impl Iterator<Item = &'a str>, path: &'a str) -> &'a str {
    let rests = bases.filter_map(|base| path.strip_prefix(base));
    let rests = rests.filter(|rest| rest.starts_with('/') && !rest.starts_with("/-/"));
    rests.min_by_key(|rest| rest.len()).unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tarball_loses_a_mirrors_path_but_not_its_packages_name() {
        for (path, wanted) in [
            ("/npm/x/-/x-1.tgz", "/x/-/x-1.tgz"),
            ("/npm/x.tgz", "/x.tgz"),
            ("/npm/npm/-/npm-1.tgz", "/npm/-/npm-1.tgz"),
            ("/npm/-/npm-1.tgz", "/npm/-/npm-1.tgz"),
            ("/npm-run/-/npm-run-1.tgz", "/npm-run/-/npm-run-1.tgz"),
            ("/repo/js/@a/x/-/x-1.tgz", "/@a/x/-/x-1.tgz"),
        ] {
            assert_eq!(tarball(["", "/npm", "/repo/js"].into_iter(), path), wanted);
        }
    }
}
