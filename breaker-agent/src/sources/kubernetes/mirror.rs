//! A local copy of some objects of one kind, which a watch keeps current.
//!
//! Each object is boiled down to what the agent needs as it arrives. The client library's own cache
//! was rejected, since it keeps whole objects, and twice while it lists them anew.

use std::{
    cell::{Ref, RefCell},
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    mem::take,
    pin::pin,
    rc::Rc,
    time::Duration,
};

use futures_util::TryStreamExt;
use kube::{Api, Resource, runtime::watcher};
use serde::de::DeserializeOwned;
use tokio::{
    sync::Notify,
    task::spawn_local,
    time::{Instant, sleep},
};

use crate::{
    event::{Event, Events},
    snapshot::Part,
    task::Task,
};

/// The first and the longest wait before the objects are listed again after an error.
const RELIST: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

/// What to watch, and what to keep of it.
pub struct Watch<K, V> {
    pub api: Api<K>,
    pub config: watcher::Config,
    /// An object's key, and what is kept under it, if anything.
    pub digest: fn(K) -> (String, Option<V>),
    pub part: Part,
    /// What it means for users if the watch fails.
    pub trouble: &'static str,
}

pub struct Contents<V> {
    pub items: BTreeMap<String, V>,
    pub is_listed: bool,
    /// The agent has lost the right to these objects, so it alone no longer sees them change.
    pub is_denied: bool,
    changed: BTreeSet<String>,
}

pub struct Mirror<V> {
    contents: Rc<RefCell<Contents<V>>>,
    events: Events,
    part: Part,
    _watching: Task,
}

impl<V: PartialEq + 'static> Mirror<V> {
    /// `changes` is notified of each.
    pub fn start<K>(watch: Watch<K, V>, changes: &Rc<Notify>, events: &Events) -> Self
    where
        K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let (items, is_listed, is_denied, changed) = Default::default();
        let contents = Rc::new(RefCell::new(Contents { items, is_listed, is_denied, changed }));
        let part = watch.part;
        let watcher = Watcher {
            watch,
            contents: contents.clone(),
            changes: changes.clone(),
            events: events.clone(),
        };
        Self {
            contents,
            events: events.clone(),
            part,
            _watching: spawn_local(watcher.keep_up()).into(),
        }
    }

    pub fn contents(&self) -> Ref<'_, Contents<V>> {
        self.contents.borrow()
    }

    /// The keys whose values have changed since the last call.
    pub fn take_changed(&self) -> BTreeSet<String> {
        take(&mut self.contents.borrow_mut().changed)
    }
}

impl<V> Drop for Mirror<V> {
    fn drop(&mut self) {
        self.events.try_send(Event::Trouble(self.part, None));
    }
}

struct Watcher<K, V> {
    watch: Watch<K, V>,
    contents: Rc<RefCell<Contents<V>>>,
    changes: Rc<Notify>,
    events: Events,
}

impl<K, V: PartialEq> Watcher<K, V>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    /// After an error the objects are listed anew. A watch that merely resumed would stay silent
    /// where nothing changes, and nothing would show that the trouble is over.
    async fn keep_up(self) {
        let mut wait = RELIST.0;
        loop {
            let started = Instant::now();
            let Err(error) = self.list_and_watch().await else { continue };
            let code = status_of(&error);
            // The server answers 410 once it has compacted its history, which is routine.
            if code != Some(410) {
                let trouble = format!("{}: {error}", self.watch.trouble);
                self.events.send(Event::Trouble(self.watch.part, Some(trouble))).await;
            }
            if matches!(code, Some(401 | 403)) {
                self.contents.borrow_mut().is_denied = true;
                self.changes.notify_one();
            }
            wait = if started.elapsed() > RELIST.1 { RELIST.0 } else { (wait * 2).min(RELIST.1) };
            sleep(wait.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }

    async fn list_and_watch(&self) -> watcher::Result<()> {
        let Watch { api, config, digest, part, .. } = &self.watch;
        let mut stream = pin!(watcher(api.clone(), config.clone()));
        let (mut unlisted, mut _all_clear) = (BTreeSet::new(), None::<Task>);
        while let Some(change) = stream.try_next().await? {
            match change {
                watcher::Event::Init => {
                    unlisted = self.contents.borrow().items.keys().cloned().collect()
                }
                watcher::Event::InitApply(object) | watcher::Event::Apply(object) => {
                    let (key, value) = digest(object);
                    unlisted.remove(&key);
                    self.set(key, value);
                }
                watcher::Event::Delete(object) => self.set(digest(object).0, None),
                watcher::Event::InitDone => {
                    take(&mut unlisted).into_iter().for_each(|key| self.set(key, None));
                    let mut contents = self.contents.borrow_mut();
                    (contents.is_listed, contents.is_denied) = (true, false);
                    self.changes.notify_one();
                    // Listing may be allowed where watching is not, so the watch has to last a moment.
                    let (events, part) = (self.events.clone(), *part);
                    let all_clear = spawn_local(async move {
                        sleep(RELIST.0).await;
                        events.send(Event::Trouble(part, None)).await;
                    });
                    _all_clear = Some(all_clear.into());
                }
            }
        }
        Ok(())
    }

    fn set(&self, key: String, value: Option<V>) {
        let mut contents = self.contents.borrow_mut();
        if contents.items.get(&key) != value.as_ref() {
            match value {
                Some(value) => contents.items.insert(key.clone(), value),
                None => contents.items.remove(&key),
            };
            contents.changed.insert(key);
            self.changes.notify_one();
        }
    }
}

fn status_of(error: &watcher::Error) -> Option<u16> {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchFailed(kube::Error::Api(status))
        | WatchError(status) => Some(status.code),
        _ => None,
    }
}
