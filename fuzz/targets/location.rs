//! An endpoint's label names that same endpoint, without its credentials. A rewritten `Location`
//! leads to the proxy or the endpoint, and never to a third host.
#![no_main]

use breaker_agent::{
    config::{Environment, Location},
    rewrite_location,
};
use url::Url;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (endpoint, redirect) = text.split_once('\n').unwrap_or(("https://a.example.com/v2", text));
    let parse = |text: &str| Location::parse(text, &Environment::default());
    let Ok(endpoint) = parse(endpoint) else { return };
    assert_eq!(parse(&endpoint.label), Ok(Location { authorization: None, ..endpoint.clone() }));

    let Some(rewritten) = rewrite_location(redirect, &endpoint, "proxy") else { return };
    let Ok(url) = Url::parse(&rewritten) else { return };
    let hosts = ["proxy", endpoint.authority.host()];
    assert!(hosts.contains(&url.host_str().unwrap()), "{rewritten}");
});
