//! Reading a QP's attributes back from the device.

use hns_hw::Chip;
use hns_hw::command::MailboxOp;
use hns_hw::context::{QpState as DeviceState, Qpc};

use super::Qp;
use super::context::HIP08_TIMEOUT_OFFSET;
use crate::platform::Platform;
use crate::verbs::{Access, GidEntry, Path, QpAttr, QpState};
use crate::{Errno, Result};

impl<P: Platform> Qp<P> {
    /// Its state and attributes, as the device has them now. Sleeps.
    #[doc(alias = "hns_roce_v2_query_qp")]
    pub fn query(&self) -> Result<QpAttr> {
        let (qp, core) = (&self.0, &self.0.core);
        let control = qp.control.lock();
        let route = control.as_ref().ok_or(Errno::EINVAL)?.settings.route;
        if qp.state() == QpState::Reset {
            return Ok(QpAttr::default());
        }
        let context: Qpc = core.firmware.query(MailboxOp::QUERY_QPC, qp.number)?;
        let state = match DeviceState::from_bits(context.get(Qpc::QP_ST)) {
            DeviceState::SQ_DRAINING => QpState::Sqd,
            state => QpState::try_from(u32::from(state.0))?,
        };
        if state == QpState::Error {
            qp.set_state(state);
        }
        let (number, small) = (
            |field| context.get(field) as u32,
            |field| context.get(field) as u8,
        );
        let access = [
            (Qpc::RWE, Access::REMOTE_WRITE),
            (Qpc::RRE, Access::REMOTE_READ),
            (Qpc::ATE, Access::REMOTE_ATOMIC),
        ];
        let timeout_offset = if core.caps.chip == Chip::Hip08 {
            HIP08_TIMEOUT_OFFSET
        } else {
            0
        };
        Ok(QpAttr {
            state,
            current_state: state,
            access: Access(
                access
                    .iter()
                    .filter(|(field, _)| context.is_set(*field))
                    .map(|(_, flag)| flag.0)
                    .sum(),
            ),
            pkey_index: 0,
            port: 1,
            qkey: if qp.is_datagram() {
                number(Qpc::QKEY_XRCD)
            } else {
                0
            },
            // The context keeps only the DSCP of the traffic class.
            path: Path {
                sl: route.sl,
                source: GidEntry::default(),
                ..route.path
            },
            path_mtu: small(Qpc::MTU),
            timeout: small(Qpc::AT).saturating_sub(timeout_offset),
            retry_count: small(Qpc::RETRY_NUM_INIT),
            rnr_retry: small(Qpc::RNR_NUM_INIT),
            rq_psn: number(Qpc::RX_REQ_EPSN),
            sq_psn: number(Qpc::SQ_CUR_PSN),
            max_rd_atomic: 1 << small(Qpc::SR_MAX),
            max_dest_rd_atomic: 1 << small(Qpc::RR_MAX),
            min_rnr_timer: small(Qpc::MIN_RNR_TIME),
            dest_qpn: number(Qpc::DQPN),
        })
    }
}
