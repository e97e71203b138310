//! What differs between the releases of rdma-core that we know.
//!
//! The private ABI number does not settle the layout, so everything goes by the release itself.

#![forbid(unsafe_code)]

use std::fmt;

use crate::abi;

/// A release of rdma-core that we know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(u32);

/// A layout, which holds from release `since` until the next row's.
struct Row {
    since: u32,
    private_abi: u32,
    /// The offset of `ibv_context` in `verbs_context`.
    context_offset: usize,
    /// The methods of `ibv_qp_ex` after `wr_abort`.
    more_qp_methods: usize,
}

#[rustfmt::skip]
const ROWS: [Row; 9] = [
    Row { since: 33, private_abi: 33, context_offset: 320, more_qp_methods: 0 },
    Row { since: 34, private_abi: 34, context_offset: 320, more_qp_methods: 0 },
    Row { since: 44, private_abi: 34, context_offset: 320, more_qp_methods: 1 },
    Row { since: 45, private_abi: 34, context_offset: 320, more_qp_methods: 2 },
    Row { since: 57, private_abi: 57, context_offset: 320, more_qp_methods: 2 },
    Row { since: 59, private_abi: 59, context_offset: 344, more_qp_methods: 2 },
    Row { since: 62, private_abi: 59, context_offset: 352, more_qp_methods: 2 },
    Row { since: 64, private_abi: 64, context_offset: 368, more_qp_methods: 2 },
    Row { since: 65, private_abi: 65, context_offset: 368, more_qp_methods: 2 },
];

/// The members of `verbs_context_ops` in order, each with the release that added it.
#[rustfmt::skip]
pub(super) const OPERATIONS: [(&str, u32); 93] = [
    ("advise_mr", 33), ("alloc_buf", 64), ("alloc_dm", 33), ("alloc_dmah", 59), ("alloc_mw", 33),
    ("alloc_null_mr", 33), ("alloc_parent_domain", 33), ("alloc_pd", 33), ("alloc_td", 33),
    ("async_event", 33), ("attach_counters_point_flow", 33), ("attach_mcast", 33), ("bind_mw", 33),
    ("close_xrcd", 33), ("cq_event", 33), ("create_ah", 33), ("create_comp_cntr", 65),
    ("create_counters", 33), ("create_cq", 33), ("create_cq_ex", 33), ("create_flow", 33),
    ("create_flow_action_esp", 33), ("create_qp", 33), ("create_qp_ex", 33),
    ("create_rwq_ind_table", 33), ("create_srq", 33), ("create_srq_ex", 33), ("create_wq", 33),
    ("dealloc_dmah", 59), ("dealloc_mw", 33), ("dealloc_pd", 33), ("dealloc_td", 33),
    ("dereg_mr", 33), ("destroy_ah", 33), ("destroy_comp_cntr", 65), ("destroy_counters", 33),
    ("destroy_cq", 33), ("destroy_flow", 33), ("destroy_flow_action", 33), ("destroy_qp", 33),
    ("destroy_rwq_ind_table", 33), ("destroy_srq", 33), ("destroy_wq", 33), ("detach_mcast", 33),
    ("dm_export_dmabuf_fd", 62), ("free_buf", 64), ("free_context", 33), ("free_dm", 33),
    ("get_srq_num", 33), ("import_dm", 35), ("import_mr", 33), ("import_pd", 33),
    ("inc_comp_cntr", 65), ("inc_err_comp_cntr", 65), ("modify_cq", 33),
    ("modify_flow_action_esp", 33), ("modify_qp", 33), ("modify_qp_rate_limit", 33),
    ("modify_srq", 33), ("modify_wq", 33), ("open_qp", 33), ("open_xrcd", 33), ("poll_cq", 33),
    ("post_recv", 33), ("post_send", 33), ("post_srq_ops", 33), ("post_srq_recv", 33),
    ("qp_attach_comp_cntr", 65), ("query_comp_cntr_caps", 65), ("query_device_ex", 33),
    ("query_ece", 33), ("query_port", 33), ("query_port_speed", 62), ("query_qp", 33),
    ("query_qp_data_in_order", 36), ("query_rt_values", 33), ("query_srq", 33),
    ("read_comp_cntr", 65), ("read_counters", 33), ("read_err_comp_cntr", 65), ("reg_dm_mr", 33),
    ("reg_dmabuf_mr", 34), ("reg_mr", 33), ("reg_mr_ex", 59), ("req_notify_cq", 33),
    ("rereg_mr", 33), ("resize_cq", 33), ("set_comp_cntr", 65), ("set_ece", 33),
    ("set_err_comp_cntr", 65), ("unimport_dm", 35), ("unimport_mr", 33), ("unimport_pd", 33),
];

impl Release {
    /// The oldest release that we know.
    pub const OLDEST: Self = Self(ROWS[0].since);
    /// The newest. A later one may have moved anything.
    pub const NEWEST: Self = Self(65);

    /// Release `number`, if we know it.
    pub fn new(number: u32) -> Option<Self> {
        (Self::OLDEST.0..=Self::NEWEST.0)
            .contains(&number)
            .then_some(Self(number))
    }

    /// Every release that we know.
    pub fn all() -> impl Iterator<Item = Self> {
        (Self::OLDEST.0..=Self::NEWEST.0).map(Self)
    }

    fn row(self) -> &'static Row {
        ROWS.iter()
            .rfind(|row| row.since <= self.0)
            .unwrap_or(&ROWS[0])
    }

    /// The number in the plug-in's file name and in the private symbols' version.
    pub fn private_abi(self) -> u32 {
        self.row().private_abi
    }

    /// The offset of `ibv_context` in `verbs_context`.
    pub fn context_offset(self) -> usize {
        self.row().context_offset
    }

    /// The offset of `comp_mask` in `verbs_qp`.
    pub fn qp_comp_mask_offset(self) -> usize {
        size_of::<abi::IbvQpEx>() + self.row().more_qp_methods * size_of::<usize>()
    }

    /// The members of `verbs_context_ops`, in order.
    pub fn operations(self) -> impl Iterator<Item = &'static str> {
        OPERATIONS
            .iter()
            .filter(move |(_, since)| *since <= self.0)
            .map(|&(name, _)| name)
    }

    /// Whether `ibv_cmd_get_context` takes an array of descriptors.
    pub fn get_context_takes_fds(self) -> bool {
        self.0 >= 57
    }

    /// Whether `ibv_cmd_create_cq_ex` ends in flags.
    pub fn create_cq_takes_flags(self) -> bool {
        self.0 >= 34
    }

    /// Whether `ibv_cmd_create_cq_ex` takes the provider's attributes.
    pub fn create_cq_takes_attributes(self) -> bool {
        self.0 >= 59
    }

    /// Whether `ibv_cmd_create_qp_ex2` takes a command buffer.
    pub fn create_qp_takes_buffer(self) -> bool {
        self.0 >= 64
    }

    /// Whether there is an `ibv_cmd_reg_dmabuf_mr`.
    pub fn has_dmabuf(self) -> bool {
        self.0 >= 34
    }

    /// Whether `ibv_cmd_reg_dmabuf_mr` takes a command buffer.
    pub fn reg_dmabuf_takes_buffer(self) -> bool {
        self.0 >= 54
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What follows `.so` in the file's name, if that is a name of libibverbs.
pub fn version_in(path: &[u8]) -> Option<&str> {
    let name = std::str::from_utf8(path.rsplit(|&byte| byte == b'/').next()?).ok()?;
    let (stem, version) = name.split_once(".so")?;
    (stem.split('-').next() == Some("libibverbs")).then_some(version)
}

/// The release in libibverbs' real file name, `libibverbs.so.1.ABI.RELEASE.PATCH`.
pub fn from_path(path: &[u8]) -> Option<u32> {
    let version = version_in(path)?.strip_prefix(".1.")?;
    version.split('.').nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_release_comes_from_the_file_name_alone() {
        assert_eq!(from_path(b"/usr/lib/libibverbs.so.1.14.44.0"), Some(44));
        assert_eq!(from_path(b"/opt/v.1.2/libibverbs.so.1.15.63.1"), Some(63));
        assert_eq!(
            from_path(b"nixl.libs/libibverbs-1de1263b.so.1.14.48.0"),
            Some(48)
        );
        assert_eq!(from_path(b"/libibverbs.so.1.14.44.0/libibverbs.so.1"), None);
    }

    #[test]
    fn releases_outside_the_table_are_unknown() {
        assert_eq!((Release::new(32), Release::new(66)), (None, None));
        assert_eq!(Release::all().count(), 33);
    }
}
