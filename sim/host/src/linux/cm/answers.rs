//! What an id tells its program of its route, and of how to take its QP to each state.

use hns_core::verbs::{Access, QpMask, QpState};
use hns_core::{Errno, Result};
use hns_kernel_abi::uverbs::{AhAttr, GlobalRoute, qp_type};
use zerocopy::FromZeros;

use super::abi::{PathRecord, QpAttributes, Route};
use super::network::{Handle, Network, Stage};
use crate::port;

/// What every UD QP of the connection manager has.
pub const QKEY: u32 = 0x0123_4567;
const EXACTLY: u8 = 2;

fn gid(card: Option<u8>) -> [u8; 16] {
    card.map_or([0; 16], |card| {
        port::address(card).to_ipv6_mapped().octets()
    })
}

impl Network {
    pub fn route(&self, handle: Handle) -> Route {
        use Stage::*;
        let (id, mut route) = (&self[handle], Route::new_zeroed());
        (route.source, route.destination) = (id.source.into(), id.destination.into());
        let Some(card) = id.card else {
            return route;
        };
        (route.node_guid, route.port) = (port::guid(card), port::NUMBER);
        route.device_index = self.indices[usize::from(card)];
        route.path_count = u32::from(!matches!(
            id.stage,
            Idle | Bound | Listening | Resolving | Resolved
        ));
        route.paths[0] = PathRecord {
            dgid: gid(self.far_card(handle)),
            sgid: gid(id.card),
            pkey: u16::MAX,
            reversible: 1,
            mtu: self.mtu.into(),
            hop_limit: port::ROUTE_HOP_LIMIT,
            traffic_class: id.traffic_class,
            mtu_selector: EXACTLY,
            rate_selector: EXACTLY,
            flow_label: self.flow_label(handle).to_be(),
            packet_life_time_selector: EXACTLY,
            packet_life_time: id.packet_life_time,
            ..PathRecord::new_zeroed()
        };
        route
    }

    /// Linux's hash of the active side's port and the listener's.
    fn flow_label(&self, handle: Handle) -> u32 {
        let id = &self[handle];
        let [own, theirs] =
            [id.source, id.destination].map(|end| end.map_or(0, |end| u32::from(end.port())));
        (if id.is_passive {
            theirs * 31 + own
        } else {
            own * 31 + theirs
        }) & 0xf_ffff
    }

    /// The exponent of the time for a packet's way there and back, and for the card to acknowledge it. The passive
    /// side's packet life time comes from this figure of the active side's, and so has the card's share in it.
    pub fn ack_timeout(&self, handle: Handle) -> u8 {
        let round_trip = self[handle].packet_life_time.saturating_add(1);
        // Two times of about one size take twice as long as either.
        let doubling = u8::from(round_trip.abs_diff(self.ack_delay) <= 1);
        match self[handle].is_passive {
            true => round_trip,
            false => round_trip.max(self.ack_delay).min(31 - doubling) + doubling,
        }
    }

    pub fn way_to_peer(&self, handle: Handle) -> AhAttr {
        let grh = GlobalRoute {
            dgid: gid(self.far_card(handle)),
            flow_label: self.flow_label(handle),
            sgid_index: port::DEFAULT_GID,
            hop_limit: port::ROUTE_HOP_LIMIT,
            traffic_class: self[handle].traffic_class,
            ..Default::default()
        };
        AhAttr {
            grh,
            is_global: 1,
            port_num: port::NUMBER,
            ..Default::default()
        }
    }

    pub fn qp_attributes(&self, handle: Handle, state: u32) -> Result<QpAttributes> {
        use Stage::*;
        let id = &self[handle];
        id.card.ok_or(Errno::EINVAL)?;
        let (own, theirs) = (&id.own.parameters, &id.theirs.parameters);
        // The later of the two messages decides how many reads each side issues and serves.
        let (issued, served) = match own.valid != 0 && (id.is_passive || theirs.valid == 0) {
            true => (own.initiator_depth, own.responder_resources),
            false => (theirs.responder_resources, theirs.initiator_depth),
        };
        let mut attr = QpAttributes {
            state,
            ..QpAttributes::new_zeroed()
        };
        let place = QpMask::PKEY_INDEX | QpMask::PORT;
        let when = |condition, mask| if condition { mask } else { QpMask::default() };
        let mask = match (id.stage, QpState::try_from(state)?) {
            _ if id.is_datagram() => {
                (attr.port, attr.qkey) = (port::NUMBER, QKEY);
                place | QpMask::QKEY
            }
            (Bound | Resolving | Resolved | Routed, _) => {
                attr.port = port::NUMBER;
                place | QpMask::ACCESS_FLAGS
            }
            (Requesting | Answered | Requested | Replying | Established, QpState::Init) => {
                let reads = if served > 0 {
                    Access::REMOTE_READ.0 | Access::REMOTE_ATOMIC.0
                } else {
                    0
                };
                (attr.port, attr.access) = (port::NUMBER, Access::REMOTE_WRITE.0 | reads);
                place | QpMask::ACCESS_FLAGS
            }
            (Answered | Requested | Replying | Established, QpState::Rtr) => {
                (attr.ah_attr, attr.path_mtu) = (self.way_to_peer(handle), self.mtu.into());
                (attr.dest_qp_num, attr.rq_psn, attr.max_dest_rd_atomic) =
                    (theirs.qp_num, id.own_psn, served);
                let responder = when(
                    id.qp_type != qp_type::XRC_INI,
                    QpMask::MAX_DEST_RD_ATOMIC | QpMask::MIN_RNR_TIMER,
                );
                QpMask::AV | QpMask::PATH_MTU | QpMask::DEST_QPN | QpMask::RQ_PSN | responder
            }
            (Answered | Requested | Replying | Established, QpState::Rts) => {
                (attr.sq_psn, attr.max_rd_atomic) = (id.their_psn, issued);
                (attr.retry_count, attr.rnr_retry) = (id.retry_count, theirs.rnr_retry_count);
                attr.timeout = id.ack_timeout.unwrap_or(self.ack_timeout(handle));
                let requester = when(
                    id.qp_type != qp_type::XRC_TGT,
                    QpMask::RETRY_CNT | QpMask::RNR_RETRY | QpMask::MAX_QP_RD_ATOMIC,
                );
                QpMask::SQ_PSN | QpMask::TIMEOUT | requester
            }
            _ => return Err(Errno::EINVAL),
        };
        attr.mask = (QpMask::STATE | mask).0;
        Ok(attr)
    }
}
