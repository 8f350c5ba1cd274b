//! The names of callers' users.
//!
//! `getpwuid_r` may ask a directory server, and hangs for as long as that is down. The admin thread
//! also serves `pause` and `/healthz`, so each look-up runs on a thread of its own, and only once.

use std::{
    collections::BTreeMap,
    sync::{Condvar, Mutex, PoisonError},
    thread,
    time::Duration,
};

use nix::unistd::{Uid, User};

/// The wait for a look-up. Nobody waits again, or begins another, until that one has ended.
const PATIENCE: Duration = Duration::from_millis(250);
/// Past this, the names are looked up anew.
const MAX_USERS: usize = 4_096;

struct Users {
    /// `None` for a user who has no name.
    names: BTreeMap<u32, Option<String>>,
    is_busy: bool,
}

static USERS: Mutex<Users> = Mutex::new(Users { names: BTreeMap::new(), is_busy: false });
static FOUND: Condvar = Condvar::new();

/// The user's name, or the number if that has none or is not known yet.
pub fn name(uid: u32) -> String {
    let mut users = USERS.lock().unwrap_or_else(PoisonError::into_inner);
    if !users.names.contains_key(&uid) && !users.is_busy {
        users.is_busy =
            thread::Builder::new().name("user".into()).spawn(move || look_up(uid)).is_ok();
        let waited = FOUND.wait_timeout_while(users, PATIENCE, |users| users.is_busy);
        users = waited.unwrap_or_else(PoisonError::into_inner).0;
    }
    users.names.get(&uid).cloned().flatten().unwrap_or_else(|| uid.to_string())
}

fn look_up(uid: u32) {
    let name = User::from_uid(Uid::from_raw(uid)).ok().flatten().map(|user| user.name);
    let mut users = USERS.lock().unwrap_or_else(PoisonError::into_inner);
    if users.names.len() >= MAX_USERS {
        users.names.clear();
    }
    users.names.insert(uid, name);
    users.is_busy = false;
    FOUND.notify_all();
}
