//! The holds that were given to this agent, and the file in which they outlast it.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use tokio::task::spawn_blocking;

use crate::holds::Holds;

pub struct StateFile {
    /// `None` if the holds end with the process.
    pub path: Option<PathBuf>,
    pub holds: Holds,
}

impl StateFile {
    /// A file that cannot be read may have held a pause, so one stands in for it. The sentence that
    /// comes with it says so.
    pub fn open(path: Option<PathBuf>) -> (Self, Option<String>) {
        let (holds, trouble) = match path.as_deref().map(|path| (path, read(path))) {
            None => (Holds::default(), None),
            Some((path, Ok(holds))) => {
                (holds.clone(), write(path, &holds).err().map(|it| unwritable(path, &it)))
            }
            Some((path, Err(why))) => {
                let holds = Holds::paused_because("the state file could not be read".into());
                let aside = path.with_added_extension(format!(
                    "unreadable-{}",
                    Timestamp::now().as_millisecond()
                ));
                // The pause takes the file's place before a further restart could find none.
                let kept = match fs::hard_link(path, &aside).and_then(|()| write(path, &holds)) {
                    Ok(()) => format!("It is kept as {}", aside.display()),
                    Err(error) => format!("It cannot be put aside either: {error}"),
                };
                let path = path.display();
                (
                    holds,
                    Some(format!(
                        "cannot read the state file {path}, so the agent is paused until `resume`: {why}. {kept}"
                    )),
                )
            }
        };
        (Self { path, holds }, trouble)
    }

    /// The error is a sentence for the operator.
    pub async fn save(&self) -> Result<(), String> {
        let (Some(path), holds) = (self.path.clone(), self.holds.clone()) else { return Ok(()) };
        let save = move || write(&path, &holds).map_err(|error| unwritable(&path, &error));
        spawn_blocking(save).await.map_err(|error| error.to_string())?
    }
}

fn unwritable(path: &Path, error: &io::Error) -> String {
    format!(
        "cannot write the state file {}, so a restart undoes `pause`, `force`, `resume` and `reset`: {error}",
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
