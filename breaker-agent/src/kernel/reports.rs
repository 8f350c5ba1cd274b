//! What the hooks report through their ring buffers.

use std::net::SocketAddr;

use anyhow::Result;
use aya::maps::{Map, MapData, RingBuf};
use aya_log::EbpfLogger;
use breaker_common::{Attempt, EVERYONE, Event};
use breaker_core::{Ending, Handshake, PodId, Stamp, Successes, Time};
use tracing::log::Log;

use super::sys::Readable;

#[derive(Clone, Copy, Debug)]
pub enum Report {
    Pending(Handshake),
    Ended(Handshake, Ending, Successes),
    /// A process of this pod was refused this address for the first time.
    Refused(SocketAddr, PodId),
}

type Logger = EbpfLogger<&'static dyn Log>;

pub struct Reports {
    events: RingBuf<MapData>,
    readable: Readable,
    log: Option<(Readable, Logger)>,
}

impl Reports {
    pub(super) fn new(events: Map, log: Option<Logger>) -> Result<Self> {
        let events = RingBuf::try_from(events)?;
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
        pod: (attempt.key.scope != EVERYONE).then_some(PodId(attempt.key.scope)),
        started,
        shared: stamp(attempt.shared_generation, Attempt::SHARED_TRIAL),
        own: stamp(attempt.pod_generation, Attempt::POD_TRIAL),
    };
    let ending = match event.kind {
        Event::PENDING => return Report::Pending(handshake),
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
        latest_of_any_pod: Time(event.last_success_anywhere),
    };
    Report::Ended(handshake, ending, successes)
}
