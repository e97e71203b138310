//! The driver payloads against mainline's `hns-abi.h`. No Debian header has the DCA extensions.

use debian_archive::Series;
use hns_kernel_abi::hns::*;
use hns_layout_tests::{Check, linux};
use memoffset::span_of;

fn header() -> Check {
    let rdma = linux(Series::Stable).join("include/uapi/rdma");
    Check::including(&[rdma.join("hns-abi.h"), "rdma/ib_user_ioctl_verbs.h".into()])
}

#[test]
fn payloads_extend_mainline_without_moving_a_field() {
    let mut c = header();
    c.structure::<AllocContext>(
        "hns_roce_ib_alloc_ucontext",
        Some("dca_max_qps"),
        &[("comp", "reserved")],
    );
    c.structure::<AllocContextResp>("hns_roce_ib_alloc_ucontext_resp", Some("dca_qps"), &[]);
    c.structure::<AllocPdResp>("hns_roce_ib_alloc_pd_resp", None, &[]);
    c.structure::<CreateCq>("hns_roce_ib_create_cq", None, &[]);
    c.structure::<CreateCqResp>("hns_roce_ib_create_cq_resp", None, &[]);
    c.structure::<CreateSrq>("hns_roce_ib_create_srq", None, &[]);
    c.structure::<CreateSrqResp>("hns_roce_ib_create_srq_resp", None, &[]);
    c.structure::<CreateQp>("hns_roce_ib_create_qp", None, &[]);
    c.structure::<CreateQpResp>("hns_roce_ib_create_qp_resp", None, &[]);
    c.structure::<ModifyQpResp>("hns_roce_ib_modify_qp_resp", Some("dcan"), &[]);
    c.structure::<CreateAhResp>("hns_roce_ib_create_ah_resp", None, &[]);
    c.equal(
        "sizeof(struct hns_roce_ib_alloc_ucontext)",
        AllocContext::MAINLINE_BYTES as u64,
    );
    c.confirm();
}

/// With no header to ask, these are the bytes that openEuler 24.03 gives them.
#[test]
fn the_extensions_lie_where_openeuler_has_them() {
    assert_eq!(
        span_of!(AllocContext, ..dca_max_qps),
        0..AllocContext::MAINLINE_BYTES
    );
    assert_eq!(span_of!(AllocContext, dca_max_qps), 8..12);
    assert_eq!(span_of!(AllocContext, dca_max_qps..), 8..16);
    assert_eq!(span_of!(AllocContextResp, dca_qps), 32..36);
    assert_eq!(span_of!(AllocContextResp, dca_mmap_size), 36..40);
    assert_eq!(span_of!(AllocContextResp, dca_mmap_key), 40..48);
    assert_eq!(span_of!(AllocContextResp, reset_mmap_key..), 48..56);
    assert_eq!(span_of!(ResetState, reset_state), 0..4);
    assert_eq!(span_of!(ResetState, hw_ready..), 4..8);
    assert_eq!(span_of!(ModifyQpResp, dcan), 8..12);
    assert_eq!(span_of!(ModifyQpResp, dcan..), 8..16);
}

#[test]
fn flags_have_mainline_values() {
    let mut c = header();
    c.equal("RDMA_DRIVER_HNS", DRIVER_ID);
    c.equal("HNS_ROCE_CQ_FLAG_RECORD_DB", CQ_RECORD_DB);
    c.equal("HNS_ROCE_SRQ_CAP_RECORD_DB", SRQ_RECORD_DB);
    c.equal(
        "HNS_ROCE_CREATE_QP_MASK_CONGEST_TYPE",
        CreateQp::MASK_CONGEST_TYPE,
    );
    c.equal("HNS_ROCE_EXSGE_FLAGS", context_config::EXT_SGE);
    c.equal("HNS_ROCE_RQ_INLINE_FLAGS", context_config::RQ_INLINE);
    c.equal("HNS_ROCE_CQE_INLINE_FLAGS", context_config::CQE_INLINE);
    c.equal("HNS_ROCE_QP_CAP_RQ_RECORD_DB", qp_cap::RQ_RECORD_DB);
    c.equal("HNS_ROCE_QP_CAP_SQ_RECORD_DB", qp_cap::SQ_RECORD_DB);
    c.equal("HNS_ROCE_QP_CAP_OWNER_DB", qp_cap::OWNER_DB);
    c.equal("HNS_ROCE_QP_CAP_DIRECT_WQE", qp_cap::DIRECT_WQE);
    c.equal("HNS_ROCE_CREATE_QP_FLAGS_DCQCN", congestion::DCQCN);
    c.equal("HNS_ROCE_CREATE_QP_FLAGS_LDCP", congestion::LDCP);
    c.equal("HNS_ROCE_CREATE_QP_FLAGS_HC3", congestion::HC3);
    c.equal("HNS_ROCE_CREATE_QP_FLAGS_DIP", congestion::DIP);
    c.confirm();
}

#[test]
fn the_wrong_structure_is_noticed() {
    let mut c = header();
    c.structure::<CreateSrqResp>("hns_roce_ib_create_cq_resp", None, &[("srqn", "cqn")]);
    assert!(c.verdict().unwrap_err().contains("we have 4 for offsetof"));
}
