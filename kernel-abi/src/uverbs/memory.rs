//! Protection domains, XRC domains, memory regions and windows.

plain! {
    /// Allocates a PD.
    pub struct AllocPd {
        response: u64,
    }

    /// The reply to [`AllocPd`].
    pub struct AllocPdResp {
        pd_handle: u32,
    }

    /// Frees a PD.
    pub struct DeallocPd {
        pd_handle: u32,
    }

    /// Opens the XRC domain of a file, or a private one.
    pub struct OpenXrcd {
        response: u64,
        fd: u32,
        oflags: u32,
    }

    /// The reply to [`OpenXrcd`].
    pub struct OpenXrcdResp {
        xrcd_handle: u32,
    }

    /// Closes an XRC domain.
    pub struct CloseXrcd {
        xrcd_handle: u32,
    }

    /// Registers memory.
    pub struct RegMr {
        response: u64,
        start: u64,
        length: u64,
        hca_va: u64,
        pd_handle: u32,
        access_flags: u32,
    }

    /// The reply to [`RegMr`].
    pub struct RegMrResp {
        mr_handle: u32,
        lkey: u32,
        rkey: u32,
    }

    /// Changes a memory region.
    pub struct ReregMr {
        response: u64,
        mr_handle: u32,
        flags: u32,
        start: u64,
        length: u64,
        hca_va: u64,
        pd_handle: u32,
        access_flags: u32,
    }

    /// The reply to [`ReregMr`].
    pub struct ReregMrResp {
        lkey: u32,
        rkey: u32,
    }

    /// Frees a memory region.
    pub struct DeregMr {
        mr_handle: u32,
    }

    /// Allocates a memory window.
    pub struct AllocMw {
        response: u64,
        pd_handle: u32,
        mw_type: u8,
        reserved: [u8; 3],
    }

    /// The reply to [`AllocMw`].
    pub struct AllocMwResp {
        mw_handle: u32,
        rkey: u32,
    }

    /// Frees a memory window.
    pub struct DeallocMw {
        mw_handle: u32,
    }
}
