//! `hnsctl driver`, in a mount namespace where `/sys` is made up and `/sbin` only takes notes.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use hns_test_support::{Output, Run, dist};
use tempfile::TempDir;

/// A vendor, a device and a revision.
type Id = [&'static str; 3];
const HIP08: Id = ["0x19e5", "0xa222", "0x21"];
const HIP09: Id = ["0x19e5", "0xa228", "0x30"];
const HIP08_VF: Id = ["0x19e5", "0xa22f", "0x21"];
const HIP09_VF: Id = ["0x19e5", "0xa22f", "0x30"];
const ETHERNET_ONLY: Id = ["0x19e5", "0xa221", "0x30"];
const ETHERNET_ONLY_VF: Id = ["0x19e5", "0xa22e", "0x30"];
const OTHER_VENDOR: Id = ["0x8086", "0xa228", "0x30"];

const ENTER: &str = r#"
    mount --bind sys /sys && mount --bind sbin /sbin &&
        mount --bind osrelease /proc/sys/kernel/osrelease && exec "$@"
"#;
const NOTE_TAKER: &str = r#"#!/bin/sh
echo "${0##*/} $*" >>calls
[ ! -e not-installed ]
"#;

struct Host(TempDir);

/// A PCI function's directory.
struct Function(PathBuf);

impl Host {
    /// One on which `module` is loaded.
    fn running(module: &str) -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        fs::create_dir_all(host.path("sys/module").join(module)).unwrap();
        fs::create_dir(host.path("sbin")).unwrap();
        for program in ["sbin/modprobe", "sbin/rmmod"] {
            host.write(program, NOTE_TAKER);
            fs::set_permissions(host.path(program), fs::Permissions::from_mode(0o755)).unwrap();
        }
        host.write("calls", "");
        host.write("osrelease", "6.1.0-50-arm64\n");
        host
    }

    fn new() -> Self {
        Self::running("hns_roce_hw_v2")
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// Function `0000:7d:00.NUMBER`, whose port is `ethNUMBER`.
    fn function(&self, number: u8, id: Id) -> Function {
        let function = self.path(&format!("sys/bus/pci/devices/0000:7d:00.{number}"));
        fs::create_dir_all(function.join(format!("net/eth{number}"))).unwrap();
        for (attribute, value) in ["vendor", "device", "revision"].into_iter().zip(id) {
            fs::write(function.join(attribute), format!("{value}\n")).unwrap();
        }
        Function(function).bound_to("hns3")
    }

    /// What hnsctl said, and what it ran.
    fn switch_to(&self, driver: &str) -> (Output, String) {
        let mut unshare = Command::new("unshare");
        unshare.current_dir(self.0.path());
        unshare.args(["--map-root-user", "--mount", "sh", "-c", ENTER, "sh"]);
        let output = unshare.arg(dist("bin/hnsctl")).args(["driver", driver]);
        let output = output.run();
        (output, fs::read_to_string(self.path("calls")).unwrap())
    }

    #[track_caller]
    fn assert_refused(&self, reasons: &[&str]) {
        let (output, calls) = self.switch_to("rust");
        assert_eq!((output.status.code(), &*calls), (Some(1), ""), "{output}");
        let mut lines = output.stderr.lines();
        let headline = lines.next().unwrap();
        assert!(headline.contains("nothing has been changed"), "{output}");
        assert_eq!(lines.map(str::trim).collect::<Vec<_>>(), reasons);
    }

    #[track_caller]
    fn assert_switches(&self, driver: &str, old: &str, new: &str) {
        let (output, calls) = self.switch_to(driver);
        output.success();
        let ending = format!("rmmod {old}\nmodprobe --ignore-install {new}\n");
        assert!(calls.ends_with(&ending), "{calls}");
    }
}

impl Function {
    fn bound_to(self, driver: &str) -> Self {
        let link = self.0.join("driver");
        fs::remove_file(&link).ok();
        symlink(format!("../../../bus/pci/drivers/{driver}"), link).unwrap();
        self
    }

    fn with_vfs(self, count: u16) -> Self {
        fs::write(self.0.join("sriov_numvfs"), format!("{count}\n")).unwrap();
        self
    }

    fn child_of(self, parent: &Self) -> Self {
        symlink(&parent.0, self.0.join("physfn")).unwrap();
        self
    }

    /// `kind` is the directory that a bond, or a bridge, adds to its ports.
    fn under(self, master: &str, kind: &str) -> Self {
        let port = fs::read_dir(self.0.join("net")).unwrap().next().unwrap();
        let port = port.unwrap().path();
        fs::create_dir(port.join(kind)).unwrap();
        symlink(format!("../../virtual/net/{master}"), port.join("master")).unwrap();
        self
    }

    fn bonded(self) -> Self {
        self.under("bond0", "bonding_slave")
    }

    fn with_device(self, name: &str) -> Self {
        fs::create_dir_all(self.0.join("infiniband").join(name)).unwrap();
        self
    }
}

#[test]
fn a_bonded_port_is_refused() {
    let host = Host::new();
    host.function(0, HIP08).with_device("hns_0").bonded();
    host.function(1, HIP08).with_device("hns_1");
    host.function(2, HIP09).bonded();
    host.assert_refused(&[
        "eth0 (0000:7d:00.0) is a port of bond0",
        "eth2 (0000:7d:00.2) is a port of bond0",
    ]);
}

#[test]
fn a_roce_bond_is_refused() {
    let host = Host::new();
    host.function(0, HIP09).with_device("hns_bond_0");
    host.assert_refused(&["hns_bond_0 (0000:7d:00.0) is a RoCE bond"]);
}

#[test]
fn a_function_with_vfs_is_refused_wherever_they_are() {
    let host = Host::new();
    let parent = host.function(0, HIP09).with_vfs(2);
    host.function(1, HIP09_VF).child_of(&parent);
    host.function(2, HIP09_VF)
        .child_of(&parent)
        .bound_to("vfio-pci");
    host.assert_refused(&["0000:7d:00.0 has virtual functions enabled (sriov_numvfs is 2)"]);
}

#[test]
fn a_virtual_machines_vf_is_refused() {
    let host = Host::new();
    host.function(0, HIP09_VF).with_device("hns_0");
    host.assert_refused(&["0000:7d:00.0 is a virtual function"]);
}

#[test]
fn bonds_and_vfs_without_roce_are_no_reason() {
    let host = Host::new();
    host.function(0, HIP09)
        .with_vfs(0)
        .with_device("hns_0")
        .under("br0", "brport");
    let plain = host.function(1, ETHERNET_ONLY).with_vfs(1).bonded();
    host.function(2, ETHERNET_ONLY_VF).child_of(&plain).bonded();
    host.function(3, OTHER_VENDOR).with_vfs(4).bonded();
    host.function(4, HIP08_VF).bonded();
    host.function(5, HIP09_VF).bound_to("vfio-pci");
    host.assert_switches("rust", "hns_roce_hw_v2", "hns_roce_rs");
}

#[test]
fn the_way_back_is_always_open() {
    let host = Host::running("hns_roce_rs");
    host.function(0, HIP09).with_vfs(2).bonded();
    host.assert_switches("stock", "hns_roce_rs", "hns_roce_hw_v2");
}

#[test]
fn a_missing_module_is_blamed_on_the_kernel_only_before_6_1() {
    for (release, too_old) in [
        ("5.15.0-91-generic", true),
        ("6.0.12", true),
        ("6.1.0-50-arm64", false),
        ("6.12.117+deb13-arm64", false),
    ] {
        let host = Host::new();
        host.write("not-installed", "");
        host.write("osrelease", release);
        let (output, calls) = host.switch_to("rust");
        assert!(output.stderr.contains("is not installed"), "{output}");
        assert_eq!(output.stderr.contains("Linux 6.1"), too_old, "{output}");
        assert_eq!(calls, "modprobe --ignore-install --dry-run hns_roce_rs\n");
    }
}
