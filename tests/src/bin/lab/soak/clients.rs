//! The load, and the promises about what a client gets.

use std::{
    fmt, io,
    net::TcpStream,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread::sleep,
    time::Instant,
};

use breaker_tests::{Dial, Http, Reply, ms, pattern};
use fastrand::Rng;
use sha2::{Digest, Sha256};

use super::{
    Plant, Storm, protocols,
    upstreams::{POOL, SHAKY, STEADY, UNLISTED},
};

#[derive(Clone, Copy, Debug)]
pub struct Route {
    address: &'static str,
    proxied: bool,
}

impl Route {
    pub fn direct(address: &'static str) -> Self {
        Self { address, proxied: false }
    }

    pub fn proxied(address: &'static str) -> Self {
        Self { address, proxied: true }
    }

    fn speaks_grpc(self) -> bool {
        [protocols::TLS, protocols::HTTP2].contains(&self.address)
    }

    fn is_always_healthy(self) -> bool {
        [STEADY.address, STEADY.proxy, UNLISTED].contains(&self.address)
            || protocols::PROXIES.contains(&self.address)
    }
}

/// One for each client.
pub fn routes() -> Vec<Route> {
    let direct = SHAKY.iter().map(|upstream| upstream.address).chain([STEADY.address, UNLISTED]);
    let shaky = SHAKY.iter().map(|upstream| upstream.proxy);
    let proxied =
        shaky.chain([STEADY.proxy; 4]).chain([POOL; 3]).chain(protocols::PROXIES.repeat(3));
    direct.map(Route::direct).chain(proxied.map(Route::proxied)).collect()
}

#[derive(Default)]
pub struct Tally {
    whole: AtomicU64,
    failed: AtomicU64,
    posts: AtomicU64,
    pub recoveries: AtomicU64,
    /// In milliseconds.
    pub slowest_recovery: AtomicU64,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { whole, failed, posts, recoveries, slowest_recovery } = self;
        writeln!(
            f,
            "{whole:?} bodies were checked, {failed:?} requests met a fault, and {posts:?} were POSTs"
        )?;
        write!(
            f,
            "{recoveries:?} upstreams were healed, and the slowest was reachable after {slowest_recovery:?} ms"
        )
    }
}

#[derive(Debug, PartialEq)]
pub enum Served {
    Whole,
    /// The status, and what it said.
    Otherwise(u16, String),
}

pub fn connect(storm: &Storm, route: Route) -> io::Result<Http> {
    let stream = if route.proxied {
        TcpStream::connect(route.address)
    } else {
        storm.lab.connect(route.address, ms(600))
    };
    // The healthy routes' clients outwait a freeze, to see what the agent then says.
    let patience = ms(if route.is_always_healthy() { 10_000 } else { 2_000 });
    Ok(Http::try_over(stream?, route.speaks_grpc())
        .map_err(io::Error::other)?
        .patient_for(patience))
}

/// A 200 that arrives to its end has to be exactly right.
fn judge(reply: &Reply, expected: &[u8]) -> Served {
    if reply.status != 200 {
        return Served::Otherwise(reply.status, reply.text());
    }
    if reply.header("content-type") == "text/event-stream" {
        assert_eq!(
            reply.text(),
            "data: 0\n\ndata: 1\n\ndata: 2\n\ndata: 3\n\n",
            "a stream is corrupt"
        );
        return Served::Otherwise(200, "a slow stream".into());
    }
    assert!(reply.body == expected, "a body of {} bytes is corrupt", expected.len());
    Served::Whole
}

pub fn download(http: &mut Http, length: usize) -> Result<Served, String> {
    let reply = http.try_request("GET", &format!("/bytes/{length}"), &[], "")?;
    Ok(judge(&reply, &pattern(length).collect::<Vec<_>>().concat()))
}

/// So that a freeze finds requests in flight. The body is the server's address.
fn slow(http: &mut Http) -> Result<Served, String> {
    let reply = http.try_request("GET", "/delay/100", &[], "")?;
    let mut others =
        SHAKY.iter().map(|upstream| upstream.address).chain([UNLISTED]).chain(protocols::ADDRESSES);
    let sender = others.find(|&address| reply.body == address).unwrap_or(STEADY.address);
    Ok(judge(&reply, sender.as_bytes()))
}

fn call(http: &mut Http) -> Result<Served, String> {
    static CALLS: AtomicU64 = AtomicU64::new(0);
    let (path, headers) = (
        format!("/{}/grpc/0", CALLS.fetch_add(1, Relaxed)),
        [("content-type", "application/grpc")],
    );
    let reply = http.try_request("POST", &path, &headers, "call")?;
    assert!(reply.status != 200 || reply.trailers["grpc-status"] == "0", "a call lost its status");
    Ok(judge(&reply, b"message"))
}

fn upload(storm: &Storm, http: &mut Http, length: usize) -> Result<Served, String> {
    let id = storm.tally.posts.fetch_add(1, Relaxed);
    // Half have no body, since then only the method forbids sending one again.
    let (path, body) =
        (format!("/{id}/digest"), format!("{id} ").repeat(length / 8 * (id as usize % 2)));
    if storm.plant == Some(Plant::DuplicatePost) && id.is_multiple_of(100) {
        http.try_request("POST", &path, &[], &body)?;
    }
    let reply = http.try_request("POST", &path, &[], &body)?;
    Ok(judge(&reply, format!("{:x}", Sha256::digest(body)).as_bytes()))
}

pub fn load(storm: &Storm, route: Route, mut random: Rng) {
    let mut kept = None;
    while storm.rages() {
        sleep(ms(random.u64(..30)));
        let (opened, http) = kept.take().unwrap_or_else(|| (Instant::now(), connect(storm, route)));
        let length = 1 << random.usize(..18);
        let served = match http {
            Ok(mut http) => {
                let served = match random.u8(..5) {
                    0 => slow(&mut http),
                    1 if route.speaks_grpc() => call(&mut http),
                    1 | 2 => download(&mut http, length),
                    _ => upload(storm, &mut http, length),
                };
                kept = (served.is_ok() && random.u8(..4) > 0).then_some((opened, Ok(http)));
                served
            }
            Err(error) => Err(format!("{:?}", Dial::of::<()>(Err(error)))),
        };
        let whole = served == Ok(Served::Whole);
        if whole { &storm.tally.whole } else { &storm.tally.failed }.fetch_add(1, Relaxed);
        // A proxy that is frozen or killed cannot answer, but when it does, it must not say no.
        let excused =
            route.proxied && served.is_err() && storm.up_since().is_none_or(|up| up > opened);
        assert!(
            whole || excused || !route.is_always_healthy(),
            "the healthy {route:?} gave {served:?}"
        );
    }
}
