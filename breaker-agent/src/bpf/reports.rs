//! What the hooks report through their ring buffers.

use std::{io, net::SocketAddr};

use aya::maps::{Map, MapData, MapError, RingBuf};
use aya_log::EbpfLogger;
use breaker_common::{Attempt, Event};
use breaker_core::{Ending, Handshake, PodId, Stamp, Successes, Time};
use tracing::log::Log;

use super::{maps::scope_of, sys::Readable};

#[derive(Clone, Debug)]
pub enum Report {
    Handshake(breaker_core::Event),
    /// A process of this pod was refused this address for the first time.
    Refused(SocketAddr, PodId),
}

type Logger = EbpfLogger<&'static dyn Log>;

/// The buffers, before any thread waits on them.
pub struct RingBuffers(RingBuf<MapData>, Option<Logger>);

impl RingBuffers {
    pub(super) fn new(events: Map, log: Option<Logger>) -> Result<Self, MapError> {
        Ok(Self(events.try_into()?, log))
    }
}

pub struct Reports {
    events: RingBuf<MapData>,
    readable: Readable,
    log: Option<(Readable, Logger)>,
}

impl Reports {
    /// Call it on the thread that will wait for them.
    pub fn new(RingBuffers(events, log): RingBuffers) -> io::Result<Self> {
        let log = log.map(|log| Readable::of(&log).map(|readable| (readable, log))).transpose()?;
        Ok(Self { readable: Readable::of(&events)?, events, log })
    }

    /// Waits for new reports, passing the hooks' debug lines to the log meanwhile. It does not
    /// return for those that [`Reports::pop`] has left in the buffer.
    pub async fn arrival(&mut self) {
        let Some((log_readable, log)) = &mut self.log else { return self.readable.arrival().await };
        loop {
            tokio::select! {
                () = self.readable.arrival() => return,
                () = log_readable.arrival() => log.flush(),
            }
        }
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
    let ending = match event.kind {
        Event::PENDING => {
            return Report::Handshake(breaker_core::Event::HandshakePending(handshake));
        }
        Event::REFUSED => return Report::Refused(address, PodId(attempt.key.scope)),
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
    Report::Handshake(breaker_core::Event::HandshakeEnded { handshake, ending, at, successes })
}
