//! `ibv_post_send`. It takes the lock, `post_ud_or_xrc` picks the transport unless that is RC, and
//! `dispatch` picks one of the first three rows. Each row passes the lock on in a tail call. A *plain*
//! request is a send, a write or a read, with or without an immediate.
//!
//! | Request | Function | Falls back to |
//! |---|---|---|
//! | one plain request with one SGE, which may be short inline data | `post_single_sge` | `post_long_inline`, `extend_run_and_retry` |
//! | one plain request with several SGEs, not inline | `post_multi_sge` | `post_list_generic` |
//! | a list of those in the first row | `post_list_single_sge` | `post_list_generic` |
//! | one with inline data too long for the WQE | `post_long_inline` | `extend_run_and_retry` |
//! | one SGE, with another opcode or no free run | `extend_run_and_retry`, `post_single_sge_generic` | `post_list_generic` |
//! | any, also a bad one | `post_list_generic` | |
//! | any, if the lock is taken, a batch is open or a tracer is attached | `post_contended` | |
//!
//! The first three call nothing, and `post_single_sge` needs so few registers that it saves none.
//!
//! # Safety
//!
//! Each `unsafe fn` here requires that its requests were made for the QP's type, and that `T` is that type.

mod request;

use std::ffi::c_int;

use request::Unwritten;

use super::Qp;
use super::post_error::{PostError, PostResult};
use super::send_queue::{Sender, SqParts, wqe};
use super::wqe_writer::{Rc, SqFlags, Transport, Ud, WqeWriter, Xrc};
use crate::abi::{BadRequest, QpType, SendWr};
use crate::probes::is_traced;
use crate::queue::FreeRun;

type Bad<'a> = BadRequest<'a, SendWr>;

/// # Safety
///
/// The requests were made for `qp`'s type: on a UD QP, each send has `wr.ud.ah` set.
pub unsafe extern "C" fn post_send(qp: &Qp, list: Option<&SendWr>, bad: Bad<'_>) -> c_int {
    let untraced = list.filter(|_| !is_traced!(post_send));
    let Some((request, sq)) = untraced.and_then(|request| Some((request, Sender::try_lock(qp)?)))
    else {
        // SAFETY: the requests were made for `qp`'s type, as required, and this thread holds no `Sender`.
        return unsafe { post_contended(qp, list, bad) };
    };
    // A branch that always goes one way is cheaper than a second jump through a pointer.
    // SAFETY: the requests were made for `qp`'s type, which is RC if it has neither flag.
    unsafe {
        if sq.flags().intersects(SqFlags::DATAGRAM | SqFlags::XRC) {
            post_ud_or_xrc(sq, request, bad)
        } else {
            dispatch::<Rc>(sq, request, bad)
        }
    }
}

/// Safety: the QP's type is UD or XRC.
#[inline(never)]
unsafe extern "C" fn post_ud_or_xrc(sq: Sender<'_>, request: &SendWr, bad: Bad<'_>) -> c_int {
    // SAFETY: the requests were made for the QP's type, which is UD with this flag and otherwise XRC.
    unsafe {
        if sq.flags().contains(SqFlags::DATAGRAM) {
            dispatch::<Ud>(sq, request, bad)
        } else {
            post_xrc(sq, request, bad)
        }
    }
}

/// Safety: the QP's type is XRC.
#[inline(never)]
unsafe extern "C" fn post_xrc(sq: Sender<'_>, request: &SendWr, bad: Bad<'_>) -> c_int {
    // SAFETY: the requests were made for this XRC QP, as this function requires.
    unsafe { dispatch::<Xrc>(sq, request, bad) }
}

#[inline(always)]
unsafe fn dispatch<T: Transport>(sq: Sender<'_>, request: &SendWr, bad: Bad<'_>) -> c_int {
    // SAFETY: the requests were made for this QP of type `T`, as this function requires.
    unsafe {
        if request.next().is_some() {
            post_list_single_sge::<T>(sq, request, bad)
        } else if request.num_sge() != 1 {
            post_multi_sge::<T>(sq, request, bad)
        } else {
            post_single_sge::<T>(sq, request, bad)
        }
    }
}

#[inline(never)]
unsafe extern "C" fn post_multi_sge<T: Transport>(
    sq: Sender<'_>,
    request: &SendWr,
    bad: Bad<'_>,
) -> c_int {
    // SAFETY: `request` was made for this QP of type `T`, as this function requires.
    unsafe {
        write_and_ring(
            sq,
            |writer, run| {
                writer
                    .write_multi_sge::<T>(run, request)
                    .ok_or(Unwritten::All)
            },
            |sq, _| post_list_generic::<T>(sq, Some(request), bad, 0),
        )
    }
}

/// Has `write` fill the free run's first slot, and publishes the request. If there is no slot, or `write`
/// does not finish the WQE, `otherwise` takes over the queue.
#[inline(always)]
fn write_and_ring<'a>(
    mut sq: Sender<'a>,
    write: impl FnOnce(&mut WqeWriter<'_>, &FreeRun<'_>) -> Result<(), Unwritten>,
    otherwise: impl FnOnce(Sender<'a>, Unwritten) -> c_int,
) -> c_int {
    let SqParts {
        cursor,
        mut writer,
        publisher,
    } = sq.parts();
    let written = cursor.free_run().ok_or(Unwritten::All).and_then(|run| {
        write(&mut writer, &run)?;
        Ok((wqe(run.entry()), run.take_first()))
    });
    match written {
        Ok((wqe, head)) if publisher.ring_doorbell(writer.template, head, Some(wqe)) => 0,
        Ok(_) => sq.sync_and_return(),
        Err(unwritten) => otherwise(sq, unwritten),
    }
}

#[inline(always)]
unsafe fn post_single_sge<T: Transport>(sq: Sender<'_>, request: &SendWr, bad: Bad<'_>) -> c_int {
    // SAFETY: `request` was made for this QP of type `T`, as this function requires. `post_long_inline` is
    // called only after `Unwritten::InlineData`, with the head unmoved.
    unsafe {
        write_and_ring(
            sq,
            #[inline(always)]
            |writer, run| writer.write_single_sge::<T>(run, request),
            #[inline(always)]
            |sq, unwritten| match unwritten {
                Unwritten::All => extend_run_and_retry::<T>(sq, request, bad),
                Unwritten::InlineData => post_long_inline::<T>(sq, request, bad),
            },
        )
    }
}

/// Finishes a single request whose inline data is too long for the WQE.
/// Safety: `write_single_sge` has just returned [`Unwritten::InlineData`] for `request`, in the head's slot.
#[inline(never)]
unsafe extern "C" fn post_long_inline<T: Transport>(
    sq: Sender<'_>,
    request: &SendWr,
    bad: Bad<'_>,
) -> c_int {
    // SAFETY: the run starts at the head, where `write_single_sge` has left `request`, made for type `T`.
    unsafe {
        write_and_ring(
            sq,
            |writer, run| {
                writer
                    .finish_long_inline::<T>(wqe(run.entry()), request)
                    .ok_or(Unwritten::All)
            },
            |sq, _| extend_run_and_retry::<T>(sq, request, bad),
        )
    }
}

/// Adds to the free run any slots that completions have freed. A queue that is kept full posts this way.
#[inline(never)]
unsafe extern "C" fn extend_run_and_retry<T: Transport>(
    mut sq: Sender<'_>,
    request: &SendWr,
    bad: Bad<'_>,
) -> c_int {
    // SAFETY: `request` was made for this QP of type `T`, as this function requires.
    unsafe {
        match sq.cursor().extend_run() {
            Some(_) => post_single_sge_generic::<T>(sq, request, bad),
            None => post_list_generic::<T>(sq, Some(request), bad, 0),
        }
    }
}

/// Posts a single request with one SGE, of any opcode.
#[inline(never)]
unsafe extern "C" fn post_single_sge_generic<T: Transport>(
    sq: Sender<'_>,
    request: &SendWr,
    bad: Bad<'_>,
) -> c_int {
    // SAFETY: `request` was made for this QP of type `T`, as this function requires. `sges` is its one SGE.
    unsafe {
        write_and_ring(
            sq,
            |writer, run| {
                let sges = std::slice::from_ref(request.only_sge().ok_or(Unwritten::All)?);
                writer
                    .write_generic::<T>(run, request, sges)
                    .or(Err(Unwritten::All))
            },
            |sq, _| post_list_generic::<T>(sq, Some(request), bad, 0),
        )
    }
}

#[inline(never)]
unsafe extern "C" fn post_list_single_sge<T: Transport>(
    mut sq: Sender<'_>,
    mut request: &SendWr,
    bad: Bad<'_>,
) -> c_int {
    let SqParts {
        cursor,
        mut writer,
        publisher,
    } = sq.parts();
    let Some(mut run) = cursor.free_run() else {
        // SAFETY: the requests were made for this QP of type `T`, as this function requires.
        return unsafe { post_list_generic::<T>(sq, Some(request), bad, 0) };
    };
    let nreq = loop {
        // SAFETY: `request` is one of the list, which was made for this QP of type `T`.
        if unsafe { writer.write_single_sge::<T>(&run, request) }.is_err() {
            break run.advance_head();
        }
        let Some(next) = request.next() else {
            return match publisher.ring_doorbell(writer.template, run.take(), None) {
                true => 0,
                false => sq.sync_and_return(),
            };
        };
        request = next;
        match run.step() {
            Ok(next_slot) => run = next_slot,
            Err(nreq) => break nreq,
        }
    };
    // SAFETY: `request` starts the rest of the list, which was made for this QP of type `T`.
    unsafe { post_list_generic::<T>(sq, Some(request), bad, nreq) }
}

/// Waits for the lock, or interrupts the caller's own batch. Safety: the caller holds no `Sender` for the queue.
#[cold]
#[inline(never)]
unsafe extern "C" fn post_contended(qp: &Qp, list: Option<&SendWr>, bad: Bad<'_>) -> c_int {
    // SAFETY: the caller holds no `Sender`, and a thread domain allows one posting call at a time.
    let (mut sq, interrupted) = match unsafe { qp.interrupt_own_batch() } {
        Some((sq, outcome)) => (sq, Some(outcome)),
        None => (Sender::lock(qp), None),
    };
    // SAFETY: the requests were made for `qp`'s type, and each arm passes that type.
    let status = unsafe {
        match qp.kind {
            QpType::RC => append_and_publish::<Rc>(&mut sq, list, bad, 0),
            QpType::UD => append_and_publish::<Ud>(&mut sq, list, bad, 0),
            _ => append_and_publish::<Xrc>(&mut sq, list, bad, 0),
        }
    };
    if let Some(outcome) = interrupted {
        sq.open_batch(outcome);
    }
    status
}

#[inline(never)]
unsafe extern "C" fn post_list_generic<T: Transport>(
    mut sq: Sender<'_>,
    list: Option<&SendWr>,
    bad: Bad<'_>,
    nreq: u64,
) -> c_int {
    // SAFETY: the requests were made for this QP of type `T`, as this function requires.
    unsafe { append_and_publish::<T>(&mut sq, list, bad, nreq) }
}

/// Posts `list` after `nreq` requests that have been written but not yet published.
#[inline(always)]
unsafe fn append_and_publish<T: Transport>(
    sq: &mut Sender<'_>,
    mut list: Option<&SendWr>,
    bad: Bad<'_>,
    mut nreq: u64,
) -> c_int {
    let mut status = 0;
    while let Some(request) = list {
        // SAFETY: `request` is one of the list, which was made for this QP of type `T`.
        if let Err(error) = unsafe { append::<T>(sq, request, nreq == 0) } {
            status = sq.refuse(request.wr_id, error).0;
            bad.into_iter().for_each(|bad| _ = bad.write(request));
            break;
        }
        (list, nreq) = (request.next(), nreq + 1);
    }
    sq.publish(nreq);
    status
}

#[inline(always)]
unsafe fn append<T: Transport>(
    sq: &mut Sender<'_>,
    request: &SendWr,
    is_first: bool,
) -> PostResult {
    let sges = request.sges(sq.parts().writer.ext.max_sge);
    let sges = sges.ok_or(PostError::Sges(request.num_sge()));
    let SqParts { cursor, writer, .. } = sq.parts();
    let (run, mut writer) = match cursor.extend_run() {
        Some(run) => (run, writer),
        None => {
            sq.get_ready(is_first)?;
            // Checked before `open_run`, so that too many SGEs on a full queue give EINVAL and not ENOMEM.
            sges?;
            sq.open_run()?
        }
    };
    // SAFETY: `request` was made for this QP of type `T`. `sges` are its own, and at most `max_sge`.
    unsafe { writer.write_generic::<T>(&run, request, sges?) }?;
    run.take();
    Ok(())
}
