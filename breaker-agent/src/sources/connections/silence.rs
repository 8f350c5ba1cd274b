//! Connections whose server has taken all that they sent, and has said nothing back.

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
    time::Duration,
};

use breaker_core::{Event as Fact, Scope, Time};

use super::scan::Found;
use crate::event::{Event, Events};

#[derive(Default)]
pub struct Silence {
    /// The addresses that had a silent connection in the last scan.
    suspects: HashSet<SocketAddr>,
    has_warned: bool,
}

impl Silence {
    pub async fn attend(&mut self, found: &[Found], events: &Events) {
        let mut longest = HashMap::<(SocketAddr, Scope), (Duration, &Found)>::new();
        let mut answered = HashMap::<SocketAddr, Time>::new();
        for it in found {
            let peer = it.socket.peer;
            if let Some(age) = it.socket.received.filter(|_| self.suspects.contains(&peer)) {
                let latest = answered.entry(peer).or_default();
                *latest = it.time_of(age).max(*latest);
            }
            let Some(waited) = unanswered_for(it) else { continue };
            let entry = longest.entry((peer, it.scope)).or_insert((waited, it));
            *entry = if waited > entry.0 { (waited, it) } else { *entry };
            if it.watch.enforced && it.watch.tripped && waited >= it.watch.cut_after {
                self.free(it, events).await;
            }
        }
        self.suspects = longest.keys().map(|&(address, _)| address).collect();
        let answers = answered.into_iter().map(|(address, at)| Fact::Answered(address, at));
        let silences = longest.into_values().map(|(waited, it)| Fact::Silent {
            connection: it.waiting_since(it.time_of(waited)),
            tls: it.tls,
        });
        for fact in answers.chain(silences) {
            events.send(Event::Model(fact, None)).await;
        }
    }

    async fn free(&mut self, it: &Found, events: &Events) {
        match it.diag.destroy(&it.socket) {
            Ok(()) => events.send(it.freed()).await,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound || self.has_warned => {}
            Err(error) => {
                self.has_warned = true;
                let message = format!(
                    "clients that wait on a silent server cannot be freed, which takes a kernel with CONFIG_INET_DIAG_DESTROY: {error}"
                );
                events.warn(None, message).await;
            }
        }
    }
}

/// `None` unless it has waited for long enough, for an answer that its policy expects.
fn unanswered_for(Found { socket, watch, tls, .. }: &Found) -> Option<Duration> {
    let sent = socket.sent.filter(|&sent| sent >= watch.slow_after + socket.round_trip)?;
    let expects_answer = match socket.received {
        None => watch.any_silence || (watch.tls_silence && *tls),
        // Within one tick of the kernel's clock, the order of the two is not known.
        Some(received) => watch.any_silence && sent < received,
    };
    expects_answer.then_some(sent)
}
