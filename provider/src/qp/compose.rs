//! The parts of a send WQE that both posting APIs check and write in the same way.

use std::ffi::c_int;
use std::fmt;

use hns_hw::Layout;
use hns_hw::doorbell::{Doorbell, DoorbellKind};
use hns_hw::wqe::{
    self, Header, RC_WQE_INLINE_BYTES, RC_WQE_SGES, RcWqe, SendOpcode, Sink, UD_WQE_INLINE_BYTES,
};

use super::control::Path;
use super::geometry::Geometry;
use crate::abi::{InlineBuffer, QpCap, QpState, QpType, SendFlags, Sge};
use crate::ah::Ah;
use crate::errno::Errno;
use crate::queue::{FirstWord, Ring, Segment, Wqe, keep_rolled};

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
pub const PLAIN_FLAGS: SendFlags = SendFlags::all().difference(SendFlags::INLINE);

pub const fn flag_bits(flags: u32) -> Header {
    const fn pick(flags: u32, flag: SendFlags, bit: Header) -> Header {
        if flags & flag.bits() != 0 {
            bit
        } else {
            Header::NONE
        }
    }
    pick(flags, SendFlags::FENCE, Header::FENCED)
        .or(pick(flags, SendFlags::SIGNALED, Header::SIGNALED))
        .or(pick(flags, SendFlags::SOLICITED, Header::SOLICITED))
}

static FLAGS: [Header; PLAIN_FLAGS.bits() as usize + 1] = {
    let mut table = [Header::NONE; PLAIN_FLAGS.bits() as usize + 1];
    let mut flags = 0;
    while flags < table.len() {
        table[flags] = flag_bits(flags as u32);
        flags += 1;
    }
    table
};

/// Those of a request's flags that its header shows. A datagram has nothing to be fenced from.
#[inline(always)]
pub fn plain_flags<T: Transport>(flags: SendFlags) -> u32 {
    let shown = if T::DATAGRAM {
        PLAIN_FLAGS - SendFlags::FENCE
    } else {
        PLAIN_FLAGS
    };
    (flags & shown).bits()
}

/// The header bits for a request's flags.
#[inline(always)]
pub fn flags<T: Transport>(flags: SendFlags) -> Header {
    FLAGS[plain_flags::<T>(flags) as usize]
}

/// Why a send is not posted. It is small, and only put into words for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    State(QpState),
    NoQueue,
    Full,
    NoRing(Errno),
    Opcode(u32),
    Sges(c_int),
    TooLong,
    /// The length, and the limit.
    InlineLength(u32, u32),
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
pub struct Explained<'a>(pub &'a QpCap, pub Refusal);

impl fmt::Display for Explained<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let granted = self.0;
        match self.1 {
            Refusal::State(state) => write!(f, "the QP's state is {}, before RTS", state.0),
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
            Refusal::InlineLength(bytes, limit) => {
                let most = granted.max_inline_data;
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

/// All of a send queue's state that goes into a WQE or a doorbell.
#[repr(C)]
pub struct Composer {
    /// The doorbell, less its head.
    doorbell: Doorbell,
    /// What every header in the free run has: the lap's owner bit and, under DCA, the QP's number.
    pub header: FirstWord,
    /// The same for a request that must not run yet.
    pub draft_header: Header,
    /// The extended ring's producer index. It has 32 bits, but is kept as wide as a WQE's words.
    next_extended: u64,
    /// The limit for inline data within an RC WQE.
    short_inline_limit: u32,
    /// Whether the device may run a WQE as soon as its owner bit is valid, doorbell or not.
    pub by_owner: bool,
    pub max_sge: u32,
    extended_mask: u32,
    qkey: u32,
    inline_limit: u32,
    /// The doorbell, less its service level too.
    tag: Doorbell,
    /// Holds the SGEs and the inline data that a WQE has no room for.
    pub extended: Ring,
}

impl Composer {
    pub fn new(geometry: &Geometry) -> Self {
        Self {
            doorbell: Doorbell::ZERO,
            header: FirstWord::new(Header::NONE),
            draft_header: Header::NONE,
            next_extended: 0,
            short_inline_limit: 0,
            by_owner: false,
            max_sge: geometry.send_sges,
            extended_mask: geometry.extended_sges.saturating_sub(1),
            qkey: 0,
            inline_limit: 0,
            tag: Doorbell::ZERO,
            extended: Ring::default(),
        }
    }

    /// Takes what the kernel has decided at the QP's creation.
    pub fn adopt(&mut self, qpn: u32, by_owner: bool) {
        self.tag = Doorbell::new(DoorbellKind::SQ, qpn);
        (self.doorbell, self.by_owner) = (self.tag, by_owner);
    }

    /// Takes the QP's present attributes. A datagram brings a path of its own.
    pub fn follow(&mut self, path: &Path, kind: QpType, max_inline_data: u32) {
        (self.qkey, self.inline_limit) = (path.qkey, max_inline_data);
        if kind != QpType::UD {
            self.doorbell = self.tag.service_level(path.service_level);
            // The device sends inline data as one packet.
            self.inline_limit = max_inline_data.min(path.mtu.unwrap_or(u32::MAX));
        }
        self.short_inline_limit = self.inline_limit.min(RC_WQE_INLINE_BYTES as u32);
    }

    #[inline(always)]
    pub fn start_run(&mut self, header: Header) {
        self.header = FirstWord::new(header);
        self.draft_header = if self.by_owner {
            header ^ Header::OWNER
        } else {
            header
        };
    }

    #[inline(always)]
    pub fn doorbell(&self) -> Doorbell {
        self.doorbell
    }

    #[inline(always)]
    pub fn next_extended(&self) -> u32 {
        // SAFETY: only a `u32` is ever stored.
        unsafe { std::hint::assert_unchecked(self.next_extended <= u32::MAX.into()) };
        self.next_extended as u32
    }

    #[inline(always)]
    pub fn set_next_extended(&mut self, index: u32) {
        self.next_extended = index.into();
    }

    /// Whether `length` inline bytes are allowed, and fit within the WQE itself.
    #[inline(always)]
    pub fn is_short<T: Transport>(&self, length: usize) -> bool {
        // SAFETY: `follow` sees to that. It spares the copy a check of its own.
        unsafe {
            std::hint::assert_unchecked(self.short_inline_limit as usize <= RC_WQE_INLINE_BYTES)
        };
        !T::DATAGRAM && length <= self.short_inline_limit as usize
    }

    /// Writes the one buffer of a request, which is not empty.
    #[inline(always)]
    pub fn put_sge<T: Transport>(&mut self, wqe: Wqe<'_>, sge: &Sge) -> Option<()> {
        if T::DATAGRAM {
            let next = self.next_extended();
            self.extended.whole().get(next as usize)?.copy_sge(sge);
            self.set_next_extended((next + 1) & self.extended_mask);
        } else {
            wqe.sges()[0].copy_sge(sge);
        }
        Some(())
    }

    /// Copies a list as it stands, and returns its length. That takes at least as many SGEs as the
    /// WQE has room for, none of them empty, and no break in the extended ring.
    #[inline(always)]
    pub fn copy_sges<T: Transport>(&mut self, wqe: Wqe<'_>, sges: &[Sge]) -> Option<u32> {
        let (own, further) = sges.split_at_checked(if T::DATAGRAM { 0 } else { RC_WQE_SGES })?;
        let first = self.next_extended() as usize;
        let next = first + further.len();
        let extended = self.extended.whole().get(first..next)?;
        let mut length = sges.len() as u64;
        // An empty SGE counts as 2^32 bytes, so that one test at the end finds both faults.
        let mut copy = |(segment, sge): (&Segment, &Sge)| {
            length += u64::from(segment.copy_sge(sge).wrapping_sub(1));
        };
        wqe.sges().iter().zip(own).for_each(&mut copy);
        for index in 0..further.len() {
            copy((&extended[index], &further[index]));
            keep_rolled();
        }
        let length = length.try_into().ok()?;
        self.set_next_extended(next as u32 & self.extended_mask);
        Some(length)
    }

    /// Gives a request those of any buffers that are not empty. Their number has been checked.
    #[inline(always)]
    pub fn put_sges<T: Transport>(&mut self, mut wqe: Wqe<'_>, sges: &[Sge]) -> Composed {
        let first = self.next_extended();
        let (mut next, mut count, mut length) = (first, 0, 0u64);
        for sge in sges.iter().filter(|sge| sge.length != 0) {
            let segment = wqe.sges().get(count).filter(|_| !T::DATAGRAM).or_else(|| {
                let index = next;
                next = (index + 1) & self.extended_mask;
                self.extended.from(index as usize).first()
            });
            if let Some(segment) = segment {
                segment.copy_sge(sge);
            }
            count += 1;
            length += u64::from(sge.length);
        }
        wqe.payload(
            length.try_into().or(Err(Refusal::TooLong))?,
            count as u8,
            first,
        );
        self.set_next_extended(next);
        Ok(())
    }

    /// Gives an atomic the buffer for its result. Any SGE after the first is ignored.
    #[inline(always)]
    pub fn put_atomic_buffer(&self, mut wqe: Wqe<'_>, sges: &[Sge]) -> Composed {
        let sge = sges
            .first()
            .filter(|sge| sge.length == ATOMIC_BYTES)
            .ok_or(Refusal::AtomicBuffer)?;
        wqe.sges()[0].copy_sge(sge);
        wqe.payload(ATOMIC_BYTES, 1, self.next_extended());
        Ok(())
    }

    /// Copies any inline payload. The caller sets [`Header::INLINE`].
    ///
    /// # Safety
    ///
    /// The application has given `buffers` as inline data.
    pub unsafe fn put_inline<T: Transport>(
        &mut self,
        mut wqe: Wqe<'_>,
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
        if length > self.inline_limit {
            return Err(Refusal::InlineLength(length, self.inline_limit));
        }
        // SAFETY: the caller's promise, and the lengths are small.
        let pieces = buffers.iter().map(|buffer| unsafe { buffer.bytes() });
        let first = self.next_extended();
        if T::DATAGRAM && length as usize <= UD_WQE_INLINE_BYTES {
            let mut data = [0; UD_WQE_INLINE_BYTES];
            gather(&mut data, 0, pieces);
            wqe.ud_inline(length as u8, u64::from_le_bytes(data));
        } else if !T::DATAGRAM && length as usize <= RC_WQE_INLINE_BYTES {
            let count = gather(&mut wqe, RcWqe::BYTES, pieces);
            wqe.payload(length, count, first);
        } else {
            self.put_extended_inline(pieces);
            wqe.extended_inline(length, first);
            self.set_next_extended(
                (first + length.div_ceil(SGE_BYTES as u32)) & self.extended_mask,
            );
        }
        Ok(())
    }

    fn put_extended_inline<'a>(&self, pieces: impl Iterator<Item = &'a [u8]>) {
        let size = (self.extended_mask as usize + 1) * SGE_BYTES;
        let mut at = self.next_extended() as usize * SGE_BYTES;
        for bytes in pieces {
            let (before_end, wrapped) = bytes.split_at(bytes.len().min(size - at));
            self.extended.write(at, before_end);
            self.extended.write(0, wrapped);
            at = (at + bytes.len()) & (size - 1);
        }
    }

    /// Gives a datagram its path, and returns its Q_Key. The doorbell carries the service level of
    /// the last one.
    #[inline(always)]
    pub fn put_path(&mut self, mut wqe: Wqe<'_>, ah: &Ah, qkey: u32) -> u32 {
        wqe.ud_path(&ah.path);
        self.doorbell = self.tag.service_level(ah.service_level);
        if qkey & USE_OWN_QKEY == 0 {
            qkey
        } else {
            self.qkey
        }
    }
}

/// Copies pieces one after another. Returns how many were not empty.
fn gather<'a>(
    sink: &mut impl Sink,
    mut offset: usize,
    pieces: impl Iterator<Item = &'a [u8]>,
) -> u8 {
    let mut count = 0;
    for bytes in pieces.filter(|bytes| !bytes.is_empty()) {
        sink.write(offset, bytes);
        offset += bytes.len();
        count += 1;
    }
    count
}
