//! The port's addresses and counters, and the service level of its QP 1.

use core::ffi::CStr;
use core::sync::atomic::Ordering;

use hns_hw::Chip;
use hns_hw::command::{
    Descriptor, GidType as Framing, GmvEntryA, GmvEntryB, Opcode, SgidEntry, SmacEntry,
};

use super::{Core, Device};
use crate::error::ensure;
use crate::platform::{Health, Platform};
use crate::verbs::{GidEntry, GidType};
use crate::{Errno, Result};

/// The names under which Linux shows [`Device::counters`].
pub const COUNTER_NAMES: [&CStr; 22] = [
    c"rx_rc_pkt",
    c"rx_uc_pkt",
    c"rx_ud_pkt",
    c"rx_xrc_pkt",
    c"rx_pkt",
    c"rx_err_pkt",
    c"rx_cnp_pkt",
    c"tx_rc_pkt",
    c"tx_uc_pkt",
    c"tx_ud_pkt",
    c"tx_xrc_pkt",
    c"tx_pkt",
    c"tx_err_pkt",
    c"tx_cnp_pkt",
    c"trp_get_mpt_err_pkt",
    c"trp_get_irrl_err_pkt",
    c"ecn_doorbell",
    c"rx_buffer",
    c"trp_rx_sof",
    c"cq_cqe",
    c"cq_poe",
    c"cq_notify",
];
const COUNTERS_PER_DESCRIPTOR: usize = 3;

/// A GID as the `FIRST` and `LAST` fields of a layout have it.
pub(crate) fn gid_words(gid: [u8; 16]) -> (u64, u64) {
    let wide = u128::from_le_bytes(gid);
    (wide as u64, (wide >> 64) as u64)
}

/// A MAC address as a layout's field has it.
pub(crate) fn mac_word([a, b, c, d, e, f]: [u8; 6]) -> u64 {
    u64::from_le_bytes([a, b, c, d, e, f, 0, 0])
}

fn framing(entry: &GidEntry) -> Framing {
    match entry.kind {
        GidType::RoceV1 => Framing::ROCE_V1,
        GidType::RoceV2
            if core::net::Ipv6Addr::from(entry.gid)
                .to_ipv4_mapped()
                .is_some() =>
        {
            Framing::ROCE_V2_IPV4
        }
        GidType::RoceV2 => Framing::ROCE_V2_IPV6,
    }
}

impl<P: Platform> Core<P> {
    pub(crate) fn gsi_sl(&self) -> u8 {
        self.gsi_sl.load(Ordering::Relaxed)
    }
}

impl<P: Platform> Device<P> {
    /// The service level of all that QP 1 sends, whatever its address handles say.
    pub fn gsi_sl(&self) -> u8 {
        self.core.gsi_sl()
    }

    /// Changes it. The vendor allows that only while the link is down, which the caller checks.
    pub fn set_gsi_sl(&self, sl: u64) -> Result {
        self.core.require(
            sl < self.core.caps.service_levels().into(),
            "the service level is one that the port has",
        )?;
        self.core.gsi_sl.store(sl as u8, Ordering::Relaxed);
        Ok(())
    }

    /// Writes an entry of the GID table, or clears it. Sleeps.
    #[doc(alias = "hns_roce_v2_set_gid")]
    pub fn set_gid(&self, index: u32, entry: Option<&GidEntry>) -> Result {
        let (core, firmware) = (&self.core, &self.core.firmware);
        core.require(index < core.caps.gids, "the GID index is within the table")?;
        if entry.is_none() && firmware.health() != Health::Running {
            return Ok(());
        }
        let cleared = GidEntry {
            kind: GidType::RoceV1,
            vlan: None,
            ..GidEntry::default()
        };
        let tag = entry.map_or(0, |entry| entry.vlan.unwrap_or(u16::MAX));
        let entry = entry.unwrap_or(&cleared);
        let (first, last) = gid_words(entry.gid);
        if core.caps.chip == Chip::Hip08 {
            let data = SgidEntry::ZERO
                .with(SgidEntry::TABLE_IDX, index.into())
                .with(SgidEntry::SGID_FIRST, first)
                .with(SgidEntry::SGID_LAST, last)
                .with(SgidEntry::VF_SGID_TYPE, framing(entry).bits());
            return firmware.write(Opcode::CFG_SGID_TB, data.0);
        }
        let mut address = GmvEntryA::ZERO
            .with(GmvEntryA::SGID_FIRST, first)
            .with(GmvEntryA::SGID_LAST, last)
            .with(GmvEntryA::VF_SGID_TYPE, framing(entry).bits())
            .with(GmvEntryA::VF_VLAN_EN, entry.vlan.is_some().into());
        address.set_wrapping(GmvEntryA::VF_VLAN_ID, tag);
        let source = GmvEntryB::ZERO
            .with(GmvEntryB::SMAC, mac_word(entry.mac))
            .with(GmvEntryB::SGID_IDX, index.into());
        firmware.write_pair(Opcode::CFG_GMV_TBL, [address.0, source.0])
    }

    /// Follows a change of the port's MAC address. HIP09 has it from each GID instead. Sleeps.
    #[doc(alias = "hns_roce_v2_set_mac")]
    pub fn set_mac(&self, mac: [u8; 6]) -> Result {
        match self.core.caps.chip {
            Chip::Hip08 => self.core.firmware.write(
                Opcode::CFG_SMAC_TB,
                SmacEntry::ZERO.with(SmacEntry::SMAC, mac_word(mac)).0,
            ),
            Chip::Hip09 => Ok(()),
        }
    }

    /// Reads the counters that [`COUNTER_NAMES`] names. Those that the firmware lacks are 0. Sleeps.
    #[doc(alias = "hns_roce_hw_v2_query_counter")]
    pub fn counters(&self) -> Result<[u64; COUNTER_NAMES.len()]> {
        ensure(self.attr().has_counters, Errno::EOPNOTSUPP)?;
        let mut replies = [Descriptor::read(Opcode::QUERY_COUNTER);
            COUNTER_NAMES.len().div_ceil(COUNTERS_PER_DESCRIPTOR)];
        self.core.firmware.execute(&mut replies)?;
        // Older firmware ends the chain early.
        let filled = 1 + replies
            .iter()
            .take_while(|reply| reply.is_set(Descriptor::FLAG_NEXT))
            .count();
        let mut values = replies.iter().take(filled).flat_map(Descriptor::data);
        Ok(COUNTER_NAMES.map(|_| values.next().unwrap_or(0)))
    }
}
