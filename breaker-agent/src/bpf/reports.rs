//! What the hooks report through their ring buffers.

use std::{io, net::SocketAddr, time::Duration};

use aya::maps::{Map, MapData, MapError, RingBuf};
use aya_log::EbpfLogger;
use breaker_common::{Attempt, DnsAnswer, Event, Process};
use breaker_core::{Connection, Ending, Handshake, Scope, Stamp, Successes, Time};
use tracing::log::Log;

use super::{dns, maps::scope_of, sys::Readable};

#[derive(Clone, Debug)]
pub enum Report {
    Model(breaker_core::Event),
    /// A process was refused this address, or else steered from it.
    Met {
        address: SocketAddr,
        scope: Scope,
        process: Process,
        refused: bool,
    },
}

type Logger = EbpfLogger<&'static dyn Log>;

/// The buffers, before any thread waits on them.
pub struct RingBuffers(RingBuf<MapData>, RingBuf<MapData>, Option<Logger>);

impl RingBuffers {
    pub(super) fn new(events: Map, answers: Map, log: Option<Logger>) -> Result<Self, MapError> {
        Ok(Self(events.try_into()?, answers.try_into()?, log))
    }
}

pub struct Reports {
    events: RingBuf<MapData>,
    answers: RingBuf<MapData>,
    readable: [Readable; 2],
    log: Option<(Readable, Logger)>,
}

impl Reports {
    /// Call it on the thread that will wait for them.
    pub fn new(RingBuffers(events, answers, log): RingBuffers) -> io::Result<Self> {
        let log = log.map(|log| Readable::of(&log).map(|readable| (readable, log))).transpose()?;
        let readable = [Readable::of(&events)?, Readable::of(&answers)?];
        Ok(Self { readable, events, answers, log })
    }

    /// Waits for new reports, passing the hooks' debug lines to the log meanwhile. It does not
    /// return for those that [`Reports::pop`] has left in the buffer.
    pub async fn arrival(&mut self) {
        let [events, answers] = &self.readable;
        let either = async || {
            tokio::select! {
                () = events.arrival() => {}
                () = answers.arrival() => {}
            }
        };
        let Some((log_readable, log)) = &mut self.log else { return either().await };
        loop {
            tokio::select! {
                () = either() => return,
                () = log_readable.arrival() => log.flush(),
            }
        }
    }

    /// The oldest DNS message. It holds `None` if that names no address.
    pub fn pop_answer(&mut self) -> Option<Option<breaker_core::Event>> {
        let DnsAnswer { length, message } = bytemuck::pod_read_unaligned(&self.answers.next()?);
        let answer = message.as_flattened().get(..length as usize).and_then(dns::parse_answer);
        Some(answer.map(|(name, addresses)| breaker_core::Event::Named(name, addresses)))
    }

    /// The oldest report, with the time at which it was made.
    pub fn pop(&mut self) -> Option<(Report, Time)> {
        let event: Event = bytemuck::pod_read_unaligned(&self.events.next()?);
        Some((decode(&event), Time(event.at)))
    }
}

fn decode(event: &Event) -> Report {
    let attempt = &event.attempt;
    let (address, started) = (attempt.key.address(), Time(attempt.started));
    let stamp = |generation: u64, trial| Stamp {
        generation: generation as u32,
        trial: attempt.has(trial).then_some(started),
    };
    let handshake = Handshake {
        id: attempt.id,
        address,
        scope: scope_of(&attempt.key),
        started,
        shared: stamp(attempt.shared_generation, Attempt::SHARED_TRIAL),
        own: stamp(attempt.own_generation, Attempt::OWN_TRIAL),
    };
    let connection = Connection { id: attempt.id, address, scope: handshake.scope, since: started };
    let ending = match event.kind {
        Event::STALLED => {
            // The gaps between retransmissions double, so the next is due before this.
            let at = Time(event.at);
            let lapses = at + at.since(started).mul_f64(1.5) + Duration::from_secs(2);
            return Report::Model(breaker_core::Event::Stalled { connection, lapses });
        }
        Event::STALL_ENDED => return Report::Model(breaker_core::Event::StallEnded(connection)),
        Event::PENDING => {
            return Report::Model(breaker_core::Event::HandshakePending(handshake));
        }
        Event::REFUSED | Event::STEERED => {
            let (process, refused) = (attempt.process, event.kind == Event::REFUSED);
            return Report::Met { address, scope: handshake.scope, process, refused };
        }
        Event::ESTABLISHED => Ending::Established,
        Event::RESET => Ending::Reset,
        Event::ICMP_ERROR => Ending::IcmpError,
        Event::TIMED_OUT => Ending::TimedOut,
        Event::ABANDONED => Ending::Abandoned,
        _ => Ending::Void,
    };
    let successes = Successes {
        total: event.successes,
        latest: Time(event.last_success),
        latest_shared: Time(event.last_shared_success),
    };
    let at = Time(event.at);
    Report::Model(breaker_core::Event::HandshakeEnded { handshake, ending, at, successes })
}
