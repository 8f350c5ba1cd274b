//! The maps, behind safe accessors.

use core::intrinsics::{AtomicOrdering, atomic_cxchg, atomic_xadd};

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_F_NO_PREALLOC},
    btf_maps::{Array, HashMap, LruHashMap, PerCpuArray, RingBuf},
    helpers::{bpf_get_current_comm, bpf_get_current_pid_tgid, generated::bpf_ktime_get_ns},
    macros::btf_map,
};
use breaker_common::{
    Attempt, Control, Counters, EVERYONE, Event, Key, MAX_PODS, MAX_PROGRAMS, MAX_REACHED,
    MAX_RULES, MAX_TARGETS, MAX_WRITE_CUTS, Program, Rule, Traffic, Turn, Vitals, WriteCut,
};

use crate::form::Form;

/// Besides saving memory, this makes an update replace the entry. A hook that is still reading the
/// old one keeps a whole value, where a preallocated entry could be reused under it.
const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

#[btf_map]
static CONTROL: Array<Control, 1> = Array::new();
#[btf_map]
static RULES: HashMap<Key, Rule, MAX_RULES, ON_DEMAND> = HashMap::new();
#[btf_map]
static COUNTERS: HashMap<Key, Counters, MAX_RULES, ON_DEMAND> = HashMap::new();
#[btf_map]
static TARGETS: HashMap<Turn, Key, MAX_TARGETS, ON_DEMAND> = HashMap::new();
/// By the socket's cookie.
#[btf_map]
static WRITE_CUTS: HashMap<u64, WriteCut, MAX_WRITE_CUTS, ON_DEMAND> = HashMap::new();

/// The id of the last process in which each program dialled each address.
#[btf_map]
static PROGRAMS: LruHashMap<Program, u64, MAX_PROGRAMS> = LruHashMap::new();
/// Each enrolled pod's mode, by the id of its cgroup.
#[btf_map]
static PODS: HashMap<u64, u32, MAX_PODS, ON_DEMAND> = HashMap::new();
/// When each scope last reached each address, for the successes that no `COUNTERS` entry records.
#[btf_map]
static REACHED: LruHashMap<Key, u64, MAX_REACHED> = LruHashMap::new();
#[btf_map]
static EVENTS: RingBuf<Event, { 256 * 1024 }> = RingBuf::new();
#[btf_map]
static VITALS: Array<Vitals, 1> = Array::new();
#[btf_map]
static TRAFFIC: PerCpuArray<Traffic, 1> = PerCpuArray::new();

/// Room for one header.
#[btf_map]
static SCRATCH: PerCpuArray<[u64; 5], 1> = PerCpuArray::new();

/// Puts `value` where a helper can read it, until the next call. Built on the stack, its narrow
/// fields would be rejected by Linux 6.1 without CAP_PERFMON.
#[inline(always)]
pub fn scratch<T>(value: T) -> Option<*mut T> {
    const { assert!(size_of::<T>() <= size_of::<[u64; 5]>()) };
    let place = SCRATCH.get_ptr_mut(0)?.cast::<T>();
    // SAFETY: it fits, the entry is aligned to a word, and only XDP uses this CPU's.
    unsafe { place.write(value) };
    Some(place)
}

/// Hides from the compiler what it knows of `word`, so that it keeps code that the verifier needs.
#[inline(always)]
pub fn opaque(word: u64) -> u64 {
    // SAFETY: a reference is valid and aligned.
    unsafe { core::ptr::read_volatile(&raw const word) }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn control() -> Option<&'static Control> {
    CONTROL.get(0)
}

#[inline(always)]
pub fn vitals() -> Option<&'static mut Vitals> {
    // SAFETY: an array's entries live as long as the map.
    VITALS.get_ptr_mut(0).map(|vitals| unsafe { &mut *vitals })
}

#[inline(always)]
pub fn traffic() -> Option<&'static mut Traffic> {
    // SAFETY: as in `vitals`.
    TRAFFIC.get_ptr_mut(0).map(|traffic| unsafe { &mut *traffic })
}

#[inline(always)]
pub fn rule(key: &Key) -> Option<&'static Rule> {
    // SAFETY: see `ON_DEMAND`. The entry outlives this run of the program.
    unsafe { RULES.get(key) }
}

#[inline(always)]
pub fn write_cut(cookie: u64) -> Option<&'static WriteCut> {
    // SAFETY: as in `rule`.
    unsafe { WRITE_CUTS.get(cookie) }
}

/// Other CPUs share these, so they change only by [`increment`], [`swap`] or a one-word store.
#[inline(always)]
pub fn counters(key: &Key) -> Option<&'static mut Counters> {
    // SAFETY: as in `rule`.
    COUNTERS.get_ptr_mut(key).map(|counters| unsafe { &mut *counters })
}

#[inline(always)]
pub fn increment(counter: &mut u64) {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(counter, 1) };
}

/// Replaces `old` by `new`, unless another CPU changed the word first. In the legacy form two CPUs
/// may both win, and then two trials go by in place of one.
#[inline(always)]
pub fn swap(word: &mut u64, old: u64, new: u64, form: Form) -> bool {
    if form.legacy {
        let is_unchanged = *word == old;
        if is_unchanged {
            *word = new;
        }
        return is_unchanged;
    }
    // SAFETY: a reference is valid and aligned.
    unsafe {
        atomic_cxchg::<u64, { AtomicOrdering::SeqCst }, { AtomicOrdering::SeqCst }>(word, old, new)
            .1
    }
}

#[inline(always)]
pub fn is_enrolled(cgroup: u64) -> bool {
    PODS.get_ptr(cgroup).is_some()
}

#[inline(always)]
pub fn mode_of(pod: u64) -> Option<u32> {
    // SAFETY: as in `rule`.
    unsafe { PODS.get(pod) }.copied()
}

/// The backend whose turn it is, of `count`. Two CPUs that race may both get the same one.
#[inline(always)]
pub fn next_target(key: &Key, count: u64) -> Option<Key> {
    let index = counters(key)?.steered.checked_rem(count)?;
    // SAFETY: as in `rule`.
    unsafe { TARGETS.get(Turn { key: *key, index }) }.copied()
}

#[inline(always)]
pub fn last_reached(key: &Key) -> Option<&'static mut u64> {
    // SAFETY: the memory stays valid. If the entry is evicted meanwhile, one timestamp is wrong.
    REACHED.get_ptr_mut(key).map(|at| unsafe { &mut *at })
}

#[inline(always)]
pub fn note_reached(key: &Key, now: u64) {
    match last_reached(key) {
        Some(at) => *at = now,
        None => _ = REACHED.insert(key, now, BPF_ANY.into()),
    }
}

/// Notes that the current program has dialled `key`. It takes `CAP_PERFMON`.
#[inline(always)]
pub fn note_program(key: &Key) {
    let program = Program { key: *key, command: bpf_get_current_comm().unwrap_or_default() };
    let pid = bpf_get_current_pid_tgid() >> 32;
    match PROGRAMS.get_ptr_mut(program) {
        // SAFETY: as in `last_reached`.
        Some(last) => unsafe { *last = pid },
        None => _ = PROGRAMS.insert(program, pid, BPF_ANY.into()),
    }
}

/// Tells the agent about `attempt`.
#[inline(always)]
pub fn report(attempt: &Attempt, kind: u64, now: u64) {
    let Some(mut slot) = EVENTS.reserve(0) else {
        if let Some(vitals) = vitals() {
            increment(&mut vitals.lost_events);
        }
        return;
    };
    let (successes, last_success) =
        counters(&attempt.key).map_or((0, 0), |own| (own.successes, own.last_success));
    let last_success = last_success.max(last_reached(&attempt.key).map_or(0, |at| *at));
    let last_shared_success =
        counters(&attempt.key.in_scope(EVERYONE)).map_or(0, |shared| shared.last_success);
    slot.write(Event {
        attempt: *attempt,
        at: now,
        successes,
        last_success,
        last_shared_success,
        kind,
    });
    slot.submit(0);
}
