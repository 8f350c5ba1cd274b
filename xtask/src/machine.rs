//! Runs the tests that need a whole machine: Debian 12 in QEMU, with systemd and Docker.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{
    debian, dist,
    portable::Architecture,
    qemu::{self, Machine},
    setup, target_dir,
};

const PACKAGES: [&str; 12] = [
    "apparmor",
    "busybox-static",
    "curl",
    "dbus",
    "docker-compose",
    "docker.io",
    "iproute2",
    "linux-image-cloud-amd64",
    "nftables",
    "sudo",
    "systemd-sysv",
    "udev",
];
/// The second disk holds the tests, which run once the machine is up.
const SETUP: &str = r#"
mkdir /lab
echo "/dev/vdb /lab ext4 defaults" > /etc/fstab
printf "[Unit]\nAfter=docker.service\nRequiresMountsFor=/lab\n[Service]\nExecStart=/bin/sh /lab/command\n" > /etc/systemd/system/lab.service
systemctl add-wants multi-user.target lab.service
systemctl mask serial-getty@ttyS0.service apt-daily.timer apt-daily-upgrade.timer e2scrub_reap.service
"#;

/// The packages and the image have to be built already.
pub fn run(sh: &Shell, filters: &[String]) -> Result<()> {
    let system = debian::installed(sh, &PACKAGES, SETUP)?;
    let _path = setup::push_path(sh, "/usr/sbin:/sbin".as_ref());
    let stage = sh.create_temp_dir()?;
    let (stage, dist, lab) = (stage.path(), dist::folder(), target_dir().join("machine.ext4"));
    let tests = qemu::test_binary(cmd!(sh, "cargo build --locked --workspace"), "machine")?;
    cmd!(sh, "cp {tests} {stage}/tests").quiet().run()?;
    cmd!(sh, "cp -r {dist} deploy docs {stage}").quiet().run()?;
    let command = format!(
        "exec >/dev/ttyS0 2>&1; cd /lab; ./tests --test-threads 1 {}; echo the tests exited with $?; systemctl poweroff -ff",
        filters.join(" ")
    );
    sh.write_file(stage.join("command"), command)?;
    sh.write_file(&lab, "")?;
    cmd!(sh, "mke2fs -q -t ext4 -d {stage} {lab} 512M").quiet().run()?;

    let (kernel, initrd) = (system.join("kernel"), system.join("initrd"));
    let parameters = "root=/dev/vda rw systemd.show_status=false";
    let mut machine =
        Machine::new(sh, "machine", Architecture::Amd64, [&kernel, &initrd], parameters)?;
    for disk in [system.join("disk"), lab] {
        let drive = format!("file={},format=raw,if=virtio,snapshot=on", disk.display());
        machine.qemu.args(["-drive", &drive]);
    }
    qemu::run(sh, &mut [machine])
}
