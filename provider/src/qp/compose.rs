//! The parts of a send WQE that both posting APIs check and write in the same way.

use std::ffi::c_int;
use std::fmt;

use hns_hw::Layout;
use hns_hw::wqe::{
    self, Header, RC_WQE_INLINE_BYTES, RC_WQE_SGES, RcWqe, SendOpcode, Sink, UD_WQE_INLINE_BYTES,
};

use super::QueuePair;
use crate::abi::{InlineBuffer, Sge, send_flag};
use crate::address::AddressHandle;
use crate::errno::Errno;
use crate::memory::Slot;

const SGE_BYTES: usize = wqe::Sge::BYTES;
/// The only size of atomic that we offer.
const ATOMIC_BYTES: u32 = 8;
/// In a request's Q_Key, asks for the QP's own.
const USE_OWN_QKEY: u32 = 1 << 31;

/// The type of QP that a routine is compiled for.
pub trait Transport {
    const DATAGRAM: bool = false;
    const XRC: bool = false;
}

pub struct Rc;
pub struct Xrc;
pub struct Ud;

impl Transport for Rc {}
impl Transport for Xrc {
    const XRC: bool = true;
}
impl Transport for Ud {
    const DATAGRAM: bool = true;
}

/// The flags that [`FLAGS`] translates.
pub const PLAIN_FLAGS: u32 = send_flag::FENCE | send_flag::SIGNALED | send_flag::SOLICITED;

pub const fn flag_bits(flags: u32) -> Header {
    const fn pick(flags: u32, flag: u32, bit: Header) -> Header {
        if flags & flag != 0 { bit } else { Header::NONE }
    }
    pick(flags, send_flag::FENCE, Header::FENCED)
        .or(pick(flags, send_flag::SIGNALED, Header::SIGNALED))
        .or(pick(flags, send_flag::SOLICITED, Header::SOLICITED))
}

static FLAGS: [Header; PLAIN_FLAGS as usize + 1] = {
    let mut table = [Header::NONE; PLAIN_FLAGS as usize + 1];
    let mut flags = 0;
    while flags <= PLAIN_FLAGS {
        table[flags as usize] = flag_bits(flags);
        flags += 1;
    }
    table
};

/// Those of a request's flags that its header shows. A datagram has nothing to be fenced from.
#[inline(always)]
pub fn plain_flags<T: Transport>(flags: u32) -> u32 {
    flags
        & if T::DATAGRAM {
            PLAIN_FLAGS & !send_flag::FENCE
        } else {
            PLAIN_FLAGS
        }
}

/// The header bits for a request's flags.
#[inline(always)]
pub fn flags<T: Transport>(flags: u32) -> Header {
    FLAGS[plain_flags::<T>(flags) as usize]
}

/// Why a send is not posted. It is small, and only put into words for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    State,
    NoQueue,
    Full,
    NoRing(Errno),
    Opcode(u32),
    Sges(c_int),
    TooLong,
    InlineLength(u32),
    InlineRead,
    AtomicBuffer,
    NoAddress,
    Binding,
    NoRequest,
}

pub type Composed<T = ()> = Result<T, Refusal>;

impl Refusal {
    pub fn errno(self) -> Errno {
        match self {
            Self::Full => Errno::ENOMEM,
            Self::NoRing(errno) => errno,
            Self::NoQueue => Errno::EOPNOTSUPP,
            _ => Errno::EINVAL,
        }
    }
}

/// A refusal with the limits of the QP that made it.
struct Explained<'a>(&'a QueuePair, Refusal);

impl fmt::Display for Explained<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (qp, granted) = (self.0, &self.0.granted);
        match self.1 {
            Refusal::State => write!(f, "the QP's state is {}, before RTS", qp.state()),
            Refusal::NoQueue => write!(f, "the QP has no send queue"),
            Refusal::Full => write!(
                f,
                "the queue is full, at max_send_wr {}",
                granted.max_send_wr
            ),
            Refusal::NoRing(errno) => {
                write!(f, "the DCA pool has no ring for it (errno {})", errno.0)
            }
            Refusal::Opcode(opcode) => write!(f, "opcode {opcode} is not one of this QP's"),
            Refusal::Sges(count) => write!(
                f,
                "num_sge is {count}, outside 0 to max_send_sge {}",
                granted.max_send_sge
            ),
            Refusal::TooLong => write!(f, "its SGEs add up to more than {} bytes", u32::MAX),
            Refusal::InlineLength(bytes) => {
                let (most, limit) = (granted.max_inline_data, qp.sq.inline_limit.get());
                write!(
                    f,
                    "{bytes} inline bytes are over {limit}, the lesser of max_inline_data {most} and the path MTU"
                )
            }
            Refusal::InlineRead => write!(f, "a read or an atomic cannot have inline data"),
            Refusal::AtomicBuffer => {
                write!(f, "an atomic needs a first SGE of {ATOMIC_BYTES} bytes")
            }
            Refusal::NoAddress => write!(f, "it has no address handle"),
            Refusal::Binding => write!(f, "a binding needs a window, and only remote access flags"),
            Refusal::NoRequest => write!(f, "a setter has no request, or one that has its data"),
        }
    }
}

impl QueuePair {
    #[cold]
    pub(super) fn refuse_send(&self, wr_id: u64, refusal: Refusal) -> Errno {
        let why = Explained(self, refusal);
        self.context.log.refuse(
            refusal.errno(),
            format_args!("{self} refuses the send with wr_id {wr_id:#x}: {why}"),
        )
    }

    /// Writes the one buffer of a request, which is not empty. Returns the extended ring's index
    /// before it.
    #[inline(always)]
    pub(super) fn put_sge<T: Transport>(&self, wqe: &mut Slot, sge: &Sge) -> u32 {
        let first = self.sq.next_extended.get();
        if T::DATAGRAM {
            // A datagram QP never borrows its ring.
            self.ring
                .contiguous_slot(self.extended_offset(first))
                .copy_sge(0, sge);
            self.sq
                .next_extended
                .set((first + 1) & self.sq.extended_mask);
        } else {
            wqe.copy_sge(RcWqe::BYTES, sge);
        }
        first
    }

    #[inline(always)]
    fn extended_offset(&self, index: u32) -> usize {
        (self.sq.extended_offset + index * SGE_BYTES as u32) as usize
    }

    /// Copies a list as it stands, and returns its length. That takes at least as many SGEs as the
    /// WQE has room for, none of them empty, and no break in the extended ring.
    #[inline(always)]
    pub(super) fn copy_sges<T: Transport>(&self, wqe: &mut Slot, sges: &[Sge]) -> Option<u32> {
        let sq = &self.sq;
        let (own, further) = sges.split_at_checked(if T::DATAGRAM { 0 } else { RC_WQE_SGES })?;
        let mut length = 0;
        let mut copy = |slot: &mut Slot, start: usize, sges: &[Sge]| {
            sges.iter().enumerate().all(|(index, sge)| {
                let bytes = slot.copy_sge(start + index * SGE_BYTES, sge);
                length += u64::from(bytes);
                bytes != 0
            })
        };
        copy(wqe, RcWqe::BYTES, own).then_some(())?;
        let first = sq.next_extended.get();
        let next = Some(first + further.len() as u32).filter(|&next| next <= sq.extended_mask)?;
        copy(
            &mut self
                .ring
                .unbroken(self.extended_offset(first), size_of_val(further))?,
            0,
            further,
        )
        .then_some(())?;
        let length = length.try_into().ok()?;
        sq.next_extended.set(next);
        Some(length)
    }

    /// Gives a request those of any buffers that are not empty. Their number has been checked.
    #[inline(always)]
    pub(super) fn put_sges<T: Transport>(&self, wqe: &mut Slot, sges: &[Sge]) -> Composed {
        let first = self.sq.next_extended.get();
        let (mut next, mut count, mut length) = (first, 0, 0u64);
        for sge in sges.iter().filter(|sge| sge.length != 0) {
            if !T::DATAGRAM && count < RC_WQE_SGES {
                wqe.copy_sge(RcWqe::BYTES + count * SGE_BYTES, sge);
            } else {
                self.ring.slot(self.extended_offset(next)).copy_sge(0, sge);
                next = (next + 1) & self.sq.extended_mask;
            }
            count += 1;
            length += u64::from(sge.length);
        }
        wqe.payload(
            length.try_into().or(Err(Refusal::TooLong))?,
            count as u8,
            first,
        );
        self.sq.next_extended.set(next);
        Ok(())
    }

    /// Gives an atomic the buffer for its result. Any SGE after the first is ignored.
    #[inline(always)]
    pub(super) fn put_atomic_buffer(&self, wqe: &mut Slot, sges: &[Sge]) -> Composed {
        let sge = sges
            .first()
            .filter(|sge| sge.length == ATOMIC_BYTES)
            .ok_or(Refusal::AtomicBuffer)?;
        let first_extended = self.put_sge::<Rc>(wqe, sge);
        wqe.payload(ATOMIC_BYTES, 1, first_extended);
        Ok(())
    }

    /// Copies any inline payload. The caller sets [`Header::INLINE`].
    pub(super) fn put_inline<T: Transport>(
        &self,
        wqe: &mut Slot,
        opcode: SendOpcode,
        buffers: &[impl InlineBuffer],
    ) -> Composed {
        if opcode == SendOpcode::RDMA_READ {
            return Err(Refusal::InlineRead);
        }
        let length = buffers
            .iter()
            .fold(0u64, |sum, buffer| sum.saturating_add(buffer.length()));
        let length = u32::try_from(length).unwrap_or(u32::MAX);
        if length > self.sq.inline_limit.get() {
            return Err(Refusal::InlineLength(length));
        }
        let first = self.sq.next_extended.get();
        if T::DATAGRAM && length as usize <= UD_WQE_INLINE_BYTES {
            let mut data = [0; UD_WQE_INLINE_BYTES];
            gather(&mut data, 0, buffers);
            wqe.ud_inline(length as u8, u64::from_le_bytes(data));
        } else if !T::DATAGRAM && length as usize <= RC_WQE_INLINE_BYTES {
            let count = gather(wqe, RcWqe::BYTES, buffers);
            wqe.payload(length, count, first);
        } else {
            self.put_extended_inline(first, buffers);
            wqe.extended_inline(length, first);
            self.sq
                .next_extended
                .set((first + length.div_ceil(SGE_BYTES as u32)) & self.sq.extended_mask);
        }
        Ok(())
    }

    fn put_extended_inline(&self, first: u32, buffers: &[impl InlineBuffer]) {
        let (start, size) = (
            self.sq.extended_offset as usize,
            (self.sq.extended_mask as usize + 1) * SGE_BYTES,
        );
        let mut at = first as usize * SGE_BYTES;
        for bytes in buffers.iter().map(InlineBuffer::bytes) {
            let (before_end, wrapped) = bytes.split_at(bytes.len().min(size - at));
            self.ring.write(start + at, before_end);
            self.ring.write(start, wrapped);
            at = (at + bytes.len()) & (size - 1);
        }
    }

    /// Gives a datagram its path, and returns its Q_Key. The doorbell carries the service level of
    /// the last one.
    #[inline(always)]
    pub(super) fn put_path(&self, wqe: &mut Slot, address: &AddressHandle, qkey: u32) -> u32 {
        wqe.ud_path(&address.path);
        self.set_service_level(address.service_level);
        if qkey & USE_OWN_QKEY == 0 {
            qkey
        } else {
            self.sq.qkey.get()
        }
    }
}

/// Copies buffers one after another. Returns how many were not empty.
fn gather(sink: &mut impl Sink, mut offset: usize, buffers: &[impl InlineBuffer]) -> u8 {
    let mut count = 0;
    for bytes in buffers
        .iter()
        .map(InlineBuffer::bytes)
        .filter(|bytes| !bytes.is_empty())
    {
        sink.write(offset, bytes);
        offset += bytes.len();
        count += 1;
    }
    count
}
