//! Routes: address handles, and the part of them that connected QPs share.

use hns_hw::Chip;
use hns_hw::wqe::UdWqe;
use hns_kernel_abi::hns::{CreateAhResp, TC_MODE_DSCP};

use crate::device::{Core, gid_words, mac_word};
use crate::error::ensure;
use crate::platform::Platform;
use crate::verbs::{GidType, Path};
use crate::{Device, Errno, Result};

const ECN_BITS: u32 = 2;
const FLOW_LABEL_BITS: u32 = 20;
/// RoCE v2 source ports are the top 2^14.
const PORT_BITS: u32 = 14;

/// A path that has been checked, and what the port makes of it.
#[derive(Clone, Copy, Debug, Default)]
#[doc(alias = "hns_roce_av")]
pub(crate) struct Route {
    pub(crate) path: Path,
    /// The device takes a DSCP for RoCE v2, and a whole traffic class for v1.
    pub(crate) class: u8,
    /// The service level, or the priority that replaces it.
    pub(crate) sl: u8,
    /// [`TC_MODE_DSCP`] if it was replaced.
    pub(crate) tc_mode: u8,
}

impl Route {
    pub(crate) fn resolve<P: Platform>(core: &Core<P>, path: &Path) -> Result<Self> {
        let routable = path.source.kind == GidType::RoceV2;
        let class = if routable {
            path.traffic_class >> ECN_BITS
        } else {
            path.traffic_class
        };
        let priority = routable
            .then(|| core.platform().dscp_priority(class))
            .flatten();
        let sl = priority.unwrap_or(path.sl);
        core.require(
            u32::from(sl) < core.caps.service_levels(),
            "the service level is one that the port has",
        )?;
        core.require(
            u32::from(path.sgid_index) < core.caps.gids,
            "the GID index is within the table",
        )?;
        let path = Path {
            flow_label: path.flow_label % (1 << FLOW_LABEL_BITS),
            ..*path
        };
        Ok(Self {
            path,
            class,
            sl,
            tc_mode: if priority.is_some() { TC_MODE_DSCP } else { 0 },
        })
    }

    /// The source port that spreads flows over the network's paths, as Linux derives it: from the flow
    /// label or, if there is none, from the numbers of the two QPs.
    pub(crate) fn udp_port(&self, local_qpn: u32, remote_qpn: u32) -> u16 {
        let label = match self.path.flow_label {
            0 => {
                let product = u64::from(local_qpn) * u64::from(remote_qpn);
                let folded = product ^ product >> FLOW_LABEL_BITS;
                (folded ^ folded >> (2 * FLOW_LABEL_BITS)) as u32 % (1 << FLOW_LABEL_BITS)
            }
            label => label,
        };
        (label ^ label >> PORT_BITS) as u16 | u16::MAX << PORT_BITS
    }
}

/// A route for datagrams. It holds nothing of the device's.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "hns_roce_ah")]
pub struct Ah(pub(crate) Route);

impl Ah {
    /// The path that it was made from, with the service level in effect.
    pub fn path(&self) -> Path {
        Path {
            sl: self.0.sl,
            ..self.0.path
        }
    }

    /// A WQE with only the fields of its route. The service level is the QP's to choose.
    pub(crate) fn address(&self, chip: Chip, local_qpn: u32, remote_qpn: u32) -> UdWqe {
        let Route { path, class, .. } = self.0;
        let (first, last) = gid_words(path.dgid);
        let mut wqe = UdWqe::ZERO
            .with(UdWqe::UDPSPN, self.0.udp_port(local_qpn, remote_qpn).into())
            .with(UdWqe::HOPLIMIT, path.hop_limit.into())
            .with(UdWqe::TCLASS, class.into())
            .with(UdWqe::FLOW_LABEL, path.flow_label.into())
            .with(UdWqe::GMV_IDX, path.sgid_index.into())
            .with(UdWqe::DMAC, mac_word(path.dmac))
            .with(UdWqe::DGID_FIRST, first)
            .with(UdWqe::DGID_LAST, last);
        // HIP09 takes the VLAN from the source GID's entry.
        if chip == Chip::Hip08 {
            wqe.set(UdWqe::UD_VLAN_EN, path.source.vlan.is_some());
            wqe.set(UdWqe::VLAN, path.source.vlan.unwrap_or(u16::MAX));
        }
        wqe
    }
}

impl<P: Platform> Device<P> {
    /// Makes an address handle, for a process if `user` is set. Never sleeps.
    #[doc(alias = "hns_roce_create_ah")]
    pub fn create_ah(&self, path: &Path, user: bool) -> Result<(Ah, CreateAhResp)> {
        ensure(
            !user || self.core.caps.chip != Chip::Hip08,
            Errno::EOPNOTSUPP,
        )?;
        let route = Route::resolve(&self.core, path)?;
        Ok((
            Ah(route),
            CreateAhResp {
                dmac: path.dmac,
                priority: route.sl,
                tc_mode: route.tc_mode,
            },
        ))
    }
}
