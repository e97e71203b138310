//! A completion with an error, and what its status means.

use hns_hw::cqe::CqeStatus;
use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Serialize)]
pub struct Failure {
    #[serde(serialize_with = "serialize_status")]
    pub status: CqeStatus,
    pub vendor_err: u8,
    pub is_receive: bool,
    /// Unknown while the completion is still in its CQ.
    pub wr_id: Option<u64>,
}

impl Failure {
    /// The status's name in verbs.
    pub fn name(&self) -> &'static str {
        explain(self.status).0
    }

    /// What the status usually means.
    pub fn meaning(&self) -> &'static str {
        explain(self.status).1
    }
}

#[rustfmt::skip]
fn explain(status: CqeStatus) -> (&'static str, &'static str) {
    match status {
        CqeStatus::LOCAL_LENGTH_ERR => ("IBV_WC_LOC_LEN_ERR", "a message is longer than its buffers"),
        CqeStatus::LOCAL_QP_OP_ERR => ("IBV_WC_LOC_QP_OP_ERR", "the device has found a request malformed"),
        CqeStatus::LOCAL_PROT_ERR => ("IBV_WC_LOC_PROT_ERR", "a bad key: an lkey does not cover its buffer"),
        CqeStatus::WR_FLUSH_ERR => ("IBV_WC_WR_FLUSH_ERR", "it is in the error state"),
        CqeStatus::MW_BIND_ERR => ("IBV_WC_MW_BIND_ERR", "a window could not be bound"),
        CqeStatus::BAD_RESP_ERR => ("IBV_WC_BAD_RESP_ERR", "the peer's answer does not fit the request"),
        CqeStatus::LOCAL_ACCESS_ERR => ("IBV_WC_LOC_ACCESS_ERR", "a bad key: the peer has written where it may not"),
        CqeStatus::REMOTE_INVAL_REQ_ERR => ("IBV_WC_REM_INV_REQ_ERR", "the peer has refused the operation or its length"),
        CqeStatus::REMOTE_ACCESS_ERR => ("IBV_WC_REM_ACCESS_ERR", "a bad key: the peer has refused an rkey, or its range"),
        CqeStatus::REMOTE_OP_ERR => ("IBV_WC_REM_OP_ERR", "the peer could not carry out a request"),
        CqeStatus::TRANSPORT_RETRY_EXC_ERR => ("IBV_WC_RETRY_EXC_ERR", "the peer does not answer: it is dead, or out of reach"),
        CqeStatus::RNR_RETRY_EXC_ERR => ("IBV_WC_RNR_RETRY_EXC_ERR", "the peer has had no receive posted"),
        CqeStatus::REMOTE_ABORT_ERR => ("IBV_WC_REM_ABORT_ERR", "the peer has given up on a message"),
        CqeStatus::XRC_VIOLATION_ERR => ("IBV_WC_REM_INV_RD_REQ_ERR", "the peer has refused an XRC SRQ's number"),
        _ => ("IBV_WC_GENERAL_ERR", "the device gives no reason"),
    }
}

fn serialize_status<S: Serializer>(status: &CqeStatus, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(explain(*status).0)
}
