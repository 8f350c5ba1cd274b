//! The API server says which pods are wanted, and the cgroup tree says which exist. A pod is
//! enrolled while both hold.

use std::{collections::HashMap, future::pending, io, path::Path, time::Duration};

use breaker_core::PodId;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::{sync::watch, time::sleep};

use crate::{
    bpf::{cgroup, sys::Readable},
    event::{Event, Events},
    snapshot::{Enrolment, Part},
};

/// The cgroups are read this often even if inotify says nothing, as after their root is made anew.
const RESCAN: Duration = Duration::from_secs(2);

/// The pods that should be guarded, by the UID in their cgroup's name. `None` until they are listed.
pub type Wanted = Option<HashMap<String, Enrolment>>;

/// Enrols the wanted pods whose cgroups exist. The kubelet makes a pod's cgroup well before it
/// starts a container there, so being told of it enrols the pod ahead of its first connection.
pub async fn enrol(root: &Path, mut wanted: watch::Receiver<Wanted>, events: &Events) {
    let (mut inotify, mut enrolled) = (None, HashMap::new());
    loop {
        let trouble = watch_cgroups(&mut inotify, root).err().map(|error| {
            format!("cannot watch the pods' cgroups, so a new pod is guarded up to {RESCAN:?} late: {error}")
        });
        events.send(Event::Trouble(Part::PodCgroups, trouble)).await;
        let present = cgroup::pods_under(root);
        let current = wanted.borrow_and_update().as_ref().map(|wanted| {
            let found = |(uid, id)| Some((PodId(id), wanted.get(&uid)?.clone()));
            present.into_iter().filter_map(found).collect::<HashMap<_, _>>()
        });
        // Out of descriptors the cgroups cannot be read, and the pods that are known must stay.
        if let Some(current) = current.filter(|it| *it != enrolled && root.read_dir().is_ok()) {
            enrolled = current;
            events.send(Event::Pods(enrolled.clone())).await;
        }
        let changed = async {
            let Some((inotify, readable)) = &inotify else { return pending().await };
            readable.arrival().await;
            while inotify.read_events().is_ok() {}
        };
        tokio::select! {
            () = changed => {}
            Ok(()) = wanted.changed() => {}
            () = sleep(RESCAN) => {}
        }
    }
}

fn watch_cgroups(inotify: &mut Option<(Inotify, Readable)>, root: &Path) -> io::Result<()> {
    let (inotify, _) = match inotify {
        Some(existing) => existing,
        None => {
            let new = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
            let readable = Readable::of(&new)?;
            inotify.insert((new, readable))
        }
    };
    for parent in cgroup::pod_parents(root) {
        inotify.add_watch(&parent, AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE)?;
    }
    Ok(())
}
