//! What Linux would show of the cards in `/sys` and `/dev`, in the same layout.

use std::fmt::Display;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use hns_core::verbs::GidType;
use hns_kernel_abi::uverbs::ABI_VERSION;
use hns_sim_protocol::{MANAGER_NODE, VERBS_NODE};

use crate::linux::{cm, uverbs};
use crate::machine::Machine;
use crate::port;

/// The version of hns-abi, which has never changed.
const DRIVER_ABI_VERSION: u32 = 1;
const LOOPBACK: &str = "/sys/class/net/lo";
const VERBS_CLASS: &str = "sys/class/infiniband_verbs";

fn put(directory: &Path, files: &[(&str, &dyn Display)]) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    files
        .iter()
        .try_for_each(|(name, value)| fs::write(directory.join(name), format!("{value}\n")))
}

fn link(target: impl AsRef<Path>, name: &Path) -> io::Result<()> {
    fs::create_dir_all(name.parent().unwrap_or(name))?;
    symlink(target, name)
}

/// Programs look at a node before they open it. Opening it is the preload library's affair.
fn add_node(root: &Path, name: &str) -> io::Result<()> {
    link("/dev/null", &root.join(name.trim_start_matches('/')))
}

fn number((major, minor): (u64, u64)) -> String {
    format!("{major}:{minor}")
}

/// Groups of four hexadecimal digits, as sysfs prints GUIDs and GIDs.
fn in_groups(bytes: &[u8]) -> String {
    let groups = bytes
        .chunks(2)
        .map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}

fn port_directory(root: &Path, card: u8) -> PathBuf {
    let name = port::device_name(card);
    root.join(format!(
        "sys/class/infiniband/{name}/ports/{}",
        port::NUMBER
    ))
}

pub fn firmware(machine: &Machine) -> String {
    let part = |shift| ((machine.driver.attr().fw_ver >> shift) as u16).to_string();
    [32u32, 16, 0].map(part).join(".")
}

pub fn populate(root: &Path, machines: &[Machine]) -> io::Result<()> {
    let verbs = root.join(VERBS_CLASS);
    put(&verbs, &[("abi_version", &ABI_VERSION)])?;
    put(
        &root.join("sys/class/misc/rdma_cm"),
        &[
            ("abi_version", &cm::ABI_VERSION),
            ("dev", &number(cm::DEVICE_NUMBER)),
        ],
    )?;
    add_node(root, MANAGER_NODE)?;
    machines
        .iter()
        .try_for_each(|machine| add_card(root, machine))
}

fn add_card(root: &Path, machine: &Machine) -> io::Result<()> {
    let (card, attr) = (machine.card.position(), machine.driver.attr());
    let (name, verbs) = (
        port::device_name(card),
        root.join(format!("{VERBS_CLASS}/uverbs{card}")),
    );
    // With a PCI address in its path, MPICH would look for it in the real topology, and crash.
    let function = root.join(format!("sys/devices/platform/hns-sim.{card}"));
    let (vendor, part) = (attr.vendor_id, attr.vendor_part_id);
    let modalias = format!("pci:v{vendor:08X}d{part:08X}sv{vendor:08X}sd00000000bc02sc00i00");
    let ids = [vendor, part].map(|id| format!("{id:#06x}"));
    put(
        &function,
        &[
            ("modalias", &modalias),
            ("vendor", &ids[0]),
            ("device", &ids[1]),
            ("numa_node", &0),
        ],
    )?;
    let interface = port::network_device(card);
    link(LOOPBACK, &function.join("net").join(&interface))?;
    link(LOOPBACK, &root.join(format!("sys/class/net/lo:hns{card}")))?;
    let device = function.join("infiniband").join(&name);
    // Absolute, for programs that follow links themselves.
    link(&device, &root.join("sys/class/infiniband").join(&name))?;
    link(
        &verbs,
        &function.join(format!("infiniband_verbs/uverbs{card}")),
    )?;
    link(&function, &device.join("device"))?;
    link(&function, &verbs.join("device"))?;
    put(
        &verbs,
        &[
            ("ibdev", &name),
            ("dev", &number(uverbs::device_number(card))),
            ("abi_version", &DRIVER_ABI_VERSION),
        ],
    )?;

    let guid = in_groups(&port::guid(card));
    put(
        &device,
        &[
            ("node_type", &"1: CA"),
            ("node_guid", &guid),
            ("sys_image_guid", &guid),
            ("node_desc", &""),
            ("fw_ver", &firmware(machine)),
        ],
    )?;
    add_port(&port_directory(root, card), card, attr.gid_tbl_len as usize)?;
    show_link(root, card, true)?;
    add_node(root, &format!("{VERBS_NODE}{card}"))
}

fn add_port(port: &Path, card: u8, gid_slots: usize) -> io::Result<()> {
    put(
        port,
        &[
            ("link_layer", &"Ethernet"),
            ("rate", &"100 Gb/sec (4X EDR)"),
            (
                "cap_mask",
                &format_args!("{:#010x}", uverbs::port_capabilities()),
            ),
            ("lid", &"0x0"),
            ("sm_lid", &"0x0"),
            ("lid_mask_count", &0),
            ("sm_sl", &0),
        ],
    )?;
    put(&port.join("pkeys"), &[("0", &"0xffff")])?;
    let [gids, types, interfaces] =
        ["gids", "gid_attrs/types", "gid_attrs/ndevs"].map(|name| port.join(name));
    // The first unused entry stands for all of them: hundreds of files would slow every start.
    let (entries, unused) = (port::gids(card), port::GID_COUNT);
    for index in 0..=unused {
        let (name, entry) = (index.to_string(), entries.get(index));
        let gid = entry.map_or([0; 16], |entry| entry.gid);
        let is_v2 = entry.is_some_and(|entry| entry.kind == GidType::RoceV2);
        put(&gids, &[(&name, &in_groups(&gid))])?;
        if entry.is_some() {
            put(
                &types,
                &[(&name, &if is_v2 { "RoCE v2" } else { "IB/RoCE v1" })],
            )?;
            put(&interfaces, &[(&name, &port::network_device(card))])?;
        } else {
            // Reading this gives EINVAL, as reading an unused entry's type must.
            link(format!("{LOOPBACK}/speed"), &types.join(name))?;
        }
    }
    for table in [gids, types] {
        for index in unused + 1..gid_slots {
            fs::hard_link(
                table.join(unused.to_string()),
                table.join(index.to_string()),
            )?;
        }
    }
    Ok(())
}

pub fn show_link(root: &Path, card: u8, up: bool) -> io::Result<()> {
    let (state, physical) = match up {
        true => ("4: ACTIVE", "5: LinkUp"),
        false => ("1: DOWN", "3: Disabled"),
    };
    put(
        &port_directory(root, card),
        &[("state", &state), ("phys_state", &physical)],
    )
}
