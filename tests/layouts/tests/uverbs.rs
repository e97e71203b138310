//! The uverbs structures and numbers against Linux's headers.

use debian_archive::Series;
use hns_kernel_abi::Plain;
use hns_kernel_abi::uverbs::ioctl::{self, Attr, IoctlHdr};
use hns_kernel_abi::uverbs::{self, *};
use hns_layout_tests::{Check, linux};

fn headers() -> Check {
    let rdma = linux(Series::Stable).join("include/uapi/rdma");
    let names = [
        "ib_user_verbs.h",
        "ib_user_ioctl_verbs.h",
        "ib_user_ioctl_cmds.h",
        "rdma_user_ioctl_cmds.h",
    ];
    Check::including(&names.map(|name| rdma.join(name)))
}

/// Claims that `CreateCq` is `struct ib_uverbs_create_cq`, and so on.
fn structure<T: Plain>(c: &mut Check) {
    let name = std::any::type_name::<T>().rsplit("::").next().unwrap();
    let words = name.chars().flat_map(|letter| {
        let gap = letter.is_uppercase().then_some('_');
        gap.into_iter().chain(letter.to_lowercase())
    });
    c.structure::<T>(
        &format!("ib_uverbs{}", words.collect::<String>()),
        None,
        &[],
    );
}

#[test]
fn structures_match_member_for_member() {
    let mut c = headers();
    macro_rules! structures {
        ($($name:ident)*) => { $(structure::<$name>(&mut c);)* };
    }
    structures! {
        IoctlHdr Attr CmdHdr ExCmdHdr AsyncEventDesc CompEventDesc GetContext GetContextResp
        QueryDevice QueryDeviceResp ExQueryDevice OdpCaps RssCaps TmCaps CqModerationCaps
        ExQueryDeviceResp QueryPort QueryPortResp QueryPortRespEx GidEntry AllocPd AllocPdResp
        DeallocPd OpenXrcd OpenXrcdResp CloseXrcd RegMr RegMrResp ReregMr ReregMrResp DeregMr
        AllocMw AllocMwResp DeallocMw CreateCompChannel CreateCompChannelResp CreateCq CreateCqResp
        ExCreateCq ExCreateCqResp CqModeration ExModifyCq DestroyCq DestroyCqResp CreateSrq
        CreateXsrq CreateSrqResp ModifySrq QuerySrq QuerySrqResp DestroySrq DestroySrqResp QpCap
        CreateQp CreateQpResp ExCreateQp ExCreateQpResp OpenQp QpDest QueryQp QueryQpResp ModifyQp
        ExModifyQp ExModifyQpResp DestroyQp DestroyQpResp GlobalRoute AhAttr CreateAh CreateAhResp
        DestroyAh
    }
    c.confirm();
}

#[test]
fn numbers_match() {
    let mut c = headers();
    macro_rules! numbers {
        ($parent:ident: $($module:ident)*) => {$(
            for (name, value) in $parent::$module::C_NAMES.iter().zip($parent::$module::ALL) {
                c.equal(name, *value);
            }
        )*};
    }
    numbers! {
        uverbs: command extended access qp_type qp_flag srq_type gid_type port_cap core_support
    }
    numbers! {
        ioctl: flag object method payload invoke_write query_port get_context query_gid_table
        query_gid_entry async_event_alloc create_cq create_qp create_srq destroy
    }
    for object in ["PD", "MR", "MW", "AH", "XRCD", "CQ", "SRQ"] {
        c.equal(
            &format!("UVERBS_ATTR_DESTROY_{object}_HANDLE"),
            ioctl::destroy::HANDLE,
        );
    }
    for object in ["CQ", "SRQ"] {
        c.equal(
            &format!("UVERBS_ATTR_DESTROY_{object}_RESP"),
            ioctl::destroy::RESP,
        );
    }
    c.equal("RDMA_VERBS_IOCTL", ioctl::RDMA_VERBS_IOCTL);
    c.equal("IB_USER_VERBS_ABI_VERSION", ABI_VERSION);
    c.confirm();
}
