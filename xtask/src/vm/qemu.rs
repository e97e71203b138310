//! QEMU and its command line. It runs in the scratch directory, where its sockets are.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use debian_archive::{Arch, Packages, Suite, Tree};

use super::Options;

pub(super) const INITRAMFS: &str = "initramfs";
pub(super) const DEVICE_SOCKET: &str = "device";
/// The guest's serial ports 1 to 4, each joined to the socket of this name.
pub(super) const PORTS: [&str; 4] = ["control", "stdin", "stdout", "stderr"];

const MEMORY: &str = "2G";
/// A server and a client that both poll need one each.
const PROCESSORS: &str = "2";

/// Whatever the kernel has to warn of ends the guest at once, and so fails the run. The taints are
/// a bad page, an oops and a warning. A busy host must not look like a soft lock-up.
/// With page table isolation, QEMU would empty its TLB at each system call.
const KERNEL_ARGUMENTS: &str = "console=ttyAMA0 quiet net.ifnames=0 panic=-1 oops=panic \
    panic_on_warn=1 panic_on_taint=0x2a0 hung_task_panic=1 softlockup_panic=1 watchdog_thresh=60 \
    iommu.passthrough=0 iommu.strict=1 kpti=0";

/// Debian 13's own QEMU, 10.0, lacks the vfio-user client.
pub(super) fn fetch() -> Result<Tree> {
    Packages::new(Suite::TrixieBackports, Arch::HOST, ["qemu-system-arm"])
        .runnable()
        .fetch()
}

pub(super) struct Machine<'a> {
    pub(super) options: &'a Options,
    pub(super) kernel: &'a Path,
    pub(super) root: &'a Path,
    pub(super) shared: &'a Path,
    pub(super) console: &'a Path,
}

impl Machine<'_> {
    pub(super) fn command(&self, qemu: &Tree) -> Command {
        let mut command = qemu.command("usr/bin/qemu-system-aarch64");
        command
            .args(["-nodefaults", "-no-user-config", "-no-reboot"])
            .args(["-display", "none", "-nic", "none"])
            .args(["-run-with", "exit-with-parent=on"])
            .args(["-machine", "virt,gic-version=3,memory-backend=memory"])
            .args(["-accel", "tcg", "-cpu", self.options.processor()])
            .args(["-smp", PROCESSORS, "-m", MEMORY, "-object"])
            // Unless it is shared, the model's DMA goes to a copy.
            .arg(format!(
                "memory-backend-memfd,id=memory,size={MEMORY},share=on"
            ))
            .args(["-initrd", INITRAMFS, "-append", KERNEL_ARGUMENTS, "-kernel"])
            .arg(self.kernel)
            .args(["-serial", "chardev:console", "-chardev"])
            .arg(with_path("file,id=console", self.console));

        if self.options.iommu {
            // QEMU's SMMU cannot tell a device outside QEMU what is mapped.
            command.args(["-device", "virtio-iommu-pci"]);
        }
        for card in 0..self.options.cards {
            let suffix = if card == 0 {
                String::new()
            } else {
                format!(".{card}")
            };
            command.arg("-device").arg(format!(
                r#"{{"driver":"vfio-user-pci","socket":{{"type":"unix","path":"{DEVICE_SOCKET}{suffix}"}},
                    "x-msg-timeout":{REPLY_TIMEOUT_MS}}}"#
            ));
        }

        let share = "local,security_model=none,multidevs=remap,mount_tag";
        command
            .arg("-virtfs")
            .arg(with_path(&format!("{share}=root,readonly=on"), self.root))
            .arg("-virtfs")
            .arg(with_path(&format!("{share}=shared"), self.shared))
            .args(["-device", "virtio-serial-pci,max_ports=8"]);
        for (number, port) in (1..).zip(PORTS) {
            command
                .args(["-chardev", &format!("socket,id={port},path={port}")])
                .args([
                    "-device",
                    &format!("virtserialport,nr={number},chardev={port}"),
                ]);
        }
        command
    }
}

/// A register read waits behind every doorbell before it, and one of those may move gigabytes.
const REPLY_TIMEOUT_MS: u32 = 600_000;

/// Adds a path to a list of options, in which a comma is written twice.
fn with_path(options: &str, path: &Path) -> OsString {
    let path = path.as_os_str().as_bytes();
    let pieces: Vec<_> = path.split(|&byte| byte == b',').collect();
    OsString::from_vec([options.as_bytes(), b",path=", &pieces.join(&b",,"[..])].concat())
}
