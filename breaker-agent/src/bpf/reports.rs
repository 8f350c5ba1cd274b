//! What the hooks report through their ring buffers.

use std::{io, net::SocketAddr, time::Duration};

use aya::maps::{Map, MapData, MapError, RingBuf};
use aya_log::EbpfLogger;
use breaker_common::{Attempt, DnsMessage, Event, Process};
use breaker_core::{
    Connection, Ending, Event as Fact, Fault, Handshake, Scope, Stamp, Successes, Time, WriteStall,
};
use tracing::log::Log;

use super::{dns, maps::scope_of, sys::Readable};

#[derive(Clone, Debug)]
pub enum Report {
    Model(Fact),
    /// A process was refused this address, or else steered from it.
    Met {
        address: SocketAddr,
        scope: Scope,
        process: Process,
        refused: bool,
    },
    /// A hook has set this socket's `TCP_USER_TIMEOUT` only to shorten its timer.
    TimerSet(u64),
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

    /// The oldest DNS message. It holds `None` if that makes no sense.
    pub fn pop_dns(&mut self) -> Option<Option<Fact>> {
        let DnsMessage { length, message } = bytemuck::pod_read_unaligned(&self.answers.next()?);
        Some(message.as_flattened().get(..length as usize).and_then(dns::parse_message))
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
    let stamp = Stamp {
        generation: attempt.generation as u32,
        trial: attempt.has(Attempt::TRIAL).then_some(started),
    };
    let (id, scope) = (attempt.id, scope_of(&attempt.key));
    let (handshake, connection) =
        (Handshake { id, address, scope, started, stamp }, Connection { id, address, scope });
    let ending = match event.kind {
        Event::STALLED => {
            // The gaps between retransmissions double, so the next is due before this.
            let at = Time(event.at);
            let lapses = at + at.since(started).mul_f64(1.5) + Duration::from_secs(2);
            let earlier = ((attempt.segments >> 32) as u32, attempt.segments as u32);
            let has_own_timeout = attempt.user_timeout != 0;
            return Report::Model(Fact::Stalled(
                connection,
                WriteStall { since: started, lapses, earlier, has_own_timeout },
            ));
        }
        Event::STALL_ENDED => return Report::Model(Fact::StallEnded(connection)),
        Event::TIMER_SET => return Report::TimerSet(id),
        Event::STALL_CUT => return Report::Model(Fact::Broken(address, scope, Fault::Stalled)),
        Event::CONNECTION_RESET => {
            return Report::Model(Fact::Broken(address, scope, Fault::Reset));
        }
        Event::STALL_CLOSED => return Report::Model(Fact::StallClosed(connection)),
        Event::PENDING => {
            return Report::Model(Fact::HandshakePending(handshake));
        }
        Event::REFUSED | Event::STEERED => {
            let (process, refused) = (attempt.process, event.kind == Event::REFUSED);
            return Report::Met { address, scope, process, refused };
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
    if attempt.has(Attempt::OBSERVE_ONLY) {
        return Report::Model(Fact::Unrefused { handshake, ending, at });
    }
    Report::Model(Fact::HandshakeEnded { handshake, ending, at, successes })
}
