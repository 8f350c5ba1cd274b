//! The file in which this agent's own holds outlast it.
//!
//! It is read once, at the start. From then on it only follows the control loop's record, on a
//! thread of its own, so no slow or full disk holds up a command. A failed save is tried again until
//! it succeeds, and once more at exit.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::Timestamp;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{sleep, timeout},
};

use crate::{
    event::{Event, Events},
    holds::Holds,
    snapshot::Part,
    task,
};

const RETRY: Duration = Duration::from_secs(1);
/// For how long a command or the exit waits for the disk. The CLI gives up after twice that.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_WAITING: usize = 1_024;

/// It is called after the next attempt to save, with the error if that failed.
type Waiter = Box<dyn FnOnce(Option<String>) + Send>;

pub struct StateFile {
    /// `None` if the holds end with the process.
    path: Option<PathBuf>,
    holds: watch::Receiver<Holds>,
    trouble: Option<String>,
    /// The last save has failed.
    is_behind: bool,
}

impl StateFile {
    /// Returns the stored holds too, in the channel that the file will follow. A file that cannot be
    /// read may have held a pause, so one stands in for it.
    pub fn open(path: Option<PathBuf>) -> (Self, watch::Sender<Holds>) {
        let (holds, trouble, is_behind) = match path.as_deref().map(|path| (path, read(path))) {
            None => (Holds::default(), None, false),
            Some((path, Ok(holds))) => {
                let trouble = write(path, &holds).err().map(|error| unwritable(path, &error));
                (holds, trouble.clone(), trouble.is_some())
            }
            Some((path, Err(why))) => {
                let holds = Holds::paused_because("the state file could not be read".into());
                let kept = put_aside(path, &holds);
                let trouble = format!(
                    "cannot read the state file {}, so the agent is paused until `resume`: {why}. {kept}",
                    path.display()
                );
                (holds, Some(trouble), false)
            }
        };
        let (sender, holds) = watch::channel(holds);
        (Self { path, holds, trouble, is_behind }, sender)
    }

    /// Keeps the file up to date until the process ends. Returns `None` if there is no file.
    pub async fn follow(mut self, events: Events) -> io::Result<Option<Saver>> {
        let Some(path) = self.path.take() else { return Ok(None) };
        events.send(Event::Trouble(Part::StateFile, self.trouble.clone())).await;
        let (saver, waiters) = mpsc::channel(MAX_WAITING);
        task::spawn_thread("state-file", move || Ok(self.run(path, waiters, events)))?;
        Ok(Some(Saver(saver)))
    }

    async fn run(mut self, path: PathBuf, mut waiters: mpsc::Receiver<Waiter>, events: Events) {
        loop {
            let mut waiter = None;
            tokio::select! {
                Ok(()) = self.holds.changed() => self.is_behind = true,
                Some(next) = waiters.recv() => waiter = Some(next),
                () = sleep(RETRY), if self.is_behind => {}
                else => return,
            }
            if self.is_behind || self.holds.borrow().has_changed() {
                // The copy frees the channel's lock, which the control loop needs.
                let holds = self.holds.borrow_and_update().clone();
                self.trouble = write(&path, &holds).err().map(|error| unwritable(&path, &error));
                self.is_behind = self.trouble.is_some();
                events.send(Event::Trouble(Part::StateFile, self.trouble.clone())).await;
            }
            if let Some(waiter) = waiter {
                waiter(self.trouble.clone().filter(|_| self.is_behind));
            }
        }
    }
}

/// Lets others wait until the file has caught up.
#[derive(Clone)]
pub struct Saver(mpsc::Sender<Waiter>);

impl Saver {
    /// Returns once the holds are on disk, or else with a sentence for the operator.
    pub async fn save(&self) -> Option<String> {
        let (reply, answer) = oneshot::channel();
        _ = self.0.try_send(Box::new(move |trouble| _ = reply.send(trouble)));
        timeout(PATIENCE, answer).await.ok().and_then(Result::ok).unwrap_or_else(too_slow)
    }
}

/// Makes the last attempt to save, however the agent comes to its end.
pub struct SaveOnDrop(pub Saver);

impl Drop for SaveOnDrop {
    fn drop(&mut self) {
        let (reply, answer) = std::sync::mpsc::channel();
        _ = self.0.0.try_send(Box::new(move |trouble| _ = reply.send(trouble)));
        if let Some(trouble) = answer.recv_timeout(PATIENCE).unwrap_or_else(|_| too_slow()) {
            tracing::warn!("{trouble}");
        }
    }
}

fn too_slow() -> Option<String> {
    Some("the state file is still being written, so a restart may undo the last commands".into())
}

/// Keeps an unreadable file under another name, and says how that went. `holds` take its place
/// before a further restart could find no file.
fn put_aside(path: &Path, holds: &Holds) -> String {
    let aside =
        path.with_added_extension(format!("unreadable-{}", Timestamp::now().as_millisecond()));
    match fs::hard_link(path, &aside).and_then(|()| write(path, holds)) {
        Ok(()) => format!("It is kept as {}", aside.display()),
        Err(error) => format!("It cannot be put aside either: {error}"),
    }
}

fn unwritable(path: &Path, error: &io::Error) -> String {
    format!(
        "cannot write the state file {}, so until it can be written a restart undoes `pause`, `force`, `resume` and `reset`: {error}",
        path.display()
    )
}

fn read(path: &Path) -> Result<Holds, String> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Holds::default()),
        Ok(found) if !found.is_file() => Err("it is not a regular file".into()),
        _ => Holds::parse(&fs::read_to_string(path).map_err(|error| error.to_string())?),
    }
}

/// After a crash at any point, the file has either the old holds or the new ones.
fn write(path: &Path, holds: &Holds) -> io::Result<()> {
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let (path, new) = (std::path::absolute(path)?, path.with_added_extension("new"));
    let folder = path.parent().unwrap_or(&path);
    fs::create_dir_all(folder)?;
    _ = fs::remove_file(&new);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&new)?;
    file.write_all(holds.to_json().as_bytes())?;
    file.sync_all()?;
    fs::rename(&new, &path)?;
    File::open(folder)?.sync_all()
}
