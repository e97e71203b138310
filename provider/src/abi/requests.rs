//! Work requests and completions.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::{ptr, slice};

use super::{Mr, Mw, wr_opcode};
use crate::address::AddressHandle;

/// An array of the application's, whose length comes separately.
#[repr(transparent)]
pub struct List<T>(*const T);

pub type SgeList = List<Sge>;
pub type Bytes = List<u8>;

impl<T> Clone for List<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for List<T> {}

impl<T> List<T> {
    /// The first element, of an array that the application has said is not empty.
    #[inline(always)]
    pub fn first<'a>(self) -> &'a T {
        &self.of(1)[0]
    }

    /// The array, given the length that the application stated for it.
    #[inline(always)]
    pub fn of<'a>(self, length: usize) -> &'a [T] {
        if length == 0 {
            return &[];
        }
        // SAFETY: the application vouches for `length` elements during the call.
        unsafe { slice::from_raw_parts(self.0, length) }
    }
}

/// Where a posting verb reports the first request that it did not post.
pub type BadRequest<'a, T> = Option<&'a mut MaybeUninit<*const T>>;

/// A piece of an inline payload.
pub trait InlineBuffer {
    fn length(&self) -> u64;
    /// Only for a buffer whose length has been checked.
    fn bytes(&self) -> &[u8];
}

structures! {
    #[derive(Clone, Copy)]
    pub struct Sge = "ibv_sge" {
        pub addr: u64,
        pub length: u32,
        pub lkey: u32,
    }

    pub struct DataBuf = "ibv_data_buf" {
        pub addr: Bytes,
        pub length: usize,
    }

    #[derive(Clone, Copy)]
    pub struct BindInfo = "ibv_mw_bind_info" {
        mr: *const Mr,
        pub addr: u64,
        pub length: u64,
        pub mw_access_flags: u32,
    }

    pub struct MwBind = "ibv_mw_bind" {
        wr_id: u64,
        send_flags: u32,
        pub bind_info: BindInfo,
    }

    pub struct SendWr = "ibv_send_wr" {
        pub wr_id: u64,
        next: *const SendWr,
        pub sg_list: SgeList,
        pub num_sge: c_int,
        pub opcode: u32,
        pub send_flags: u32,
        /// In wire order; or `invalidate_rkey`, in host order.
        pub imm_data: u32,
        wr: Operands,
        /// `xrc.remote_srqn`.
        pub qp_type: u32,
        bind_mw: Bind,
    }

    pub struct RecvWr = "ibv_recv_wr" {
        pub wr_id: u64,
        next: *const RecvWr,
        pub sg_list: SgeList,
        pub num_sge: c_int,
    }

    /// Neighbouring fields are paired, so that each pair takes one store.
    #[derive(Clone, Copy, Debug)]
    pub struct Wc = "ibv_wc" {
        pub wr_id: u64,
        pub _status_opcode: u64,
        pub _vendor_err_byte_len: u64,
        pub _imm_data_qp_num: u64,
        pub _src_qp_wc_flags: u64,
        /// `pkey_index` and `slid`, then `sl` and `dlid_path_bits`.
        pub _pkey_index_sl: u64,
    }
}

/// Two 32-bit fields of a [`Wc`].
#[inline(always)]
pub const fn pair(first: u32, second: u32) -> u64 {
    first as u64 | (second as u64) << u32::BITS
}

impl Wc {
    /// Gives a successful completion an error.
    pub fn fail(&mut self, status: u32, vendor_err: u32) {
        self._status_opcode |= pair(status, 0);
        self._vendor_err_byte_len |= pair(vendor_err, 0);
    }
}

#[repr(C)]
union Operands {
    rdma: Rdma,
    atomic: Atomic,
    ud: Datagram,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Rdma {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Atomic {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Datagram {
    ah: *const AddressHandle,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}

#[repr(C)]
pub struct Bind {
    mw: *const Mw,
    pub rkey: u32,
    pub bind_info: BindInfo,
}

impl SendWr {
    /// The request that `ibv_bind_mw` stands for.
    pub fn binding(mw: &Mw, rkey: u32, bind: &MwBind) -> Self {
        let no_operands = Atomic {
            remote_addr: 0,
            compare_add: 0,
            swap: 0,
            rkey: 0,
        };
        Self {
            wr_id: bind.wr_id,
            next: ptr::null(),
            sg_list: List(ptr::null()),
            num_sge: 0,
            opcode: wr_opcode::BIND_MW,
            send_flags: bind.send_flags,
            imm_data: 0,
            wr: Operands {
                atomic: no_operands,
            },
            qp_type: 0,
            bind_mw: Bind {
                mw,
                rkey,
                bind_info: bind.bind_info,
            },
        }
    }

    #[inline(always)]
    pub fn next(&self) -> Option<&Self> {
        // SAFETY: the application's list ends with a null pointer.
        unsafe { self.next.as_ref() }
    }

    /// Meaningless, but harmless, for an opcode that has no such operands.
    #[inline(always)]
    pub fn rdma(&self) -> &Rdma {
        // SAFETY: any bytes that C left in the union are valid integers.
        unsafe { &self.wr.rdma }
    }

    #[inline(always)]
    pub fn atomic(&self) -> &Atomic {
        // SAFETY: as in `rdma`.
        unsafe { &self.wr.atomic }
    }

    #[inline(always)]
    pub fn datagram(&self) -> &Datagram {
        // SAFETY: as in `rdma`.
        unsafe { &self.wr.ud }
    }

    /// Only for `IBV_WR_BIND_MW`.
    pub fn bind(&self) -> &Bind {
        &self.bind_mw
    }
}

impl Datagram {
    #[inline(always)]
    pub fn address(&self) -> Option<&AddressHandle> {
        // SAFETY: a request on a UD QP names a live address handle.
        unsafe { self.ah.as_ref() }
    }
}

impl Bind {
    pub fn window(&self) -> Option<&Mw> {
        // SAFETY: a binding names a live window.
        unsafe { self.mw.as_ref() }
    }
}

impl BindInfo {
    /// `None` unbinds the window.
    pub fn region(&self) -> Option<&Mr> {
        // SAFETY: a binding names a live region, or none.
        unsafe { self.mr.as_ref() }
    }
}

impl RecvWr {
    #[inline(always)]
    pub fn next(&self) -> Option<&Self> {
        // SAFETY: the application's list ends with a null pointer.
        unsafe { self.next.as_ref() }
    }
}

impl Sge {
    /// Both as one word, which is how the device has them too.
    #[inline(always)]
    pub fn length_and_key(&self) -> u64 {
        // SAFETY: the two fields are the structure's second word.
        unsafe { ptr::from_ref(self).cast::<u64>().add(1).read() }
    }
}

impl InlineBuffer for Sge {
    #[inline(always)]
    fn length(&self) -> u64 {
        self.length.into()
    }

    #[inline(always)]
    fn bytes(&self) -> &[u8] {
        List(self.addr as *const u8).of(self.length as usize)
    }
}

impl InlineBuffer for DataBuf {
    #[inline(always)]
    fn length(&self) -> u64 {
        self.length as u64
    }

    #[inline(always)]
    fn bytes(&self) -> &[u8] {
        self.addr.of(self.length)
    }
}
