//! This module works out the path that a request has at an endpoint.
//!
//! As a rule that is the client's path after the endpoint's own, byte for byte. The exceptions are
//! for package managers, whose links already hold the path of whichever mirror gave them.

use std::borrow::Cow;

use hyper::{HeaderMap, header::USER_AGENT};

use crate::config::Upstream;

/// Returns what goes first, and what follows it. `base` is the endpoint's own path.
pub fn at_endpoint<'a>(
    upstream: &'a Upstream,
    base: &'a str,
    path: &'a str,
    headers: &HeaderMap,
) -> (&'a str, Cow<'a, str>) {
    let bases = upstream.endpoints.iter().map(|endpoint| endpoint.location.base.as_str());
    let is_npm =
        || headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"npm/"));
    if !upstream.mount.is_empty() {
        let (base, rest) = beside(bases, base, path);
        (base, if rest.starts_with('/') { rest.into() } else { format!("/{rest}").into() })
    } else if path.ends_with(".tgz") && is_npm() {
        (base, tarball(bases, path).into())
    } else {
        (base, path.into())
    }
}

/// `--replace-registry-host` keeps the whole path of a link. The `/-/` right after a base shows that
/// it is no base at all, but a package of the same name.
fn tarball<'a>(bases: impl Iterator<Item = &'a str>, path: &'a str) -> &'a str {
    let rests = bases.filter_map(|base| path.strip_prefix(base));
    let rests = rests.filter(|rest| rest.starts_with('/') && !rest.starts_with("/-/"));
    rests.min_by_key(|rest| rest.len()).unwrap_or(path)
}

/// Finds the mirror whose path has most in common with `path`, and takes the same way from `base`
/// as leads from there to `path`. The first mirror's own path always wins.
fn beside<'a>(
    bases: impl Iterator<Item = &'a str>,
    base: &'a str,
    path: &'a str,
) -> (&'a str, &'a str) {
    let ways = bases.enumerate().map(|(index, other)| {
        let pairs = other.split('/').zip(path.split(['/', '?'])).skip(1);
        let shared: usize =
            pairs.take_while(|(a, b)| a == b).map(|(segment, _)| segment.len() + 1).sum();
        let up = other[shared..].matches('/').count();
        ((index == 0 && up == 0, shared, std::cmp::Reverse(index)), up, &path[shared..])
    });
    let (_, up, rest) =
        ways.max_by_key(|&(rank, ..)| rank).unwrap_or((Default::default(), 0, path));
    ((0..up).fold(base, |base, _| base.rsplit_once('/').map_or("", |(parent, _)| parent)), rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_moved_from_the_mirror_that_linked_to_it_to_the_one_that_is_asked() {
        let bases = ["/pypi/simple", "/repo/py/simple"];
        for (path, first, second) in [
            ("/pypi/simple/demo/?x", "/pypi/simple/demo/?x", "/repo/py/simple/demo/?x"),
            ("/pypi/files/demo.whl", "/pypi/files/demo.whl", "/repo/py/files/demo.whl"),
            ("/repo/py/files/demo.whl", "/pypi/files/demo.whl", "/repo/py/files/demo.whl"),
            ("/pypi/simpler", "/pypi/simpler", "/repo/py/simpler"),
            ("/files/demo.whl", "/files/demo.whl", "/repo/files/demo.whl"),
        ] {
            let moved =
                bases.map(|base| <[_; 2]>::from(beside(bases.into_iter(), base, path)).concat());
            assert_eq!(moved, [first, second]);
        }
    }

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
