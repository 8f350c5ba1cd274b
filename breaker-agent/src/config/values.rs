//! This module holds the types of single values. Each is parsed from text, so a file, a flag and a
//! variable read alike.

use std::{
    fmt,
    marker::PhantomData,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use breaker_core::{BreakOn, HostPattern, Liveness, NamePattern, Range, Refuse};
use hyper::{Method, StatusCode};
use ipnet::IpNet;
use serde::{Deserialize, Deserializer, de};

use super::redact;

const LONGEST_DURATION: Duration = Duration::from_secs(365 * 86_400);

pub trait FromText: Sized {
    /// What to write instead, for error messages.
    fn expected() -> String;
    /// `text` is trimmed.
    fn from_trimmed(text: &str) -> Option<Self>;

    fn from_text(text: &str) -> Result<Self, String> {
        Self::from_trimmed(text.trim()).ok_or_else(|| {
            format!("{:?} is not valid here; use {}", redact(text), Self::expected())
        })
    }
}

/// Any TOML scalar, read by [`FromText`].
#[derive(Clone, Copy, Debug)]
pub struct Scalar<T>(pub T);

impl<'de, T: FromText> Deserialize<'de> for Scalar<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<T>(PhantomData<T>);
        impl<T: FromText> de::Visitor<'_> for Visitor<T> {
            type Value = Scalar<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&T::expected())
            }
            fn visit_str<E: de::Error>(self, value: &str) -> Result<Scalar<T>, E> {
                T::from_text(value).map(Scalar).map_err(E::custom)
            }
            fn visit_bool<E: de::Error>(self, value: bool) -> Result<Scalar<T>, E> {
                self.visit_str(&value.to_string())
            }
            fn visit_i64<E: de::Error>(self, value: i64) -> Result<Scalar<T>, E> {
                self.visit_str(&value.to_string())
            }
            fn visit_f64<E: de::Error>(self, value: f64) -> Result<Scalar<T>, E> {
                self.visit_str(&value.to_string())
            }
        }
        deserializer.deserialize_any(Visitor(PhantomData))
    }
}

/// The candidate that `word` is most likely a slip for.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let scored = candidates
        .into_iter()
        .map(|name| (strsim::jaro_winkler(&word, &name.to_lowercase()), name));
    scored
        .filter(|(score, _)| *score > 0.75)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}

/// One of a fixed set of words, in any letter case.
pub trait Word: Copy + PartialEq + 'static {
    const WORDS: &[(&str, Self)];

    fn word(self) -> &'static str {
        Self::WORDS.iter().find(|(_, value)| *value == self).map_or("", |(word, _)| word)
    }
}

impl<T: Word> FromText for T {
    fn expected() -> String {
        let words: Vec<_> = T::WORDS.iter().map(|(word, _)| *word).collect();
        format!("one of {}", words.join(", "))
    }

    fn from_trimmed(text: &str) -> Option<Self> {
        T::WORDS.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|(_, value)| *value)
    }
}

impl Word for bool {
    const WORDS: &[(&str, Self)] = &[
        ("true", true),
        ("false", false),
        ("1", true),
        ("0", false),
        ("yes", true),
        ("no", false),
        ("on", true),
        ("off", false),
    ];
}

impl Word for Liveness {
    const WORDS: &[(&str, Self)] = &[
        ("naive", Self::Naive),
        ("leaky", Self::Leaky),
        ("rate", Self::Rate),
        ("ignore", Self::Ignore),
    ];
}

impl Word for Refuse {
    const WORDS: &[(&str, Self)] = &[
        ("auto", Self::Auto),
        ("open", Self::Open),
        ("unreachable", Self::Unreachable),
        ("never", Self::Never),
    ];
}

/// The version of HTTP that is spoken to an upstream's endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// HTTP/1.1, except over TLS for gRPC, or to a server that speaks only HTTP/2.
    Auto,
    Http1,
    Http2,
}

impl Word for Protocol {
    const WORDS: &[(&str, Self)] =
        &[("auto", Self::Auto), ("http1", Self::Http1), ("http2", Self::Http2)];
}

/// An entry of `break_on`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    NetworkError,
    Timeout,
    Silence,
    Http4xx,
    Http429,
    Http5xx,
}

impl Word for Class {
    const WORDS: &[(&str, Self)] = &[
        ("network_error", Self::NetworkError),
        ("timeout", Self::Timeout),
        ("silence", Self::Silence),
        ("http_4xx", Self::Http4xx),
        ("http_429", Self::Http429),
        ("http_5xx", Self::Http5xx),
    ];
}

impl Class {
    pub fn flag(self, break_on: &mut BreakOn) -> &mut bool {
        match self {
            Self::NetworkError => &mut break_on.network_error,
            Self::Timeout => &mut break_on.timeout,
            Self::Silence => &mut break_on.silence,
            Self::Http4xx => &mut break_on.http_4xx,
            Self::Http429 => &mut break_on.http_429,
            Self::Http5xx => &mut break_on.http_5xx,
        }
    }
}

pub fn break_on_names(mut break_on: BreakOn) -> Vec<&'static str> {
    Class::WORDS
        .iter()
        .filter(|(_, class)| *class.flag(&mut break_on))
        .map(|(word, _)| *word)
        .collect()
}

/// A whole number of at least `MIN`.
#[derive(Clone, Copy, Debug)]
pub struct Count<const MIN: u32 = 1>(pub u32);

impl<const MIN: u32> FromText for Count<MIN> {
    fn expected() -> String {
        format!("a whole number from {MIN} to {}", u32::MAX)
    }

    fn from_trimmed(text: &str) -> Option<Self> {
        text.parse().ok().filter(|count| *count >= MIN).map(Self)
    }
}

impl<const MIN: u32> From<Count<MIN>> for u32 {
    fn from(count: Count<MIN>) -> Self {
        count.0
    }
}

/// A number above 0 and at most `MAX`.
#[derive(Clone, Copy, Debug)]
pub struct Amount<const MAX: u32 = 1_000_000>(pub f64);

impl<const MAX: u32> FromText for Amount<MAX> {
    fn expected() -> String {
        format!("a number above 0 and at most {MAX}")
    }

    fn from_trimmed(text: &str) -> Option<Self> {
        text.parse().ok().filter(|amount| *amount > 0.0 && *amount <= f64::from(MAX)).map(Self)
    }
}

impl<const MAX: u32> From<Amount<MAX>> for f64 {
    fn from(amount: Amount<MAX>) -> Self {
        amount.0
    }
}

/// A duration of at least `MIN_MS` milliseconds.
#[derive(Clone, Copy, Debug)]
pub struct Seconds<const MIN_MS: u64 = 1>(pub Duration);

impl<const MIN_MS: u64> FromText for Seconds<MIN_MS> {
    fn expected() -> String {
        format!("seconds (30, 0.5) or text (\"500ms\", \"2m\"), from {MIN_MS} ms to a year")
    }

    fn from_trimmed(text: &str) -> Option<Self> {
        let duration = match text.parse::<f64>() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok()?,
            // In lower case, since "5M" would be five months.
            Err(_) => sum_of_terms(&text.to_lowercase())?,
        };
        (Duration::from_millis(MIN_MS)..=LONGEST_DURATION)
            .contains(&duration)
            .then_some(Self(duration))
    }
}

impl<const MIN_MS: u64> From<Seconds<MIN_MS>> for Duration {
    fn from(seconds: Seconds<MIN_MS>) -> Self {
        seconds.0
    }
}

impl<const MIN_MS: u64> From<Seconds<MIN_MS>> for Option<Duration> {
    fn from(seconds: Seconds<MIN_MS>) -> Self {
        Some(seconds.0)
    }
}

impl<const MIN_MS: u64> From<OrOff<Seconds<MIN_MS>>> for Option<Duration> {
    fn from(limit: OrOff<Seconds<MIN_MS>>) -> Self {
        limit.0.map(Duration::from)
    }
}

/// Parses text such as "1h 30m". humantime panics if its own sum overflows by a carry of
/// nanoseconds, so it is given one term at a time.
fn sum_of_terms(text: &str) -> Option<Duration> {
    let (mut sum, mut rest) = (Duration::ZERO, text);
    loop {
        let unit = rest.find(char::is_alphabetic)?;
        let end =
            rest[unit..].find(|c: char| c.is_ascii_digit()).map_or(rest.len(), |at| unit + at);
        sum = sum.checked_add(humantime::parse_duration(&rest[..end]).ok()?)?;
        rest = &rest[end..];
        if rest.is_empty() {
            return Some(sum);
        }
    }
}

impl FromText for String {
    fn expected() -> String {
        "text".into()
    }

    fn from_trimmed(text: &str) -> Option<Self> {
        Some(text.into())
    }
}

impl FromText for PathBuf {
    fn expected() -> String {
        "a path".into()
    }

    fn from_trimmed(text: &str) -> Option<Self> {
        (!text.is_empty()).then(|| text.into())
    }
}

impl FromText for SocketAddr {
    fn expected() -> String {
        "an address and port, such as \"127.0.0.1:4000\" or \"[::1]:4000\"".into()
    }

    fn from_trimmed(text: &str) -> Option<Self> {
        match text.to_lowercase().strip_prefix("localhost:") {
            Some(port) => Some(Self::new(Ipv4Addr::LOCALHOST.into(), port.parse().ok()?)),
            None => text.parse().ok(),
        }
    }
}

/// A value, or `"off"`.
#[derive(Clone, Debug)]
pub struct OrOff<T>(pub Option<T>);

impl<T: FromText> FromText for OrOff<T> {
    fn expected() -> String {
        format!("{}, or \"off\"", T::expected())
    }

    fn from_trimmed(text: &str) -> Option<Self> {
        if bool::from_trimmed(text) == Some(false) {
            Some(Self(None))
        } else {
            Some(Self(Some(T::from_trimmed(text)?)))
        }
    }
}

impl FromText for Method {
    fn expected() -> String {
        "an HTTP method, such as \"GET\" or \"HEAD\"".into()
    }

    fn from_trimmed(text: &str) -> Option<Self> {
        text.to_uppercase().parse().ok()
    }
}

impl FromText for StatusCode {
    fn expected() -> String {
        "an HTTP status from 200 to 599".into()
    }

    fn from_trimmed(text: &str) -> Option<Self> {
        text.parse().ok().filter(|status: &Self| (200..600).contains(&status.as_u16()))
    }
}

impl FromText for Range {
    fn expected() -> String {
        "an address or CIDR, with or without a port: \"10.0.0.0/8\", \"10.0.0.0/8:443\", \"[fd00::/8]:443\"".into()
    }

    fn from_trimmed(text: &str) -> Option<Self> {
        let network = |text: &str| {
            let text = text.replace(['[', ']'], "");
            text.parse::<IpNet>()
                .ok()
                .or_else(|| Some(text.parse::<IpAddr>().ok()?.to_canonical().into()))
        };
        if !text.starts_with('[')
            && let Some(network) = network(text)
        {
            return Some(Self { network, port: None });
        }
        match text.rsplit_once(':').filter(|(_, port)| !port.contains([']', '/'])) {
            Some((host, port)) => {
                Some(Self { network: network(host)?, port: Some(port.parse().ok()?) })
            }
            None => Some(Self { network: network(text)?, port: None }),
        }
    }
}

impl FromText for HostPattern {
    fn expected() -> String {
        "an address, CIDR or host name, with or without a port: \"10.0.0.0/8\", \"[fd00::/8]:443\", \"db.example.com:5432\", \"*.example.com\"".into()
    }

    fn from_trimmed(text: &str) -> Option<Self> {
        if let Some(range) = Range::from_trimmed(text) {
            return Some(Self::Range(range));
        }
        let (name, port) = match text.split_once(':') {
            Some((name, port)) => (name, Some(port.parse().ok()?)),
            None => (text, None),
        };
        let (star, host) = name.strip_prefix("*.").map_or(("", name), |domain| ("*.", domain));
        // A slip in an address, such as 10.0.0.256, is not taken for a name by this parser.
        let url::Host::Domain(host) = url::Host::parse(host.trim_end_matches('.')).ok()? else {
            return None;
        };
        let is_name = host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        is_name.then(|| Self::Name(NamePattern { name: format!("{star}{host}"), port }))
    }
}

/// A value of `--max-wait`. With no host, it is for all.
#[derive(Clone, Debug)]
pub struct MaxWait {
    pub host: Option<HostPattern>,
    pub limit: Duration,
}

impl FromText for MaxWait {
    fn expected() -> String {
        "a duration of at least 1 s, alone or after a host: 2m, registry.example.com=30s".into()
    }

    fn from_trimmed(text: &str) -> Option<Self> {
        let (host, limit) = match text.split_once('=') {
            Some((host, limit)) => (Some(HostPattern::from_trimmed(host.trim())?), limit),
            None => (None, text),
        };
        Some(Self { host, limit: Seconds::<1_000>::from_trimmed(limit.trim())?.0 })
    }
}

/// Whose connections the kernel guards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CgroupChoice {
    Pod,
    Pods,
    Host,
    Off,
    Directory(PathBuf),
}

impl FromText for CgroupChoice {
    fn expected() -> String {
        "pod, pods, host, off, or the absolute path of a cgroup v2 directory".into()
    }

    fn from_trimmed(text: &str) -> Option<Self> {
        Some(match text.to_lowercase().as_str() {
            "pod" => Self::Pod,
            "pods" => Self::Pods,
            "host" => Self::Host,
            "off" => Self::Off,
            _ => Self::Directory(text.starts_with('/').then(|| text.into())?),
        })
    }
}
