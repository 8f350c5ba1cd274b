//! Shows a job the limits of the cgroup that it came from.
//!
//! The job's cgroup lies below that one, so the kernel binds it by those limits anyway. But the JVM
//! and Node size their heaps by their own cgroup's files alone, so the limits are copied down. A
//! child has such files only if its parent hands it the controllers, and cgroup v2 lets only a parent
//! with no processes do that. So until the last job ends, the parent's other processes wait in a leaf
//! beside the job's, with the same copies. A cgroup beside the parent was rejected: it would double
//! the budget, and escape whoever kills the parent.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    thread::sleep,
    time::Duration,
};

/// The leaf's name goes on with the controllers that were enabled for it, as in `+cpu+memory`. So
/// any later agent can undo what a killed one did.
const LEAF: &str = "breaker-agent-others";
/// Runtimes size their heaps and thread pools by these.
const SIZING: [&str; 3] = ["memory.max", "memory.high", "cpu.max"];
/// These are copied along, but are no reason to move anybody. systemd sets `pids.max` on every unit.
const INCIDENTAL: [&str; 2] = ["memory.swap.max", "pids.max"];
const CONTROL: &str = "cgroup.subtree_control";
/// A process may fork while it is moved, and another agent may hold the lock.
const TRIES: u32 = 200;
const PAUSE: Duration = Duration::from_millis(10);

/// The content of each file that sets a limit, by the file's name.
pub struct Limits(BTreeMap<&'static str, String>);

impl Limits {
    /// The tightest of each kind that any of `cgroups` has. There are none on cgroup v1's
    /// controllers, whose cgroups the job never leaves.
    pub fn tightest<'a>(cgroups: impl Iterator<Item = &'a Path> + Clone) -> Self {
        let tightest = |file: &'static str| {
            let texts = cgroups.clone().flat_map(|cgroup| fs::read_to_string(cgroup.join(file)));
            let amounts = texts.filter_map(|text| Some((amount(&text)?, text)));
            Some((file, amounts.min_by(|one, other| one.0.total_cmp(&other.0))?.1))
        };
        let mut limits: BTreeMap<_, _> = SIZING.into_iter().filter_map(tightest).collect();
        if !limits.is_empty() {
            limits.extend(INCIDENTAL.into_iter().filter_map(tightest));
        }
        Self(limits)
    }

    /// Gives these limits to `child`, which lies right below `parent`.
    pub fn pass_down(&self, parent: &Path, child: &Path) -> io::Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let _lock = lock(parent)?;
        let lacking = self.0.keys().filter(|file| !child.join(file).exists());
        let controllers: BTreeSet<_> = lacking.filter_map(|file| file.split('.').next()).collect();
        if !controllers.is_empty() {
            enable(parent, &Vec::from_iter(controllers))?;
        }
        self.write_to(child)
    }

    fn write_to(&self, cgroup: &Path) -> io::Result<()> {
        self.0.iter().try_for_each(|(file, text)| fs::write(cgroup.join(file), text))
    }
}

/// Bytes, tasks or CPUs. `None` for `max`, which is no limit.
fn amount(text: &str) -> Option<f64> {
    let mut numbers = text.split_whitespace().map(|word| word.parse::<f64>().ok());
    Some(numbers.next()?? / numbers.next().flatten().unwrap_or(1.0))
}

fn enable(parent: &Path, controllers: &[&str]) -> io::Result<()> {
    let request = format!("+{}", controllers.join(" +"));
    // The root cgroup, which alone has no type, may keep its processes.
    if !parent.join("cgroup.type").exists() {
        return fs::write(parent.join(CONTROL), request);
    }
    let leaf = parent.join(format!("{LEAF}+{}", controllers.join("+")));
    fs::create_dir_all(&leaf)?;
    while_busy(|| {
        move_processes(parent, &leaf)?;
        fs::write(parent.join(CONTROL), &request)
    })?;
    let Limits(mut own) = Limits::tightest([parent].into_iter());
    own.retain(|file, _| leaf.join(file).exists());
    Limits(own).write_to(&leaf)
}

/// Puts `parent` back as it was, unless another job `needs_it` as it is.
pub fn restore(parent: &Path, needs_it: impl FnOnce() -> bool) -> io::Result<()> {
    if leaves(parent).is_empty() {
        return Ok(());
    }
    let _lock = lock(parent)?;
    if needs_it() {
        return Ok(());
    }
    let leaves = leaves(parent);
    for name in leaves.iter().filter_map(|leaf| leaf.file_name()?.to_str()) {
        fs::write(parent.join(CONTROL), name[LEAF.len()..].replace('+', " -"))?;
    }
    leaves.iter().try_for_each(|leaf| dissolve(leaf, parent))
}

/// The cgroup that a process in `cgroup` would be in, if no job were running beside it.
pub fn origin(cgroup: &Path) -> &Path {
    cgroup.parent().filter(|_| is_leaf(cgroup)).unwrap_or(cgroup)
}

/// Removes `cgroup` and all below it. Their processes go to `home`, or to where its own are waiting.
pub fn dissolve(cgroup: &Path, home: &Path) -> io::Result<()> {
    while_busy(|| {
        let waiting = if is_leaf(cgroup) { None } else { leaves(home).pop() };
        let tree = walkdir::WalkDir::new(cgroup).contents_first(true).into_iter().flatten();
        tree.filter(|entry| entry.file_type().is_dir()).try_for_each(|entry| {
            move_processes(entry.path(), waiting.as_deref().unwrap_or(home))?;
            fs::remove_dir(entry.path())
        })
    })
}

fn is_leaf(cgroup: &Path) -> bool {
    cgroup.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(LEAF.as_bytes()))
}

fn leaves(parent: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| is_leaf(path)).collect()
}

fn move_processes(from: &Path, to: &Path) -> io::Result<()> {
    // A process of another PID namespace is listed as 0, which would move the writer.
    for pid in fs::read_to_string(from.join("cgroup.procs"))?.lines().filter(|&pid| pid != "0") {
        // It may have ended meanwhile. If it has not, the next step finds the cgroup busy.
        _ = fs::write(to.join("cgroup.procs"), pid);
    }
    Ok(())
}

/// Keeps other agents from rearranging `parent`, until it is dropped.
fn lock(parent: &Path) -> io::Result<File> {
    let file = File::open(parent.join(CONTROL))?;
    while_busy(|| Ok(file.try_lock()?))?;
    Ok(file)
}

fn while_busy(mut attempt: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    let passing = [ErrorKind::ResourceBusy, ErrorKind::WouldBlock];
    for _ in 1..TRIES {
        match attempt() {
            Err(error) if passing.contains(&error.kind()) => sleep(PAUSE),
            result => return result,
        }
    }
    attempt()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tightest(cgroups: &[&[(&str, &str)]]) -> Vec<(&'static str, String)> {
        let folders: Vec<_> = cgroups.iter().map(|_| tempfile::tempdir().unwrap()).collect();
        for (folder, files) in folders.iter().zip(cgroups) {
            files
                .iter()
                .for_each(|(file, text)| fs::write(folder.path().join(file), text).unwrap());
        }
        Limits::tightest(folders.iter().map(|folder| folder.path())).0.into_iter().collect()
    }

    #[test]
    fn the_tightest_limit_of_each_kind_is_taken() {
        let limits = tightest(&[
            &[("memory.max", "max\n"), ("cpu.max", "20000 10000\n")],
            &[("memory.max", "4096\n"), ("cpu.max", "50000 100000\n")],
        ]);
        assert_eq!(limits, [("cpu.max", "50000 100000\n".into()), ("memory.max", "4096\n".into())]);
    }

    #[test]
    fn an_ordinary_unit_has_nothing_to_pass_down() {
        let unit = [("memory.max", "max\n"), ("cpu.max", "max 100000\n"), ("pids.max", "4915\n")];
        assert_eq!(tightest(&[&unit]), []);
    }
}
