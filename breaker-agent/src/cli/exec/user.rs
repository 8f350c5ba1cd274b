//! The user who ran `sudo breaker-agent exec`. The job and its files are theirs, and not root's.

use std::{ffi::CString, process::Command};

use anyhow::Result;
use nix::unistd::{Gid, Uid, User, getgrouplist, getgroups, setfsgid, setfsuid, setgroups};

use crate::config::Environment;

/// It holds nothing unless sudo is how we came to be root.
pub struct Invoker(Option<Identity>);

struct Identity {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
    account: Option<User>,
}

impl Invoker {
    pub fn of(environment: &Environment) -> Result<Self> {
        let id = |name| environment.get(name).and_then(|id| id.parse().ok());
        let ids = id("SUDO_UID").map(Uid::from_raw).zip(id("SUDO_GID").map(Gid::from_raw));
        let Some((uid, gid)) = ids.filter(|(uid, _)| Uid::effective().is_root() && !uid.is_root())
        else {
            return Ok(Self(None));
        };
        let account = User::from_uid(uid)?;
        let groups = match &account {
            Some(account) => getgrouplist(&CString::new(account.name.as_str())?, gid)?,
            None => vec![gid],
        };
        Ok(Self(Some(Identity { uid, gid, groups, account })))
    }

    /// Sets the job's variables, and returns the ids that it is to take.
    pub fn for_job(&self, command: &mut Command) -> Option<(Uid, Gid, Vec<Gid>)> {
        let Identity { uid, gid, groups, account } = self.0.as_ref()?;
        if let Some(User { dir, name, .. }) = account {
            command.env("HOME", dir).env("USER", name).env("LOGNAME", name);
        }
        Some((*uid, *gid, groups.clone()))
    }

    /// Does `work` with the user's rights to files, since the job may have left links in its way.
    pub fn act<T>(&self, work: impl FnOnce() -> T) -> T {
        let Some(Identity { uid, gid, groups, .. }) = &self.0 else { return work() };
        let own_groups = getgroups().unwrap_or_default();
        _ = setgroups(groups);
        let (own_gid, own_uid) = (setfsgid(*gid), setfsuid(*uid));
        let result = work();
        setfsuid(own_uid);
        setfsgid(own_gid);
        _ = setgroups(&own_groups);
        result
    }
}
