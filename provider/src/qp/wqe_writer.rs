//! The parts of a send WQE that both posting APIs check and write in the same way.

use std::cell::Cell;

use hns_hw::Layout;
use hns_hw::doorbell::{Doorbell, DoorbellKind};
use hns_hw::wqe::{
    self, Header, RC_WQE_INLINE_BYTES, RC_WQE_SGES, RcWqe, SendOpcode, Sink, UD_WQE_INLINE_BYTES,
    UdWqe,
};

use super::control::Path;
use super::doorbell::SqDoorbell;
use super::geometry::Geometry;
use super::post_error::{PostError, PostResult};
use super::service_level::ServiceLevel;
use crate::abi::{InlineBuffer, QpType, SendFlags, Sge};
use crate::ah::Ah;
use crate::heap::Ref;
use crate::log::Log;
use crate::memory::Indices;
use crate::queue::{Ring, Segment, Wqe, in_register, keep_rolled};

const SGE_BYTES: usize = wqe::Sge::BYTES;
/// The only size of atomic that we offer.
pub const ATOMIC_BYTES: u32 = 8;
/// The bit of a request's Q_Key that asks for the QP's own Q_Key instead.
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

/// The send flags that map straight to header bits.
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

/// How many of the device's opcodes [`HEADERS`] covers. Those of sends, RDMA and atomics are the lowest.
const OPCODES: usize = SendOpcode::ATOM_FETCH_AND_ADD.0 as usize + 1;

/// The header for each opcode and each low byte of send flags, so that a lookup needs no mask.
static HEADERS: [[u16; 1 << u8::BITS]; OPCODES] = {
    let mut table = [[0; 1 << u8::BITS]; OPCODES];
    let mut index = 0;
    while index < OPCODES << u8::BITS {
        let (opcode, flags) = (index >> u8::BITS, index as u8);
        let header = Header::new(SendOpcode(opcode as u8)).or(flag_bits(flags as u32));
        table[opcode][flags as usize] = header.0 as u16;
        index += 1;
    }
    table
};

/// A request's [`PLAIN_FLAGS`], less the fence on a datagram, which has no earlier read to wait for.
#[inline(always)]
pub fn plain_flags<T: Transport>(flags: SendFlags) -> u32 {
    let shown = if T::DATAGRAM {
        PLAIN_FLAGS - SendFlags::FENCE
    } else {
        PLAIN_FLAGS
    };
    (flags & shown).bits()
}

/// The header for a request's opcode and flags.
#[inline(always)]
pub fn header<T: Transport>(opcode: SendOpcode, flags: SendFlags) -> Header {
    let flags = if T::DATAGRAM {
        plain_flags::<T>(flags)
    } else {
        flags.bits()
    };
    // The empty `asm!` in `in_register` keeps the row's address whole, so the lookup is one indexed load.
    // SAFETY: `in_register` returns its argument, which points into a static.
    let row = unsafe { &*in_register(&HEADERS[usize::from(opcode.0)]) };
    Header(row[usize::from(flags as u8)].into())
}

bitflags::bitflags! {
    /// A send queue's type and mode, which are fixed at its creation.
    #[derive(Clone, Copy)]
    pub struct SqFlags: u8 {
        const DATAGRAM = 1 << 0;
        const XRC = 1 << 1;
        /// A post of one WQE is written whole to the direct-WQE page.
        const DIRECT = 1 << 2;
        /// The device may run a WQE as soon as its owner bit is valid, doorbell or not.
        const OWNER_MODE = 1 << 3;
    }
}

/// What goes into every WQE. It is packed, to fit the send queue's first cache line.
#[repr(C, packed(2))]
pub struct WqeTemplate {
    /// The limit for inline data within an RC WQE.
    short_inline_limit: u8,
    pub flags: SqFlags,
    /// What every header in the free run has: the lap's owner bit and, under DCA, the QP's number.
    pub header: Header,
    /// The extended ring's producer index. It has 32 bits, but is kept as wide as a WQE's words.
    next_extended: u64,
}

/// What only datagrams, and requests that outgrow their WQE, need.
pub struct ExtendedState {
    /// Holds the SGEs and the inline data that a WQE has no room for.
    pub ring: Ring,
    mask: u32,
    pub max_sge: u32,
    qkey: u32,
    inline_limit: u32,
    /// The doorbell with only its kind and the QP's number: no head, and no service level.
    tag: Doorbell,
    pub datagram_level: ServiceLevel,
}

/// All of a send queue's state that goes into a WQE or a doorbell.
pub struct WqeWriter<'a> {
    pub template: &'a mut WqeTemplate,
    pub ext: &'a mut ExtendedState,
    pub record: &'a Ref<Indices<SqDoorbell>>,
}

impl WqeTemplate {
    pub fn new(kind: QpType) -> Self {
        Self {
            short_inline_limit: 0,
            flags: match kind {
                QpType::RC => SqFlags::empty(),
                QpType::UD => SqFlags::DATAGRAM,
                _ => SqFlags::XRC,
            },
            header: Header::NONE,
            next_extended: 0,
        }
    }

    #[inline(always)]
    pub fn next_extended(&self) -> u32 {
        // SAFETY: the field is private, starts at 0, and is stored only by `set_next_extended`, from a `u32`.
        unsafe { std::hint::assert_unchecked(self.next_extended <= u32::MAX.into()) };
        self.next_extended as u32
    }
}

impl ExtendedState {
    pub fn new(geometry: &Geometry, log: Ref<Log>) -> Self {
        Self {
            ring: Ring::default(),
            mask: geometry.extended_sges.saturating_sub(1),
            max_sge: geometry.send_sges,
            qkey: 0,
            inline_limit: 0,
            tag: Doorbell::ZERO,
            datagram_level: ServiceLevel::new(log),
        }
    }

    /// Copies inline data to entry `first` and beyond, round the ring's end.
    fn write<'a>(&self, first: u32, pieces: impl Iterator<Item = &'a [u8]>) {
        let size = (self.mask as usize + 1) * SGE_BYTES;
        let mut at = first as usize * SGE_BYTES;
        for bytes in pieces {
            let (before_end, wrapped) = bytes.split_at(bytes.len().min(size - at));
            self.ring.write(at, before_end);
            self.ring.write(0, wrapped);
            at = (at + bytes.len()) & (size - 1);
        }
    }
}

impl WqeWriter<'_> {
    #[inline(always)]
    pub fn set_next_extended(&mut self, index: u32) {
        self.template.next_extended = (index & self.ext.mask).into();
    }

    /// Puts the number that the kernel has given the QP into its doorbell.
    pub fn set_qpn(&mut self, qpn: u32) {
        self.ext.tag = Doorbell::new(DoorbellKind::SQ, qpn);
        self.record.extra.set_value(self.ext.tag);
    }

    /// Copies the QP's attributes. A UD QP ignores the level and the MTU: each datagram has its own path.
    pub fn set_attributes(&mut self, path: &Path, max_inline_data: u32) {
        let (template, ext) = (&mut *self.template, &mut *self.ext);
        (ext.qkey, ext.inline_limit) = (path.qkey, max_inline_data);
        if !template.flags.contains(SqFlags::DATAGRAM) {
            self.record
                .extra
                .set_value(ext.tag.service_level(path.service_level));
            // The device sends inline data as one packet.
            ext.inline_limit = max_inline_data.min(path.mtu.map_or(u32::MAX, u32::from));
        }
        template.short_inline_limit = ext.inline_limit.min(RC_WQE_INLINE_BYTES as u32) as u8;
    }

    /// Whether `length` inline bytes are allowed, and fit within the WQE itself.
    #[inline(always)]
    pub fn is_short<T: Transport>(&self, length: usize) -> bool {
        let limit = usize::from(self.template.short_inline_limit);
        // The hint saves the copy a bounds check.
        // SAFETY: only `set_attributes` stores the limit, and it caps it at `RC_WQE_INLINE_BYTES`.
        unsafe { std::hint::assert_unchecked(limit <= RC_WQE_INLINE_BYTES) };
        !T::DATAGRAM && length <= limit
    }

    /// Where `wqe`'s part of the extended ring starts, if it has one.
    pub fn first_extended(&self, wqe: Wqe<'_>) -> Option<u32> {
        // The first byte is not read, since a reset on another thread may be clearing its owner bit.
        let cells = Cell::<[u8]>::as_slice_of_cells(wqe.bytes());
        let byte = |at: usize| if at == 0 { 0 } else { cells[at].get() };
        let wqe = RcWqe::from_bytes(&std::array::from_fn::<_, { RcWqe::BYTES }, _>(byte));
        let datagram = self.template.flags.contains(SqFlags::DATAGRAM);
        let own_sges = if datagram { 0 } else { RC_WQE_SGES as u64 };
        let extended = match wqe.is_set(RcWqe::INLINE) {
            true => wqe.is_set(RcWqe::INLINE_TYPE),
            false => wqe.get(RcWqe::SGE_NUM) > own_sges,
        };
        extended.then(|| wqe.get(RcWqe::MSG_START_SGE_IDX) as u32)
    }

    /// Writes the one buffer of a request, which is not empty.
    #[inline(always)]
    pub fn put_sge<T: Transport>(&mut self, wqe: Wqe<'_>, sge: &Sge) -> Option<()> {
        if T::DATAGRAM {
            let next = self.template.next_extended();
            self.ext.ring.whole().get(next as usize)?.copy_sge(sge);
            self.set_next_extended(next + 1);
        } else {
            wqe.sges()[0].copy_sge(sge);
        }
        Some(())
    }

    /// Copies a list of SGEs unchanged, and returns the sum of their lengths. It fails unless the list fills
    /// the WQE's own SGEs, has no empty one, and fits a contiguous part of the extended ring.
    #[inline(always)]
    pub fn copy_sges<T: Transport>(&mut self, wqe: Wqe<'_>, sges: &[Sge]) -> Option<u32> {
        let (own, further) = sges.split_at_checked(if T::DATAGRAM { 0 } else { RC_WQE_SGES })?;
        let first = self.template.next_extended() as usize;
        let next = first + further.len();
        let extended = self.ext.ring.whole().get(first..next)?;
        let mut length = sges.len() as u64;
        // An empty SGE counts as 2^32 bytes, so one test at the end finds it as well as too long a message.
        let mut copy = |(segment, sge): (&Segment, &Sge)| {
            length += u64::from(segment.copy_sge(sge).wrapping_sub(1));
        };
        wqe.sges().iter().zip(own).for_each(&mut copy);
        for index in 0..further.len() {
            copy((&extended[index], &further[index]));
            // An empty `asm!`. Unrolled or vectorised, the loop would make its callers save registers.
            keep_rolled();
        }
        let length = length.try_into().ok()?;
        self.set_next_extended(next as u32);
        Some(length)
    }

    /// Writes those of `sges` that are not empty. The caller has checked their number against `max_sge`.
    #[inline(always)]
    pub fn put_sges<T: Transport>(&mut self, mut wqe: Wqe<'_>, sges: &[Sge]) -> PostResult {
        let first = self.template.next_extended();
        let (mut next, mut count, mut length) = (first, 0, 0u64);
        for sge in sges.iter().filter(|sge| sge.length != 0) {
            let segment = wqe.sges().get(count).filter(|_| !T::DATAGRAM).or_else(|| {
                let index = next;
                next = (index + 1) & self.ext.mask;
                self.ext.ring.from(index as usize).first()
            });
            if let Some(segment) = segment {
                segment.copy_sge(sge);
            }
            count += 1;
            length += u64::from(sge.length);
        }
        wqe.payload(
            length.try_into().or(Err(PostError::TooLong))?,
            count as u8,
            first,
        );
        self.set_next_extended(next);
        Ok(())
    }

    /// Gives an atomic the buffer for its result. Any SGE after the first is ignored.
    #[inline(always)]
    pub fn put_atomic_buffer(&self, mut wqe: Wqe<'_>, sges: &[Sge]) -> PostResult {
        let sge = sges
            .first()
            .filter(|sge| sge.length == ATOMIC_BYTES)
            .ok_or(PostError::AtomicBuffer)?;
        wqe.sges()[0].set_fields(sge.addr, ATOMIC_BYTES, sge.lkey);
        wqe.set(0, RcWqe::MSG_LEN, ATOMIC_BYTES.into());
        wqe.set(0, RcWqe::SGE_NUM, 1);
        Ok(())
    }

    /// Takes room in the extended ring for `length` inline bytes, and points `wqe` at it. It fails if they are
    /// over the limit, would fit the WQE itself, or do not fit a contiguous part of the ring.
    #[inline(always)]
    pub fn reserve_inline<T: Transport>(
        &mut self,
        mut wqe: Wqe<'_>,
        length: usize,
    ) -> Option<&[Segment]> {
        let own = if T::DATAGRAM {
            UD_WQE_INLINE_BYTES
        } else {
            RC_WQE_INLINE_BYTES
        };
        (length > own && length <= self.ext.inline_limit as usize).then_some(())?;
        let first = self.template.next_extended() as usize;
        let next = first + (length - 1) / SGE_BYTES + 1;
        (next <= self.ext.ring.whole().len()).then_some(())?;
        wqe.extended_inline(length as u32, first as u32);
        self.set_next_extended(next as u32);
        self.ext.ring.whole().get(first..next)
    }

    /// Copies any inline payload. The caller sets [`Header::INLINE`].
    ///
    /// # Safety
    ///
    /// The application has given `buffers` as inline data.
    pub unsafe fn put_inline<T: Transport>(
        &mut self,
        mut wqe: Wqe<'_>,
        buffers: &[impl InlineBuffer],
    ) -> PostResult {
        let length = buffers
            .iter()
            .fold(0u64, |sum, buffer| sum.saturating_add(buffer.length()));
        let length = u32::try_from(length).unwrap_or(u32::MAX);
        if length > self.ext.inline_limit {
            return Err(PostError::InlineLength(length, self.ext.inline_limit));
        }
        // SAFETY: `buffers` are inline data, as this function requires, and their total is within the limit.
        let pieces = buffers.iter().map(|buffer| unsafe { buffer.bytes() });
        let first = self.template.next_extended();
        if T::DATAGRAM && length as usize <= UD_WQE_INLINE_BYTES {
            let mut data = [0; UD_WQE_INLINE_BYTES];
            gather(&mut data, 0, pieces);
            wqe.ud_inline(length as u8, u64::from_le_bytes(data));
        } else if !T::DATAGRAM && length as usize <= RC_WQE_INLINE_BYTES {
            let count = gather(&mut wqe, RcWqe::BYTES, pieces);
            wqe.payload(length, count, first);
        } else {
            self.ext.write(first, pieces);
            wqe.extended_inline(length, first);
            self.set_next_extended(first + length.div_ceil(SGE_BYTES as u32));
        }
        Ok(())
    }

    /// Writes a datagram's path. If `ah` is not on the QP's service level, it fails unless `ANY_LEVEL`, which
    /// substitutes the QP's level. The QP's first datagram chooses that level.
    #[inline(always)]
    pub fn put_path<const ANY_LEVEL: bool>(&mut self, mut wqe: Wqe<'_>, ah: &Ah) -> Option<()> {
        let ExtendedState {
            datagram_level,
            tag,
            ..
        } = self.ext;
        if datagram_level.is(ah.service_level) {
            wqe.ud_path(&ah.path);
        } else {
            ANY_LEVEL.then_some(())?;
            let level = datagram_level.choose(ah.service_level, tag.get(Doorbell::TAG));
            self.record.extra.set_value(tag.service_level(level));
            wqe.ud_path(&ah.path.with(UdWqe::SL, level.into()));
        }
        Some(())
    }

    /// The Q_Key that a datagram is sent with, if it asks for `qkey`.
    #[inline(always)]
    pub fn qkey(&self, qkey: u32) -> u32 {
        if qkey & USE_OWN_QKEY == 0 {
            qkey
        } else {
            self.ext.qkey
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
