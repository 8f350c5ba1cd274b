//! This module parses where an endpoint is, from a URL or `host:port`. It keeps the credentials
//! apart from the label, which is all that logs and metrics ever see.

use std::net::IpAddr;

use base64::{Engine, engine::general_purpose::STANDARD};
use hyper::{header::HeaderValue, http::uri::Authority};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use url::Url;

use super::Environment;

const EXAMPLES: &str =
    "write it as \"https://mirror.example.com/path\", or \"db.example.com:5432\" for plain TCP";
/// A variable may hold a whole `user:password`.
const USERINFO: &AsciiSet = &NON_ALPHANUMERIC.remove(b':');

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Http,
    Https,
    Tcp,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    Name(String),
    Ip(IpAddr),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Location {
    /// How it is known in logs, labels and overrides: without credentials or a trailing slash.
    pub label: String,
    pub scheme: Scheme,
    pub host: Host,
    pub port: u16,
    /// Host and port, as the `Host` header has them.
    pub authority: Authority,
    /// Put before each request's path. Empty, or a path with no trailing slash.
    pub base: String,
    pub authorization: Option<HeaderValue>,
}

/// `text` without what may be credentials: anything before an `@`, and any query.
pub fn redact(text: &str) -> String {
    let shown = match text.rsplit_once('@') {
        Some((before, host)) => {
            let scheme = before.find("://").map_or("", |at| &before[..at + 3]);
            format!("{scheme}{host}")
        }
        None => text.to_owned(),
    };
    shown.split('?').next().unwrap_or_default().to_owned()
}

/// The same for the target of a command. It may begin with an upstream's name, such as `@scope`.
pub fn redact_target(target: &str) -> String {
    match target.trim().split_once(':') {
        None => target.trim().into(),
        Some((name, url)) if url.contains("://") => format!("{name}:{}", redact(url)),
        Some(_) => redact(target.trim()),
    }
}

impl Location {
    pub fn parse(template: &str, environment: &Environment) -> Result<Self, String> {
        let template = template.trim();
        let explain = |why: String| format!("{:?}: {why}", redact(template));
        let start = template.find("://").map_or(0, |at| at + 3);
        let path_start = template[start..].find('/').map_or(template.len(), |at| start + at);
        let host_start = template[start..path_start].rfind('@').map_or(start, |at| start + at);
        let userinfo = &template[start..host_start];
        let head = [
            environment.expand(&template[..start], str::to_owned),
            environment
                .expand(userinfo, |secret| utf8_percent_encode(secret, USERINFO).to_string()),
            environment.expand(&template[host_start..path_start], str::to_owned),
        ];
        let head = head.into_iter().collect::<Result<String, _>>().map_err(explain)?;
        let path = &template[path_start..];
        let whole = head.clone() + &environment.expand(path, str::to_owned).map_err(explain)?;
        let mut location = Self::parse_plain(&whole).map_err(explain)?;
        if path.contains("${") {
            // Some registries put the token into the path, so the label keeps the variable's name.
            location.label =
                Self::parse_plain(&head).map_err(explain)?.label + path.trim_end_matches('/');
        }
        Ok(location)
    }

    fn parse_plain(text: &str) -> Result<Self, String> {
        let is_url = text.contains("://");
        let url = if is_url { Url::parse(text) } else { Url::parse(&format!("tcp://{text}")) };
        let url = url.map_err(|error| format!("{error}; {EXAMPLES}"))?;
        let scheme = match url.scheme() {
            "http" => Scheme::Http,
            "https" => Scheme::Https,
            "tcp" => Scheme::Tcp,
            _ => return Err(format!("only http and https are proxied; {EXAMPLES}")),
        };
        let base = url.path().trim_end_matches('/');
        if url.query().is_some() || url.fragment().is_some() || base.replace("/@", "").contains('@')
        {
            return Err(
                "an endpoint has no query or fragment; in a password, write / ? # as %2F %3F %23"
                    .into(),
            );
        }
        let has_credentials = !url.username().is_empty() || url.password().is_some();
        if scheme == Scheme::Tcp && (has_credentials || !base.is_empty()) {
            return Err(format!("a TCP endpoint has no path or credentials; {EXAMPLES}"));
        }
        let port = url.port_or_known_default().filter(|&port| port != 0);
        let port = port.ok_or_else(|| format!("it needs a scheme or a port; {EXAMPLES}"))?;
        let parsed = url::Host::parse(url.host_str().unwrap_or_default());
        let parsed = parsed.map_err(|error| format!("{error}; {EXAMPLES}"))?;
        let authority = url.port().map_or(parsed.to_string(), |port| format!("{parsed}:{port}"));
        let host = match parsed {
            url::Host::Ipv4(ip) => Host::Ip(ip.into()),
            url::Host::Ipv6(ip) => Host::Ip(ip.to_canonical()),
            url::Host::Domain(name)
                if rustls::pki_types::DnsName::try_from(name.as_str()).is_ok() =>
            {
                Host::Name(name)
            }
            url::Host::Domain(_) => return Err(format!("that is not a host name; {EXAMPLES}")),
        };
        if hyper::http::uri::PathAndQuery::try_from(format!("{base}/")).is_err() {
            return Err("the path holds a character that has to be percent-encoded".into());
        }
        Ok(Self {
            label: if scheme == Scheme::Tcp {
                authority.clone()
            } else {
                format!("{}://{authority}{base}", url.scheme())
            },
            scheme,
            host,
            port,
            authority: authority
                .parse()
                .map_err(|_| format!("that is not a host name; {EXAMPLES}"))?,
            base: base.to_owned(),
            authorization: has_credentials.then(|| basic_authorization(&url)).flatten(),
        })
    }
}

fn basic_authorization(url: &Url) -> Option<HeaderValue> {
    let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let pair: Vec<u8> = percent_decode_str(&pair).collect();
    let mut value = HeaderValue::try_from(format!("Basic {}", STANDARD.encode(pair))).ok()?;
    value.set_sensitive(true);
    Some(value)
}
