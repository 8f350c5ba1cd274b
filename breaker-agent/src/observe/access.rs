//! Who may read, and who may control.
//!
//! A web page cannot control the agent, because control needs a header that holds the token, and
//! no cookie stands in for it. It cannot read the agent by pointing its own name at this address,
//! because its requests carry that name as their `Host`.

use std::net::IpAddr;

use hyper::{
    HeaderMap, StatusCode,
    header::{AUTHORIZATION, HOST},
    http::uri::Authority,
};
use subtle::ConstantTimeEq;

use crate::{api::CLIENT_HEADER, config::Admin};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listener {
    Port,
    /// The file's permissions have done the checking.
    Socket,
}

pub type Denial = (StatusCode, String);

pub fn may_read(listener: Listener, headers: &HeaderMap, config: &Admin) -> Result<(), Denial> {
    // A browser always sends a `Host`.
    let may_be_browser = listener == Listener::Port && !headers.contains_key(CLIENT_HEADER);
    let Some(host) = headers.get(HOST).filter(|_| may_be_browser) else {
        return Ok(());
    };
    let known = Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
        let host = authority.host().trim_end_matches('.');
        host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || config
                .allowed_hosts
                .iter()
                .map(String::as_str)
                .chain(["localhost"])
                .any(|name| name.eq_ignore_ascii_case(host))
    });
    let why =
        "the admin port answers only to an IP address, localhost, or a name in admin.allowed_hosts";
    known.then_some(()).ok_or_else(|| (StatusCode::FORBIDDEN, why.into()))
}

pub fn may_control(listener: Listener, headers: &HeaderMap, config: &Admin) -> Result<(), Denial> {
    if listener == Listener::Socket {
        return Ok(());
    }
    let Some(token) = &config.token else {
        return Err((
            StatusCode::FORBIDDEN,
            "the admin port is read-only; use the control socket, or set admin.token_file".into(),
        ));
    };
    let offered = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    match offered {
        Some((scheme, offered))
            if scheme.eq_ignore_ascii_case("bearer")
                && bool::from(offered.trim().as_bytes().ct_eq(token.0.as_bytes())) =>
        {
            Ok(())
        }
        _ => Err((
            StatusCode::UNAUTHORIZED,
            "wrong or missing token; send it as `Authorization: Bearer TOKEN`".into(),
        )),
    }
}
