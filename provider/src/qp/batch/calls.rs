//! The calls that start a request of a batch, and those that give it its data and its address.
//!
//! # Safety
//!
//! Each `extern` function here is called by the thread that has a batch open on one of our QPs, with
//! the arguments that ibv_wr_post(3) asks for.

use std::ffi::c_int;

use hns_hw::wqe::{Header, Operands, RcWqe, SendOpcode, Sink, UdWqe};

use super::{QpEx, Stage, resume};
use crate::abi::{DataBuf, IbvAh, IbvQpEx, QpType, Sge, array, several};
use crate::ah::Ah;
use crate::heap::Ref;
use crate::qp::compose::{Rc, Refusal, Transport, Ud};
use crate::qp::send::{Parked, Parts, Sender, wqe};

pub fn offer(verbs: &mut IbvQpEx, kind: QpType) {
    if kind == QpType::UD {
        offer_sends::<Ud>(verbs);
        verbs.wr_set_ud_addr = Some(set_ud_addr);
    } else {
        offer_sends::<Rc>(verbs);
        verbs.wr_send_inv = Some(send_inv);
        verbs.wr_rdma_read = Some(rdma_read);
        verbs.wr_rdma_write = Some(rdma_write);
        verbs.wr_rdma_write_imm = Some(rdma_write_imm);
        verbs.wr_atomic_cmp_swp = Some(atomic_cmp_swp);
        verbs.wr_atomic_fetch_add = Some(atomic_fetch_add);
    }
    if kind == QpType::XRC_SEND {
        verbs.wr_set_xrc_srqn = Some(set_xrc_srqn);
    }
}

fn offer_sends<T: Transport>(verbs: &mut IbvQpEx) {
    verbs.wr_send = Some(send::<T>);
    verbs.wr_send_imm = Some(send_imm::<T>);
    verbs.wr_set_sge = Some(set_sge::<T>);
    verbs.wr_set_sge_list = Some(set_sge_list::<T>);
    verbs.wr_set_inline_data = Some(set_inline_data::<T>);
    verbs.wr_set_inline_data_list = Some(set_inline_data_list::<T>);
}

/// Defines the functions that start a request, each from its opcode and its operands.
macro_rules! requests {
    ($($name:ident$(<$generic:ident>)?($($argument:ident: $type:ty),*) => $transport:ty, $opcode:ident { $($operands:tt)* };)*) => {$(
        unsafe extern "C" fn $name$(<$generic: Transport>)?(qp: QpEx, $($argument: $type),*) {
            let operands = Operands { $($operands)* ..Operands::default() };
            // SAFETY: see the module.
            unsafe { resume(qp) }.request::<$transport>(SendOpcode::$opcode, operands);
        }
    )*};
}

requests! {
    send<T>() => T, SEND {};
    send_imm<T>(data: u32) => T, SEND_WITH_IMM { immediate: u32::from_be(data), };
    send_inv(key: u32) => Rc, SEND_WITH_INV { immediate: key, };
    rdma_read(rkey: u32, address: u64) => Rc, RDMA_READ { rkey, address, };
    rdma_write(rkey: u32, address: u64) => Rc, RDMA_WRITE { rkey, address, };
    rdma_write_imm(rkey: u32, address: u64, data: u32) => Rc, RDMA_WRITE_WITH_IMM { immediate: u32::from_be(data), rkey, address, };
}

unsafe extern "C" fn atomic_cmp_swp(qp: QpEx, rkey: u32, address: u64, compare: u64, swap: u64) {
    // SAFETY: see the module.
    unsafe {
        atomic(
            qp,
            SendOpcode::ATOM_CMP_AND_SWAP,
            rkey,
            address,
            swap,
            compare,
        )
    }
}

unsafe extern "C" fn atomic_fetch_add(qp: QpEx, rkey: u32, address: u64, add: u64) {
    // SAFETY: see the module.
    unsafe { atomic(qp, SendOpcode::ATOM_FETCH_AND_ADD, rkey, address, add, 0) }
}

unsafe fn atomic(
    qp: QpEx,
    opcode: SendOpcode,
    rkey: u32,
    address: u64,
    swap_or_add: u64,
    compare: u64,
) {
    let operands = Operands {
        rkey,
        address,
        ..Operands::default()
    };
    // SAFETY: see the module.
    let mut sq = unsafe {
        resume(qp).request::<Rc>(opcode, operands);
        resume(qp)
    };
    let Parts { cursor, batch, .. } = sq.parts();
    if batch.stage != Stage::Failed {
        wqe(cursor.newest()).atomic(swap_or_add, compare);
        batch.stage = Stage::AwaitsAtomicBuffer;
        sq.owner().sq.inbox.close();
    }
}

unsafe extern "C" fn set_xrc_srqn(qp: QpEx, number: u32) {
    // SAFETY: see the module.
    unsafe { resume(qp) }.set(|_, mut wqe| {
        wqe.set(0, RcWqe::XRC_SRQN, number.into());
        Ok(())
    });
}

unsafe extern "C" fn set_ud_addr(qp: QpEx, ah: *mut IbvAh, qpn: u32, qkey: u32) {
    // SAFETY: see the module.
    let (sq, ah) = unsafe { (resume(qp), Ref::<Ah>::from_c(ah)) };
    sq.set(|composer, mut wqe| {
        let ah = ah.ok_or(&Refusal::NoAddress)?;
        let qkey = composer.put_path(wqe, &ah, qkey);
        // Field by field, since inline data may already lie between them.
        wqe.set(0, UdWqe::PD, ah.pdn.into());
        wqe.set(0, UdWqe::UDPSPN, ah.path.get(UdWqe::UDPSPN));
        wqe.set(
            0,
            RcWqe::VA,
            Operands::datagram(0, 0, &ah.path, qpn, qkey).address,
        );
        Ok(())
    });
}

unsafe extern "C" fn set_sge<T: Transport>(qp: QpEx, lkey: u32, addr: u64, length: u32) {
    // SAFETY: see the module.
    let mut sq = unsafe { resume(qp) };
    let Parts {
        cursor,
        composer,
        batch,
    } = sq.parts();
    let (usual, mut wqe) = (
        batch.stage == Stage::AwaitsData && length != 0,
        wqe(cursor.newest()),
    );
    if !usual
        || composer
            .put_sge::<T>(wqe, &Sge { addr, length, lkey })
            .is_none()
    {
        return set_unusual_sge::<T>(sq, lkey, addr, length);
    }
    wqe.set(0, RcWqe::MSG_LEN, length.into());
    wqe.set(0, RcWqe::SGE_NUM, 1);
    // Only a setter that has used the extended ring must be the request's last.
    if T::DATAGRAM {
        batch.stage = Stage::HasData;
    }
}

#[inline(never)]
extern "C" fn set_unusual_sge<T: Transport>(mut sq: Parked<'_>, lkey: u32, addr: u64, length: u32) {
    set_sges::<T>(&mut sq, &[Sge { addr, length, lkey }]);
}

unsafe extern "C" fn set_sge_list<T: Transport>(qp: QpEx, count: usize, list: *const Sge) {
    // SAFETY: see the module. The count has been checked before the list is read.
    unsafe {
        let mut sq = resume(qp);
        let Parts {
            cursor,
            composer,
            batch,
        } = sq.parts();
        let mut wqe = wqe(cursor.newest());
        let mut copy = || {
            (batch.stage == Stage::AwaitsData).then_some(())?;
            composer.copy_sges::<T>(wqe, several(list, count, composer.max_sge)?)
        };
        let Some(length) = copy() else {
            return set_unusual_sge_list::<T>(sq, count, list);
        };
        wqe.set(0, RcWqe::MSG_LEN, length.into());
        wqe.set(0, RcWqe::SGE_NUM, count as u64);
        batch.stage = Stage::HasData;
    }
}

#[inline(never)]
unsafe extern "C" fn set_unusual_sge_list<T: Transport>(
    mut sq: Parked<'_>,
    count: usize,
    list: *const Sge,
) {
    if count > sq.parts().composer.max_sge as usize {
        return sq.fail_batch(Refusal::Sges(count.try_into().unwrap_or(c_int::MAX)));
    }
    // SAFETY: see the module.
    set_sges::<T>(&mut sq, unsafe { array(list, count) });
}

#[inline(always)]
fn set_sges<T: Transport>(sq: &mut Sender<'_>, sges: &[Sge]) {
    sq.set_data(|composer, wqe, atomic| {
        if atomic {
            composer.put_atomic_buffer(wqe, sges)
        } else {
            composer.put_sges::<T>(wqe, sges)
        }
    });
}

unsafe extern "C" fn set_inline_data<T: Transport>(qp: QpEx, addr: *const u8, length: usize) {
    // SAFETY: see the module. The length has been checked before the bytes are read.
    unsafe {
        let mut sq = resume(qp);
        let Parts {
            cursor,
            composer,
            batch,
        } = sq.parts();
        let mut wqe = wqe(cursor.newest());
        if !composer.is_short::<T>(length)
            || batch.stage != Stage::AwaitsData
            || wqe.current_header().opcode() == SendOpcode::RDMA_READ
        {
            return set_any_inline_data::<T>(sq, addr, length);
        }
        wqe.seal(wqe.current_header() | Header::INLINE, length as u32);
        wqe.set(0, RcWqe::SGE_NUM, (length != 0).into());
        batch.stage = Stage::HasData;
        wqe.inline_data(array(addr, length));
    }
}

#[inline(never)]
unsafe extern "C" fn set_any_inline_data<T: Transport>(
    sq: Parked<'_>,
    addr: *const u8,
    length: usize,
) {
    // SAFETY: see the module.
    unsafe { set_inline::<T>(sq, &[DataBuf { addr, length }]) }
}

unsafe extern "C" fn set_inline_data_list<T: Transport>(
    qp: QpEx,
    count: usize,
    list: *const DataBuf,
) {
    // SAFETY: see the module.
    unsafe { set_inline::<T>(resume(qp), array(list, count)) }
}

/// # Safety
///
/// The application has given `buffers` as inline data.
unsafe fn set_inline<T: Transport>(mut sq: Parked<'_>, buffers: &[DataBuf]) {
    sq.set_data(|composer, mut wqe, atomic| {
        if atomic {
            return Err(Refusal::InlineRead);
        }
        let header = wqe.current_header();
        // SAFETY: the caller's promise.
        unsafe { composer.put_inline::<T>(wqe, header.opcode(), buffers) }?;
        wqe.header(header | Header::INLINE);
        Ok(())
    });
}
