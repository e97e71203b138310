//! The choice of congestion control, and the state that the device keeps for it (SCC contexts).

use core::time::Duration;

use hns_hw::Chip;
use hns_hw::caps::Feature;
use hns_hw::command::{Opcode, ScccClear, ScccClearDone};
use hns_hw::context::Qpc;
use hns_kernel_abi::hns::CreateQp;
use hns_kernel_abi::hns::congestion::{DCQCN, DIP, HC3, LDCP};

use super::dip::Destinations;
use crate::collections::Mutex;
use crate::device::Core;
use crate::error::ensure;
use crate::firmware::Edit;
use crate::platform::{LockClass, Platform};
use crate::verbs::QpType;
use crate::{Errno, Result};

/// The firmware has this many parameter templates for each algorithm, one for each MAC.
const TEMPLATES_PER_ALGORITHM: u64 = 64;
const CLEAR_TIMEOUT: Duration = Duration::from_millis(120);

pub(crate) struct Congestion<P: Platform> {
    pub(super) destinations: Mutex<Destinations<P>, P>,
    /// HIP08 has one "done" flag for all clears, and HIP09 one command for many parameters.
    pub(crate) commands: Mutex<(), P>,
}

impl<P: Platform> Congestion<P> {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            destinations: Mutex::new(LockClass::Destinations, Destinations::new())?,
            commands: Mutex::new(LockClass::Congestion, ())?,
        })
    }
}

/// The algorithm that a process asked for, or else the default.
pub(super) fn choose<P: Platform>(
    core: &Core<P>,
    kind: QpType,
    request: Option<&CreateQp>,
) -> Result<u64> {
    let datagram = matches!(kind, QpType::Ud | QpType::Gsi);
    let mask = request.map_or(0, |request| request.comp_mask);
    ensure(mask & !CreateQp::MASK_CONGEST_TYPE == 0, Errno::EOPNOTSUPP)?;
    let Some(algorithm) = request
        .filter(|_| mask != 0)
        .map(|request| request.cong_type_flags)
    else {
        let default = core.caps.default_congestion;
        return Ok(if datagram || default > DIP {
            DCQCN
        } else {
            default
        });
    };
    core.require(
        algorithm <= DIP,
        "the congestion control algorithm is a known one",
    )?;
    let offered = core.caps.congestion_algorithms >> algorithm & 1 != 0;
    ensure(
        offered && (algorithm == DCQCN || !datagram),
        Errno::EOPNOTSUPP,
    )
    .map(|()| algorithm)
}

pub(super) fn is_window_based(algorithm: u64) -> bool {
    matches!(algorithm, LDCP | HC3)
}

pub(super) fn describe(
    edit: &mut Edit<Qpc>,
    first_template: u32,
    algorithm: u64,
    destination: Option<u32>,
) {
    edit.set(
        Qpc::CONG_ALGO_TMPL_ID,
        u64::from(first_template) + algorithm * TEMPLATES_PER_ALGORITHM,
    );
    edit.set(Qpc::CONG_ALG_SEL, is_window_based(algorithm));
    edit.set(Qpc::CONG_ALG_SUB_SEL, algorithm == HC3);
    edit.set(Qpc::SQ_RQ_NOT_FORBID_EN, algorithm == LDCP);
    edit.set(Qpc::DIP_CTX_IDX_VLD, destination.is_some());
    if let Some(index) = destination {
        edit.set(Qpc::DIP_CTX_IDX, index);
    }
}

/// Clears what an earlier QP of this number left in its SCC context. HIP09 does so itself.
pub(super) fn clear_state<P: Platform>(core: &Core<P>, qpn: u32) -> Result {
    if core.caps.chip != Chip::Hip08 || !core.caps.has(Feature::QP_FLOW_CTRL) {
        return Ok(());
    }
    let (firmware, _alone) = (&core.firmware, core.congestion.commands.lock());
    firmware.write(Opcode::RESET_SCCC, [0; 3])?;
    firmware.write(
        Opcode::CLR_SCCC,
        ScccClear::ZERO.with(ScccClear::QPN, qpn.into()).0,
    )?;
    firmware.wait(CLEAR_TIMEOUT, || {
        let reply = ScccClearDone(firmware.read(Opcode::QUERY_SCCC, [0; 3])?);
        Ok(reply.is_set(ScccClearDone::CLR_DONE).then_some(()))
    })
}
