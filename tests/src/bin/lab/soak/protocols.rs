//! Healthy upstreams that take the proxy's other paths: TLS, HTTP/2, gRPC, and a name with several
//! addresses. None of their requests may fail, though servers send GOAWAY and one address is bad.

use breaker_tests::{Authority, Server, Tuning};

use super::Storm;

pub const TLS: &str = "127.0.0.1:4031";
pub const HTTP2: &str = "127.0.0.1:4032";
pub const SEVERAL: &str = "127.0.0.1:4033";
pub const PROXIES: [&str; 3] = [TLS, HTTP2, SEVERAL];
pub const ADDRESSES: [&str; 4] =
    ["192.0.2.31:443", "192.0.2.32:80", "192.0.2.33:80", "192.0.2.34:80"];

pub fn config() -> String {
    format!(
        "[upstreams.tls]\nlisten = {TLS:?}\nendpoints = ['https://tls.example.com']\nca_file = 'ca.pem'\n\
         [upstreams.http2]\nlisten = {HTTP2:?}\nendpoints = ['http://192.0.2.32']\nprotocol = 'http2'\n\
         [upstreams.several]\nlisten = {SEVERAL:?}\nendpoints = ['http://several.example.com']\n"
    )
}

pub fn start(storm: &Storm) -> [Server; 4] {
    let authority = Authority::new();
    storm.lab.write("ca.pem", authority.pem());
    storm.dns.set("tls.example.com", &["192.0.2.31"]);
    // Nothing listens on the third.
    storm.dns.set("several.example.com", &["192.0.2.33", "192.0.2.34", "192.0.2.35"]);
    let tuning = Tuning { max_streams: Some(2), goaway_after: Some(50), refuse_every: None };
    let mut tls = Some(authority.acceptor("tls.example.com", &["h2", "http/1.1"]));
    // Only the first speaks TLS.
    ADDRESSES.map(|address| Server::start_tuned(address, tls.take(), tuning))
}
