//! A seeded storm of faults. Clients, upstreams and the agent are each driven by threads of their
//! own, and a broken promise is a panic in one of them, which stops the rest.

mod clients;
mod operator;
mod protocols;
mod upstreams;

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, Scope, sleep},
    time::{Duration, Instant},
};

use breaker_tests::{Dns, Lab, Server, ms};
use clap::ValueEnum;
use clients::Tally;
use fastrand::Rng;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use operator::Operator;
use upstreams::{Posts, SHAKY, STEADY, UNLISTED};

#[derive(clap::Args)]
pub struct Options {
    /// It always runs each fault of the agent once, which takes about half a minute
    #[arg(long, default_value_t = 600)]
    seconds: u64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Plant a fault, to see the soak catch it
    #[arg(long)]
    plant: Option<Plant>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Plant {
    RefuseHealthy,
    CorruptBody,
    DuplicatePost,
}

struct Storm {
    lab: Lab,
    dns: Dns,
    posts: Posts,
    tally: Tally,
    plant: Option<Plant>,
    /// Since when the agent has been running, neither frozen nor killed.
    up_since: Mutex<Option<Instant>>,
    over: AtomicBool,
}

impl Storm {
    fn spawn<'a>(&'a self, scope: &'a Scope<'a, '_>, work: impl FnOnce() + Send + 'a) {
        scope.spawn(|| {
            let _stop = Stop(self);
            work();
        });
    }

    fn rages(&self) -> bool {
        !self.over.load(Relaxed)
    }

    fn up_since(&self) -> Option<Instant> {
        *self.up_since.lock().unwrap()
    }

    fn set_up(&self, up: bool) {
        *self.up_since.lock().unwrap() = up.then(Instant::now);
    }
}

/// However its thread ends, the storm ends.
struct Stop<'a>(&'a Storm);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.over.store(true, Relaxed);
    }
}

pub fn run(&Options { seconds, seed, plant }: &Options) {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let lab = Lab::new();
    let (posts, tally, up_since, over) = Default::default();
    let storm = &Storm { lab, dns: Dns::start(), posts, tally, plant, up_since, over };
    let (steady, unlisted) = (Server::start(STEADY.address), Server::start(UNLISTED));
    let others = protocols::start(storm);
    upstreams::publish(storm);
    let mut random = Rng::with_seed(seed);
    let mut operator = Operator::start(storm, random.fork());
    match plant {
        Some(Plant::RefuseHealthy) => _ = operator.agent.cli(&["force", "open", STEADY.name]),
        Some(Plant::CorruptBody) => steady.answer_as(Some("/")),
        _ => {}
    }

    thread::scope(|scope| {
        let _stop = Stop(storm);
        for upstream in &SHAKY {
            let random = random.fork();
            storm.spawn(scope, move || upstreams::shake(storm, upstream, random));
        }
        for route in clients::routes() {
            let random = random.fork();
            storm.spawn(scope, move || clients::load(storm, route, random));
        }
        storm.spawn(scope, || {
            while storm.rages() {
                storm.posts.collect(&steady);
                storm.posts.collect(&unlisted);
                others.iter().for_each(|server| storm.posts.collect(server));
                sleep(ms(100));
            }
        });
        operator.disturb(Duration::from_secs(seconds));
    });
    println!("{}", storm.tally);
    operator.hold_idle_connections(STEADY.proxy, most.saturating_sub(1_000).min(10_000) as usize);
    println!("every promise held, with seed {seed}");
}
