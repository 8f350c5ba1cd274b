//! Tells a frozen backend from a Service that is slow, by where the unanswered connections gather.
//!
//! A frozen program's kernel still accepts connections, so no dial can show it. One connection
//! that waits for its first answer proves nothing either: it may be a long poll or a one-way stream.
//! But kube-proxy spreads those evenly, and a backend that has nearly all of them is the odd one out.

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    time::Duration,
};

use crate::Time;

/// An unanswered connection counts for this long.
const MEMORY: Duration = Duration::from_secs(30);
/// A backend is judged only once its first has waited this long, so that its siblings have had
/// their chance to be as slow.
const PATIENCE: Duration = Duration::from_secs(2);
/// A sibling is slow too if it has more than one in so many of the suspect's unanswered connections.
const COMPARABLE: usize = 12;
/// No backend is judged on fewer. Of two that are equally slow, one gets so many in a row less than
/// once in a hundred times.
pub(crate) const LEAST_UNANSWERED: usize = 8;
/// Those that are counted for each backend.
const MAX_COUNTED: usize = 256;
/// Once most backends have been found slow, their connections are not traced for this long.
const REST: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default)]
pub(crate) struct Unanswered {
    /// When each backend's unanswered requests were sent. The latest stays until it answers.
    asked: BTreeMap<SocketAddr, VecDeque<Time>>,
    /// When any backend last answered.
    answered: Time,
    rests_until: Time,
    /// While a backend is on trial, the running total of steered connects at its beginning.
    pub trial_began: Option<u64>,
}

impl Unanswered {
    /// Whether unanswered connections are worth tracing.
    pub fn is_watching(&self, now: Time) -> bool {
        now >= self.rests_until
    }

    /// Forgets all, since the Service is slow as a whole or its connections cannot be traced.
    pub fn rest(&mut self, now: Time) {
        *self = Self { rests_until: now + REST, ..Self::default() };
    }

    /// The backends that have not answered since one of their connections went unanswered.
    pub fn suspects(&self) -> impl Iterator<Item = SocketAddr> {
        self.asked.keys().copied()
    }

    /// Forgets the backends that are not to be kept.
    pub fn retain(&mut self, keep: impl Fn(SocketAddr) -> bool) {
        self.asked.retain(|&backend, _| keep(backend));
    }

    /// A request that was sent at that time has had no answer from the backend.
    pub fn on_unanswered(&mut self, backend: SocketAddr, asked: Time) {
        let all = self.asked.entry(backend).or_default();
        all.insert(all.partition_point(|&earlier| earlier <= asked), asked);
        if all.len() > MAX_COUNTED {
            // The first stays, since it shows how long this has lasted.
            all.remove(1);
        }
    }

    /// A backend, or with `None` an unknown one, has answered at that time. Says whether that clears it.
    pub fn on_answered(&mut self, backend: Option<SocketAddr>, at: Time) -> bool {
        self.answered = self.answered.max(at);
        let is_news = |backend: &SocketAddr| {
            self.asked.get(backend).and_then(VecDeque::back).is_some_and(|&asked| asked < at)
        };
        backend.filter(is_news).and_then(|backend| self.asked.remove(&backend)).is_some()
    }

    fn recent(&self, backend: SocketAddr, now: Time) -> impl Iterator<Item = Time> {
        let all = self.asked.get(&backend).into_iter().flatten().copied();
        all.filter(move |&asked| now < asked + MEMORY)
    }

    /// How many of the backend's connections have gone unanswered of late.
    pub fn count(&self, backend: SocketAddr, now: Time) -> usize {
        self.recent(backend, now).count()
    }

    /// Whether the backend is silent while others answer, and at most half of all `backends` are
    /// anywhere near as silent.
    pub fn stands_out(&self, backend: SocketAddr, backends: usize, now: Time) -> bool {
        let own = self.count(backend, now);
        let alike = self.suspects().filter(|&other| self.count(other, now) * COMPARABLE > own);
        let first = self.recent(backend, now).next();
        first.is_some_and(|first| now >= first + PATIENCE && self.answered > first + PATIENCE / 2)
            && alike.count() * 2 <= backends
    }
}
