//! Work requests and completions.
//!
//! A request's pointers, and the fields that say what they point to, are private. So a request can
//! only have come from C, or from a constructor here, and its accessors rely on the verbs contract:
//! what it names is valid during the call.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::{ptr, slice};

use super::{Access, IbvAh, IbvMr, IbvMw, SendFlags, WrOpcode};

/// An array of the application's, which may be null if it is empty.
///
/// # Safety
///
/// `start` has `length` elements, which last for `'a`.
#[inline(always)]
pub unsafe fn array<'a, T>(start: *const T, length: usize) -> &'a [T] {
    if length == 0 {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(start, length) }
}

/// The same, if it has from 2 to `most` elements.
///
/// # Safety
///
/// As for [`array`], if it has.
#[inline(always)]
pub unsafe fn several<'a, T>(start: *const T, length: usize, most: u32) -> Option<&'a [T]> {
    if length < 2 || length > most as usize {
        return None;
    }
    // SAFETY: the caller's promise.
    unsafe {
        std::hint::assert_unchecked(!start.is_null());
        Some(slice::from_raw_parts(start, length))
    }
}

/// Where a posting verb reports the first request that it did not post.
pub type BadRequest<'a, T> = Option<&'a mut MaybeUninit<*const T>>;

/// A piece of an inline payload.
pub trait InlineBuffer {
    fn length(&self) -> u64;

    /// # Safety
    ///
    /// The application has given this as inline data, and its length has been found to be sane.
    unsafe fn bytes(&self) -> &[u8];
}

/// An integer that the application need not have initialised, since its opcode may not use it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Unsure<T: Copy>(MaybeUninit<T>);

macro_rules! unsure {
    ($($type:ty),*) => {$(
        impl Unsure<$type> {
            /// The value, or some number if there is none. Asking which would cost more.
            #[inline(always)]
            #[allow(asm_sub_register)]
            pub fn get(self) -> $type {
                let value;
                // SAFETY: there is no instruction, and a register always holds some number.
                unsafe {
                    std::arch::asm!("/* {} */", inlateout(reg) self.0 => value, options(pure, nomem, nostack, preserves_flags));
                }
                value
            }
        }
    )*};
}
unsure!(u32, u64);

structures! {
    #[derive(Clone, Copy)]
    pub struct Sge = "ibv_sge" {
        pub addr: u64,
        pub length: u32,
        pub lkey: u32,
    }

    pub struct DataBuf = "ibv_data_buf" {
        pub addr: *const u8,
        pub length: usize,
    }

    #[derive(Clone, Copy)]
    pub struct BindInfo = "ibv_mw_bind_info" {
        mr: *const IbvMr,
        pub addr: u64,
        pub length: u64,
        pub mw_access_flags: Access,
    }

    pub struct MwBind = "ibv_mw_bind" {
        wr_id: u64,
        send_flags: SendFlags,
        bind_info: BindInfo,
    }

    pub struct SendWr = "ibv_send_wr" {
        pub wr_id: u64,
        next: *const SendWr,
        sg_list: *const Sge,
        num_sge: c_int,
        opcode: WrOpcode,
        send_flags: SendFlags,
        /// In wire order; or `invalidate_rkey`, in host order.
        pub imm_data: Unsure<u32>,
        wr: Operands,
        /// `xrc.remote_srqn`.
        pub qp_type: Unsure<u32>,
        bind_mw: MaybeUninit<Bind>,
    }

    pub struct RecvWr = "ibv_recv_wr" {
        pub wr_id: u64,
        next: *const RecvWr,
        sg_list: *const Sge,
        num_sge: c_int,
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

/// No member asks anything of its bytes.
#[repr(C)]
union Operands {
    rdma: Rdma,
    atomic: Atomic,
    ud: Datagram,
    none: (),
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Rdma {
    pub remote_addr: Unsure<u64>,
    pub rkey: Unsure<u32>,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Atomic {
    pub remote_addr: Unsure<u64>,
    pub compare_add: Unsure<u64>,
    pub swap: Unsure<u64>,
    pub rkey: Unsure<u32>,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Datagram {
    pub ah: MaybeUninit<*mut IbvAh>,
    pub remote_qpn: Unsure<u32>,
    pub remote_qkey: Unsure<u32>,
}

#[repr(C)]
pub struct Bind {
    mw: *const IbvMw,
    pub rkey: u32,
    pub bind_info: BindInfo,
}

/// The accessors that both kinds of request have.
macro_rules! request {
    ($($type:ty),*) => {$(
        impl $type {
            #[inline(always)]
            pub fn next(&self) -> Option<&Self> {
                // SAFETY: the application's list ends with a null pointer.
                unsafe { self.next.as_ref() }
            }

            #[inline(always)]
            pub fn num_sge(&self) -> c_int {
                self.num_sge
            }

            /// The SGEs, unless `num_sge` is outside 0 to `most`.
            #[inline(always)]
            pub fn sges(&self, most: u32) -> Option<&[Sge]> {
                let count = self.num_sge as u32;
                // SAFETY: see the module.
                (count <= most).then(|| unsafe { array(self.sg_list, count as usize) })
            }
        }
    )*};
}
request!(SendWr, RecvWr);

/// The request that `ibv_bind_mw` stands for.
pub struct BindRequest<'a>(SendWr, PhantomData<&'a MwBind>);

impl<'a> BindRequest<'a> {
    pub fn new(mw: &'a IbvMw, rkey: u32, bind: &'a MwBind) -> Self {
        let request = SendWr {
            wr_id: bind.wr_id,
            next: ptr::null(),
            sg_list: ptr::null(),
            num_sge: 0,
            opcode: WrOpcode::BIND_MW,
            send_flags: bind.send_flags,
            imm_data: Unsure(MaybeUninit::zeroed()),
            wr: Operands { none: () },
            qp_type: Unsure(MaybeUninit::zeroed()),
            bind_mw: MaybeUninit::new(Bind {
                mw,
                rkey,
                bind_info: bind.bind_info,
            }),
        };
        Self(request, PhantomData)
    }

    pub fn get(&self) -> &SendWr {
        &self.0
    }
}

impl RecvWr {
    /// The SGE of a request that has exactly one, unless it is empty.
    #[inline(always)]
    pub fn only_buffer(&self) -> Option<&Sge> {
        // SAFETY: see the module.
        unsafe { (self.num_sge == 1 && (*self.sg_list).length != 0).then(|| &*self.sg_list) }
    }
}

impl SendWr {
    /// The SGE of a request that has exactly one.
    #[inline(always)]
    pub fn only_sge(&self) -> Option<&Sge> {
        // SAFETY: see the module.
        (self.num_sge == 1).then(|| unsafe { &*self.sg_list })
    }

    #[inline(always)]
    pub fn opcode(&self) -> WrOpcode {
        self.opcode
    }

    #[inline(always)]
    pub fn flags(&self) -> SendFlags {
        self.send_flags
    }

    /// The SGEs, if there are from 2 to `most`.
    #[inline(always)]
    pub fn several_sges(&self, most: u32) -> Option<&[Sge]> {
        let count = self.num_sge as u32;
        // SAFETY: see the module.
        unsafe { several(self.sg_list, count as usize, most) }
    }

    #[inline(always)]
    pub fn rdma(&self) -> &Rdma {
        // SAFETY: see `Operands`.
        unsafe { &self.wr.rdma }
    }

    #[inline(always)]
    pub fn atomic(&self) -> &Atomic {
        // SAFETY: see `Operands`.
        unsafe { &self.wr.atomic }
    }

    #[inline(always)]
    pub fn datagram(&self) -> &Datagram {
        // SAFETY: see `Operands`.
        unsafe { &self.wr.ud }
    }

    pub fn bind(&self) -> Option<&Bind> {
        // SAFETY: this opcode uses the member.
        (self.opcode == WrOpcode::BIND_MW).then(|| unsafe { self.bind_mw.assume_init_ref() })
    }
}

impl Bind {
    pub fn mw(&self) -> Option<&IbvMw> {
        // SAFETY: see the module.
        unsafe { self.mw.as_ref() }
    }

    /// `None` unbinds the MW.
    pub fn mr(&self) -> Option<&IbvMr> {
        // SAFETY: see the module.
        unsafe { self.bind_info.mr.as_ref() }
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
    unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { array(self.addr as *const u8, self.length as usize) }
    }
}

impl InlineBuffer for DataBuf {
    #[inline(always)]
    fn length(&self) -> u64 {
        self.length as u64
    }

    #[inline(always)]
    unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { array(self.addr, self.length) }
    }
}
