//! This module rewrites the URLs in a response's `Location`, `Content-Location` and `Link` headers.
//! One that points at the endpoint is turned to the proxy, so that the client's next request comes
//! back through it.

use hyper::{
    HeaderMap,
    header::{CONTENT_LOCATION, LINK, LOCATION},
};
use url::Url;

use crate::config::{Location, Scheme};

/// Says whether any header holds a URL that may need rewriting.
pub fn are_in(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| [LOCATION, CONTENT_LOCATION, LINK].contains(name))
}

/// `proxy` is the host that the client called us by.
pub fn rewrite(headers: &mut HeaderMap, endpoint: &Location, proxy: &str) {
    let one = |target: &str| rewrite_location(target, endpoint, proxy);
    for (name, value) in headers.iter_mut() {
        let rewritten = str::from_utf8(value.as_bytes()).ok().and_then(|text| match *name {
            LOCATION | CONTENT_LOCATION => one(text),
            LINK => Some(in_link_header(text, one)),
            _ => None,
        });
        if let Some(rewritten) = rewritten.and_then(|text| text.try_into().ok()) {
            *value = rewritten;
        }
    }
}

/// Each target stands in angle brackets (RFC 8288), which a quoted parameter may hold too.
fn in_link_header(text: &str, rewrite: impl Fn(&str) -> Option<String>) -> String {
    let (mut result, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once('<') {
        result.extend([before, "<"]);
        let is_quoted = (result.matches('"').count() - result.matches("\\\"").count()) % 2 == 1;
        let end = after.find('>').filter(|_| !is_quoted).unwrap_or(0);
        result += rewrite(&after[..end]).as_deref().unwrap_or(&after[..end]);
        rest = &after[end..];
    }
    result + rest
}

/// The path on the proxy that a rewritten `Location` leads to, from a request for `path`.
pub fn follow_up(headers: &HeaderMap, proxy: &str, path: &str) -> Option<String> {
    let here = Url::parse(&format!("http://{proxy}{path}")).ok()?;
    let next = here.join(headers.get(LOCATION)?.to_str().ok()?).ok()?;
    (next.origin() == here.origin()).then(|| next.path().into())
}

/// Where the client should go for a `Location` from `endpoint`, if not there. `proxy` is the host
/// that the client called us by.
pub fn rewrite_location(location: &str, endpoint: &Location, proxy: &str) -> Option<String> {
    // A server that builds its links from `X-Forwarded-Host` names the proxy, with its own path.
    let after_proxy = location.strip_prefix("http://").and_then(|rest| rest.strip_prefix(proxy));
    if let Some(path) = after_proxy.filter(|path| path.starts_with('/') && !path.starts_with("//"))
    {
        return rewrite_location(path, endpoint, proxy)
            .filter(|rewritten| rewritten.starts_with(&location[..location.len() - path.len()]));
    }
    let (scheme, default_port) =
        if endpoint.scheme == Scheme::Https { ("https:", 443) } else { ("http:", 80) };
    let has_scheme =
        location.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme));
    let (path, absolute) = match location[if has_scheme { scheme.len() } else { 0 }..]
        .strip_prefix("//")
    {
        Some(rest) => {
            let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
            let authority: hyper::http::uri::Authority = authority.parse().ok()?;
            let is_endpoint = authority.host().eq_ignore_ascii_case(endpoint.authority.host())
                && authority.port_u16().unwrap_or(default_port) == endpoint.port;
            (is_endpoint.then_some(path)?, true)
        }
        None => (location.starts_with('/').then_some(location)?, false),
    };
    let rest = path
        .strip_prefix(&endpoint.base)
        .filter(|rest| rest.is_empty() || rest.starts_with(['/', '?', '#']));
    match rest {
        Some(_) if !absolute && endpoint.base.is_empty() => None,
        Some(rest) => {
            Some(format!("http://{proxy}{}{rest}", if rest.starts_with('/') { "" } else { "/" }))
        }
        // It lies outside the base, where the proxy cannot take the client.
        None => (!has_scheme).then(|| format!("{scheme}//{}{path}", endpoint.authority)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Environment;

    fn rewritten(endpoint: &str, location: &str) -> String {
        let endpoint = Location::parse(endpoint, &Environment::default()).unwrap();
        rewrite_location(location, &endpoint, "proxy:1").unwrap_or(location.into())
    }

    #[test]
    fn a_location_under_the_endpoint_comes_back_to_the_proxy() {
        let endpoint = "https://a.example.com/pypi";
        assert_eq!(
            rewritten(endpoint, "https://a.example.com/pypi/x%2F?y"),
            "http://proxy:1/x%2F?y"
        );
        assert_eq!(rewritten(endpoint, "HTTPS://A.example.com:443/pypi"), "http://proxy:1/");
        assert_eq!(rewritten(endpoint, "http://proxy:1/pypi/x"), "http://proxy:1/x");
        assert_eq!(rewritten(endpoint, "//a.example.com/pypi?q"), "http://proxy:1/?q");
        assert_eq!(
            rewritten(endpoint, "/pypi//evil.example.com"),
            "http://proxy:1//evil.example.com"
        );
        assert_eq!(
            rewritten("http://a.example.com", "http://a.example.com?q"),
            "http://proxy:1/?q"
        );
    }

    #[test]
    fn any_other_location_still_leads_where_it_did() {
        let endpoint = "https://a.example.com/pypi";
        for location in [
            "https://a.example.com.example.net/pypi/x",
            "https://a.example.com:8443/pypi/x",
            "http://a.example.com/pypi/x",
            "https://a.example.com/pypix",
            "http://proxy:1/x",
            "http://proxy:10/pypi/x",
            "../x",
            "é",
        ] {
            assert_eq!(rewritten(endpoint, location), location);
        }
        assert_eq!(rewritten(endpoint, "/login"), "https://a.example.com/login");
        assert_eq!(rewritten("http://a.example.com", "/login"), "/login");
    }

    #[test]
    fn every_target_of_a_link_header_is_rewritten_and_no_parameter() {
        let endpoint =
            Location::parse("http://a.example.com/base", &Environment::default()).unwrap();
        let text = r#"</base/p?n=2>; rel="next"; title="a </base/b> \" <", <https://b.example.com/>, </base>"#;
        assert_eq!(
            in_link_header(text, |target| rewrite_location(target, &endpoint, "proxy:1")),
            r#"<http://proxy:1/p?n=2>; rel="next"; title="a </base/b> \" <", <https://b.example.com/>, <http://proxy:1/>"#
        );
    }
}
