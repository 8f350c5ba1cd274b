//! A job under `exec` sees the limits of the cgroup that it came from, and stays bound by them.
//!
//! Where the memory and CPU controllers are on cgroup v1, the job has to keep its place in those
//! hierarchies, and below its own cgroup in the unified one.

use std::{fs, path::PathBuf, process::Command};

use breaker_tests::*;

const MEMORY: &str = "268435456";
const CPU: &str = "100000 100000";

/// Prints the limits of process `$1` as the JVM and Node find them, in its own cgroups alone.
const LOOK: &str = r#"
grep -v ^0: /proc/$1/cgroup
own=$(awk '$3 == "cgroup2" { print $2; exit }' /proc/mounts)$(sed -n 's/^0:://p' /proc/$1/cgroup)
cat $own/memory.max $own/cpu.max 2>/dev/null
old=/sys/fs/cgroup/memory$(sed -n 's/^[0-9]*:memory://p' /proc/$1/cgroup)
cat $old/memory.limit_in_bytes 2>/dev/null || true
"#;

/// A runner's cgroup, with limits if cgroup v2 has the controllers, and a process that waits in it.
struct Runner {
    lab: Lab,
    cgroup: PathBuf,
    bystander: Option<Process>,
    is_unified: bool,
}

impl Runner {
    fn new() -> Self {
        let lab = Lab::new();
        lab.write("look", LOOK);
        let top = lab.cgroup.ancestors().filter(|above| above.join("cgroup.procs").exists()).last();
        let top = top.unwrap();
        let is_unified = sh(&format!("cat {top:?}/cgroup.controllers")).contains("memory");
        // The tests' own cgroup has processes, so it cannot hand controllers down.
        let name = format!("{}-runner", lab.cgroup.file_name().unwrap().display());
        let cgroup = if is_unified { top } else { &lab.cgroup }.join(name);
        fs::create_dir(&cgroup).unwrap();
        if is_unified {
            sh(&format!(
                "echo +memory +cpu > {top:?}/cgroup.subtree_control; cd {cgroup:?}
                 echo {MEMORY} > memory.max; echo {CPU} > cpu.max
                 [ ! -e memory.swap.max ] || echo 0 > memory.swap.max"
            ));
        }
        let bystander = Some(Process::quiet(Lab::command_in(&cgroup, "sleep").arg("600")));
        let runner = Self { lab, cgroup, bystander, is_unified };
        until("the bystander has joined", || runner.is_as_it_was());
        runner
    }

    fn pid(&self) -> String {
        self.bystander.as_ref().unwrap().id().to_string()
    }

    /// A script in the runner's cgroup, where `$0` is the agent and `$1` the bystander.
    fn script(&self, script: &str) -> Command {
        let mut command = Lab::command_in(&self.cgroup, "sh");
        command.args(["-ec", script]).arg(&self.lab.binary).arg(self.pid());
        command.current_dir(self.lab.path(""));
        command
    }

    /// What a process sees with no agent.
    fn limits(&self) -> String {
        let limits = succeed(&mut self.script("sh look $1"));
        let expected = if self.is_unified { &format!("{MEMORY}\n{CPU}\n") } else { ":memory:" };
        assert_contains!(limits, expected);
        limits
    }

    fn job_cgroup_prefix(&self) -> String {
        format!("/{}/breaker-agent-", self.cgroup.file_name().unwrap().display())
    }

    fn is_as_it_was(&self) -> bool {
        let read = |file| fs::read_to_string(self.cgroup.join(file)).unwrap();
        let mut entries = fs::read_dir(&self.cgroup).unwrap().flatten();
        read("cgroup.procs").lines().any(|pid| pid == self.pid())
            && read("cgroup.subtree_control").trim().is_empty()
            && !entries.any(|entry| entry.path().is_dir())
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.bystander.take();
        _ = fs::remove_dir(&self.cgroup);
    }
}

#[test]
fn a_job_and_its_neighbours_see_their_limits_and_stay_bound_by_them() {
    let runner = Runner::new();
    let limits = runner.limits();
    let look = r#"$0 exec -- sh -c "sh look \$\$; sh look $1; cat /proc/self/cgroup >&2""#;
    let (_, seen, place) = run(&mut runner.script(look));
    assert_eq!(seen, limits.repeat(2), "{place}");
    assert_contains!(place, runner.job_cgroup_prefix());
    assert!(runner.is_as_it_was());
    if runner.is_unified {
        let hog = "$0 exec -- dd if=/dev/zero of=/dev/null bs=400M count=1 || echo $?";
        assert_eq!(run(&mut runner.script(hog)).1, "137\n");
    }
}

#[test]
fn an_adopted_process_keeps_the_limits_of_its_own_cgroup_and_returns_to_it() {
    let runner = Runner::new();
    let (limits, pid) = (runner.limits(), runner.pid());
    let above = runner.cgroup.parent().unwrap().to_str().unwrap();
    // Only a cgroup of the test's own making may be guarded as a whole.
    let whole = if runner.is_unified { runner.cgroup.to_str().unwrap() } else { above };
    for flags in [&[][..], &["--whole-cgroup", "--cgroup", whole]] {
        let look = format!("sh look {pid}; cat /proc/{pid}/cgroup >&2");
        let mut command = runner.lab.launch(Launch::Root);
        let (_, seen, place) =
            run(command.args(["exec", "--adopt", &pid]).args(flags).args(["sh", "-c", &look]));
        assert_eq!(seen, limits, "{place}");
        assert_contains!(place, runner.job_cgroup_prefix());
        assert!(runner.is_as_it_was());
    }
}

#[test]
fn a_job_keeps_its_limits_when_another_ends_and_a_killed_agent_is_cleaned_up_after() {
    let runner = Runner::new();
    let limits = runner.limits();
    let overlapping = r#"
        $0 exec -- sh -c 'touch first; until [ -e second ]; do sleep 0.1; done' & first=$!
        until [ -e first ]; do kill -0 $first; sleep 0.1; done
        $0 exec -- sh -c 'touch second; until [ -e alone ]; do sleep 0.1; done; sh look $$' &
        wait $first; touch alone; wait"#;
    assert_eq!(succeed(&mut runner.script(overlapping)), limits);
    assert!(runner.is_as_it_was());

    let killed = "$0 exec -- sh -c 'kill -9 $PPID' || sh look $1; sleep 1; $0 exec -- true";
    assert_eq!(succeed(&mut runner.script(killed)), limits);
    assert!(runner.is_as_it_was());
}
