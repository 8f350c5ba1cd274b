//! Remembers whose connections were refused, steered or freed, so that the agent can say.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    btf_maps::LruHashMap,
    helpers::{
        bpf_get_current_pid_tgid, bpf_get_current_uid_gid,
        generated::{bpf_get_current_cgroup_id, bpf_get_current_comm},
    },
    macros::btf_map,
};
use breaker_common::{Attempt, Caller, CallerRecord, Key, MAX_CALLERS, Process, Sender};

use crate::{form::Form, maps};

#[btf_map]
static CALLERS: LruHashMap<Caller, CallerRecord, MAX_CALLERS> = LruHashMap::new();
#[btf_map]
static SENDERS: LruHashMap<Sender, CallerRecord, MAX_CALLERS> = LruHashMap::new();

/// A new record is filled in where it lies. On the stack it would not fit beside the connect hook's
/// debug lines: "combined stack size of 2 calls is 544. Too large".
// SAFETY: it is made of integers.
static BLANK: CallerRecord = unsafe { core::mem::zeroed() };

/// A caller that goes on being refused or steered is news again after so many nanoseconds.
const RETELL: u64 = 10_000_000_000;
/// At most [`MAX_CALLERS`] new callers are noted in so many nanoseconds. More would only push each
/// other out of the map, and an insert costs half as much as the rest of a refusal.
const NOTING_PERIOD: u64 = 1_000_000_000;

#[derive(Clone, Copy)]
pub enum Action {
    Refused,
    Steered,
    Freed,
}

/// Fills in the current process. Only a hook that runs in a system call has one.
#[inline(always)]
pub fn identify(process: &mut Process, form: Form) {
    process.pid = bpf_get_current_pid_tgid() >> 32;
    process.user = bpf_get_current_uid_gid() & u64::from(u32::MAX);
    // SAFETY: the helper takes no arguments.
    process.cgroup = unsafe { bpf_get_current_cgroup_id() };
    if form.perfmon {
        // SAFETY: `command` has room for these 16 bytes.
        unsafe { bpf_get_current_comm(process.command.as_mut_ptr().cast(), 16) };
    }
}

/// Says whether this is news: the first that is noted of the process and `key` in a while.
#[inline(always)]
pub fn note(key: &Key, process: &Process, action: Action, now: u64) -> bool {
    add(&CALLERS, &Caller { key: *key, pid: process.pid }, process, action, now)
}

/// Tells the agent of a caller. A pod gets an Event from that. Elsewhere the agent only looks up the
/// cgroup's name while the job still runs, and once for each cgroup is enough.
#[inline(always)]
pub fn tell(attempt: &Attempt, kind: u64, now: u64) {
    let Some(vitals) = maps::vitals() else { return };
    if attempt.key.is_in_pod() || vitals.told_cgroup != attempt.process.cgroup {
        vitals.told_cgroup = attempt.process.cgroup;
        maps::report(attempt, kind, now);
    }
}

#[inline(always)]
pub fn note_reset(key: &Key, source: &Key, now: u64) {
    let sender = Sender { key: *key, source: *source };
    add(&SENDERS, &sender, &Process::default(), Action::Refused, now);
}

#[inline(always)]
fn add<K>(
    map: &LruHashMap<K, CallerRecord, MAX_CALLERS>,
    key: &K,
    process: &Process,
    action: Action,
    now: u64,
) -> bool {
    if let Some(record) = map.get_ptr_mut(key) {
        // SAFETY: the memory stays valid. If the entry is evicted meanwhile, one count is wrong.
        let record = unsafe { &mut *record };
        maps::increment(count_of(record, action));
        record.last = now;
        let is_news = now > record.told + RETELL;
        if is_news {
            record.told = now;
        }
        return is_news;
    }
    let Some(vitals) = maps::vitals() else { return false };
    if now > vitals.noting_since + NOTING_PERIOD {
        (vitals.noting_since, vitals.callers_noted) = (now, 0);
    } else if vitals.callers_noted >= MAX_CALLERS as u64 {
        return false;
    }
    vitals.callers_noted += 1;
    #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would be on the stack")]
    let is_new = map.insert(key, &BLANK, BPF_NOEXIST.into()).is_ok();
    let Some(record) = map.get_ptr_mut(key) else { return false };
    // SAFETY: as above.
    let record = unsafe { &mut *record };
    record.process = *process;
    maps::increment(count_of(record, action));
    (record.told, record.last) = (now, now);
    is_new
}

#[inline(always)]
fn count_of(record: &mut CallerRecord, action: Action) -> &mut u64 {
    match action {
        Action::Refused => &mut record.refused,
        Action::Steered => &mut record.steered,
        Action::Freed => &mut record.freed,
    }
}
