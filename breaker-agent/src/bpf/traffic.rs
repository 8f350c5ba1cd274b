//! Attaches the two hooks that see packets, for only as long as each is worth its cost.
//!
//! A hook costs about the same on every packet, whatever it does. The ingress hook is a choice of
//! the user's. The egress hook has to be there before a ClientHello is sent, so it stays on while
//! traffic is light, and steps aside when its cost could be felt.

use std::{
    fs::File,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Map, MapData, PerCpuArray},
    programs::{CgroupAttachMode, CgroupSkb, CgroupSkbAttachType, cgroup_skb::CgroupSkbLink},
};
use breaker_common::Traffic;

use super::sys::Plain;
use crate::clock;

/// Packets a second. At this rate the egress hook takes about a thousandth of one CPU.
const HEAVY: f64 = 5_000.0;
/// A rate is judged over at least this long.
const WINDOW: Duration = Duration::from_millis(400);
/// For how long the egress hook steps aside.
const REST: Duration = Duration::from_secs(30);

/// What the config wants packets to be looked at for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Inspection {
    pub names: bool,
    pub hellos: bool,
}

pub(super) struct TrafficHooks {
    traffic: PerCpuArray<MapData, Plain<Traffic>>,
    ingress: Option<CgroupSkbLink>,
    egress: Option<CgroupSkbLink>,
    /// The packets that had been seen, and when.
    counted: (u64, Instant),
    rests_until: Instant,
}

impl TrafficHooks {
    pub fn new(traffic: Map) -> Result<Self> {
        let (traffic, now) = (traffic.try_into()?, Instant::now());
        Ok(Self { traffic, ingress: None, egress: None, counted: (0, now), rests_until: now })
    }

    pub fn detach(&mut self) {
        (self.ingress, self.egress) = (None, None);
    }

    pub fn follow(&mut self, object: &mut Ebpf, cgroup: &Path, wanted: Inspection) -> Result<()> {
        let (by_cpu, now) = (self.traffic.get(&0, 0)?, Instant::now());
        let packets = by_cpu.iter().map(|it| it.0.packets).sum();
        let (before, then) = self.counted;
        if now - then >= WINDOW {
            if (packets - before) as f64 > HEAVY * (now - then).as_secs_f64() {
                self.rests_until = now + REST;
            }
            self.counted = (packets, now);
        }
        let holds = by_cpu.iter().any(|it| clock::now().0 < it.0.hold_wanted_until);
        let egress = holds || ((wanted.hellos || wanted.names) && now >= self.rests_until);
        let hooks = [
            ("ingress", CgroupSkbAttachType::Ingress, &mut self.ingress, wanted.names),
            ("egress", CgroupSkbAttachType::Egress, &mut self.egress, egress),
        ];
        for (name, direction, link, is_wanted) in hooks {
            if !is_wanted {
                *link = None;
            } else if link.is_none() {
                let program: &mut CgroupSkb = object.program_mut(name).context(name)?.try_into()?;
                let id =
                    program.attach(File::open(cgroup)?, direction, CgroupAttachMode::Single)?;
                *link = Some(program.take_link(id)?);
            }
        }
        Ok(())
    }
}
