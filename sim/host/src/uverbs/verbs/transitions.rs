//! Which attributes go with which change of a QP's state, by the InfiniBand specification.
//!
//! The device never drains a send queue, and RoCE has no alternate path, so neither appears.

use hns_core::verbs::{QpMask, QpState, QpType};

/// Allowed where the specification allows it, and then of no effect.
const PATH_MIGRATION_STATE: QpMask = QpMask(1 << 18);

/// The attributes that a transition requires, and those that it may have besides.
fn attributes(kind: QpType, from: QpState, to: QpState) -> Option<(QpMask, QpMask)> {
    use QpState::*;
    let none = QpMask::default();
    let when = |condition, mask| if condition { mask } else { none };
    let connected = !matches!(kind, QpType::Ud | QpType::Gsi);
    let requests = matches!(kind, QpType::Rc | QpType::XrcInitiator);
    let responds = matches!(kind, QpType::Rc | QpType::XrcTarget);

    let admission = if connected {
        QpMask::ACCESS_FLAGS
    } else {
        QpMask::QKEY
    };
    let initial = QpMask::PKEY_INDEX | QpMask::PORT | admission;
    let running = QpMask::CUR_STATE
        | admission
        | when(connected, PATH_MIGRATION_STATE)
        | when(responds, QpMask::MIN_RNR_TIMER);
    Some(match (from, to) {
        (_, Reset) => (none, none),
        (Reset, Init) => (initial, none),
        (Reset, _) => return None,
        (_, Error) => (none, none),
        (Init, Init) => (none, initial),
        (Init, Rtr) => (
            when(
                connected,
                QpMask::AV | QpMask::PATH_MTU | QpMask::DEST_QPN | QpMask::RQ_PSN,
            ) | when(responds, QpMask::MAX_DEST_RD_ATOMIC | QpMask::MIN_RNR_TIMER),
            QpMask::PKEY_INDEX | admission,
        ),
        (Rtr, Rts) => (
            QpMask::SQ_PSN
                | when(connected, QpMask::TIMEOUT)
                | when(
                    requests,
                    QpMask::RETRY_CNT | QpMask::RNR_RETRY | QpMask::MAX_QP_RD_ATOMIC,
                ),
            running,
        ),
        (Rts, Rts) => (none, running),
        (Sqe, Rts) => (none, when(!connected, running)),
        _ => return None,
    })
}

pub fn is_legal(kind: QpType, from: QpState, to: QpState, mask: QpMask) -> bool {
    attributes(kind, from, to).is_some_and(|(required, optional)| {
        mask.0 & required.0 == required.0 && mask.0 & !(required | optional | QpMask::STATE).0 == 0
    })
}

#[cfg(test)]
mod tests {
    use super::QpState::*;
    use super::*;

    #[test]
    fn a_transition_takes_exactly_its_attributes() {
        let common = QpMask::STATE | QpMask::PKEY_INDEX | QpMask::PORT;
        assert!(is_legal(
            QpType::Rc,
            Reset,
            Init,
            common | QpMask::ACCESS_FLAGS
        ));
        assert!(is_legal(QpType::Ud, Reset, Init, common | QpMask::QKEY));
        assert!(!is_legal(QpType::Rc, Reset, Init, common));
        assert!(!is_legal(
            QpType::Rc,
            Reset,
            Init,
            common | QpMask::ACCESS_FLAGS | QpMask::QKEY
        ));
    }

    #[test]
    fn every_state_but_reset_can_fail_and_none_can_be_skipped() {
        for from in [Init, Rtr, Rts, Error] {
            assert!(is_legal(QpType::Rc, from, Error, QpMask::STATE));
        }
        for (from, to) in [(Reset, Error), (Init, Rts), (Rts, Rtr), (Error, Init)] {
            assert!(!is_legal(QpType::Ud, from, to, QpMask::STATE));
        }
    }
}
