//! The session's private directory: its sockets, and what Linux would show in `/sys` and `/dev`.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{env, fs, io};

use anyhow::{Context, Result};
use hns_core::verbs::GidType;
use hns_kernel_abi::uverbs::ABI_VERSION;
use hns_sim_protocol::{DEVICE_NODE, DEVICE_NUMBER};
use tempfile::TempDir;

use super::DEVICE;
use super::environment::suits_a_list;
use crate::machine::Machine;
use crate::port;

/// A longer parent would not leave room in a socket's address.
const LONGEST_PARENT: usize = 64;
/// The version of hns-abi, which has never changed.
const DRIVER_ABI_VERSION: u32 = 1;

pub struct Directory {
    directory: TempDir,
    /// Removes the directory if we are killed: it waits for the end of a pipe that only we hold.
    _janitor: Child,
}

impl Directory {
    pub fn create(machine: &Machine) -> Result<Self> {
        let wanted = env::temp_dir();
        let usable = wanted.is_absolute()
            && wanted.as_os_str().len() <= LONGEST_PARENT
            && suits_a_list(&wanted);
        let parent = if usable { &wanted } else { Path::new("/tmp") };
        let directory = tempfile::Builder::new()
            .prefix("hns-sim.")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(parent)
            .with_context(|| format!("cannot make a directory in {}", parent.display()))?;
        let janitor = Command::new("/bin/sh")
            .args(["-c", r#"read -r _; command -p rm -rf -- "$0""#])
            .arg(directory.path())
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context("cannot run /bin/sh")?;
        populate(directory.path(), machine)
            .with_context(|| format!("cannot fill {}", directory.path().display()))?;
        Ok(Self {
            directory,
            _janitor: janitor,
        })
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }
}

/// Groups of four hexadecimal digits, as sysfs prints GUIDs and GIDs.
fn in_groups(bytes: &[u8]) -> String {
    let groups = bytes
        .chunks(2)
        .map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}

fn populate(root: &Path, machine: &Machine) -> io::Result<()> {
    let attr = machine.driver.attr();
    let (vendor, part) = (attr.vendor_id, attr.vendor_part_id);
    let classes = root.join("sys/class");
    let put = |directory: &str, files: &[(&str, &dyn std::fmt::Display)]| {
        let directory = classes.join(directory);
        fs::create_dir_all(&directory)?;
        files
            .iter()
            .try_for_each(|(name, value)| fs::write(directory.join(name), format!("{value}\n")))
    };

    put("infiniband_verbs", &[("abi_version", &ABI_VERSION)])?;
    let number = format!("{}:{}", DEVICE_NUMBER.0, DEVICE_NUMBER.1);
    put(
        "infiniband_verbs/uverbs0",
        &[
            ("ibdev", &DEVICE),
            ("dev", &number),
            ("abi_version", &DRIVER_ABI_VERSION),
        ],
    )?;

    let (device, guid) = (format!("infiniband/{DEVICE}"), in_groups(&port::GUID));
    put(
        &device,
        &[
            ("node_type", &"1: CA"),
            ("node_guid", &guid),
            ("sys_image_guid", &guid),
        ],
    )?;
    let modalias = format!("pci:v{vendor:08X}d{part:08X}sv{vendor:08X}sd00000000bc02sc00i00");
    let ids = [vendor, part].map(|id| format!("{id:#06x}"));
    put(
        &format!("{device}/device"),
        &[
            ("modalias", &modalias),
            ("vendor", &ids[0]),
            ("device", &ids[1]),
        ],
    )?;

    let port = format!("{device}/ports/{}", port::NUMBER);
    put(&port, &[("link_layer", &"Ethernet")])?;
    put(&format!("{port}/pkeys"), &[("0", &"0xffff")])?;
    // The first unused entry stands for all of them: hundreds of files would slow every start.
    let unused = port::GIDS.len();
    for index in 0..=unused {
        let (name, entry) = (index.to_string(), port::GIDS.get(index));
        let gid = entry.map_or([0; 16], |entry| entry.gid);
        let is_v2 = entry.is_some_and(|entry| entry.kind == GidType::RoceV2);
        put(&format!("{port}/gids"), &[(&name, &in_groups(&gid))])?;
        put(
            &format!("{port}/gid_attrs/types"),
            &[(&name, &if is_v2 { "RoCE v2" } else { "IB/RoCE v1" })],
        )?;
        if entry.is_some() {
            put(
                &format!("{port}/gid_attrs/ndevs"),
                &[(&name, &port::NETWORK_DEVICE)],
            )?;
        }
    }
    for table in ["gids", "gid_attrs/types"].map(|table| classes.join(&port).join(table)) {
        for index in unused + 1..attr.gid_tbl_len as usize {
            fs::hard_link(
                table.join(unused.to_string()),
                table.join(index.to_string()),
            )?;
        }
    }

    // Programs look at the node before they open it. Opening it is the preload library's affair.
    let node = root.join(DEVICE_NODE.to_string_lossy().trim_start_matches('/'));
    fs::create_dir_all(node.parent().unwrap_or(root))?;
    symlink("/dev/null", node)
}
