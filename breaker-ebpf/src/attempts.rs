//! Where a socket's [`Attempt`] lives while its handshake runs.
//!
//! Making socket storage takes two allocations, which is most of what watching a healthy connect
//! would cost. So an attempt borrows the slot of an array that its socket's cookie points at, and
//! uses storage only if another attempt is in that slot. The legacy form cannot claim a slot safely,
//! and always uses storage.

use core::{ffi::c_void, ptr};

use aya_ebpf::{
    bindings::BPF_SK_STORAGE_GET_F_CREATE,
    btf_maps::{Array, SkStorage},
    helpers::generated::{bpf_get_socket_cookie, bpf_sk_storage_get},
    macros::btf_map,
};
use breaker_common::Attempt;

use crate::{form::Form, maps};

/// Few enough to stay in the cache.
const SLOT_COUNT: usize = 16;
/// No socket has this cookie.
const FREE: u64 = 0;

#[repr(C)]
struct Slot {
    owner: u64,
    attempt: Attempt,
}

#[btf_map]
static SLOTS: Array<Slot, SLOT_COUNT> = Array::new();
#[btf_map]
static ATTEMPTS: SkStorage<Attempt> = SkStorage::new();

pub struct Socket {
    pub cookie: u64,
    pointer: *mut c_void,
    form: Form,
}

/// The storage of `socket`, which is whatever this program type calls its socket.
#[inline(always)]
fn storage<T>(socket: *mut T, create: bool) -> Option<&'static mut Attempt> {
    let map = ptr::from_ref(&ATTEMPTS).cast_mut().cast::<c_void>();
    let flags = if create { BPF_SK_STORAGE_GET_F_CREATE.into() } else { 0 };
    // SAFETY: the verifier checks that `socket` is one. Its storage lives as long as it does.
    unsafe {
        bpf_sk_storage_get(map, socket.cast(), ptr::null_mut(), flags).cast::<Attempt>().as_mut()
    }
}

/// The agent marks its own sockets in their storage, which it can reach without their cookies.
#[inline(always)]
pub fn is_agents<T>(socket: *mut T) -> bool {
    storage(socket, false).is_some_and(|stored| stored.has(Attempt::AGENTS))
}

impl Socket {
    #[inline(always)]
    pub fn of<C, T>(context: *mut C, socket: *mut T, form: Form) -> Self {
        // SAFETY: the verifier checks that `context` is this program's.
        let cookie = unsafe { bpf_get_socket_cookie(context.cast()) };
        Self { cookie, pointer: socket.cast(), form }
    }

    #[inline(always)]
    fn slot(&self) -> Option<&'static mut Slot> {
        // SAFETY: an array's entries live as long as the map, and only a slot's owner uses its attempt.
        SLOTS.get_ptr_mut(self.cookie as u32 % SLOT_COUNT as u32).map(|slot| unsafe { &mut *slot })
    }

    #[inline(always)]
    pub fn begin(&self, attempt: &Attempt) -> Option<()> {
        if self.form.legacy {
            *storage(self.pointer, true)? = *attempt;
            return Some(());
        }
        let (slot, form) = (self.slot()?, self.form);
        let place = match storage(self.pointer, false) {
            // What an earlier connect left there must go.
            Some(stored) => {
                maps::swap(&mut slot.owner, self.cookie, FREE, form);
                stored
            }
            None if slot.owner == self.cookie
                || maps::swap(&mut slot.owner, FREE, self.cookie, form) =>
            {
                &mut slot.attempt
            }
            None => storage(self.pointer, true)?,
        };
        *place = *attempt;
        Some(())
    }

    #[inline(always)]
    pub fn live_attempt(&self) -> Option<&'static mut Attempt> {
        let slot = self.slot()?;
        if !self.form.legacy && slot.owner == self.cookie {
            return Some(&mut slot.attempt);
        }
        storage(self.pointer, false).filter(|attempt| attempt.has(Attempt::LIVE))
    }

    /// Takes the attempt away. Of hooks that race to end it, only one gets it from a slot.
    #[inline(always)]
    pub fn end(&self) -> Option<Attempt> {
        let slot = self.slot()?;
        if !self.form.legacy && slot.owner == self.cookie {
            let attempt = slot.attempt;
            return maps::swap(&mut slot.owner, self.cookie, FREE, self.form).then_some(attempt);
        }
        let stored = self.live_attempt()?;
        stored.flags &= !Attempt::LIVE;
        Some(*stored)
    }
}
