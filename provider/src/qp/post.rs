//! `ibv_post_send`.
//!
//! The common requests have routines that call nothing: one for a lone request with one buffer,
//! which needs so few registers that it saves none, one for a lone request with several, and one
//! for a list. Whatever they cannot post they hand on, with the lock, to a routine that
//! takes any request and refuses the bad ones.

mod request;

use std::ffi::c_int;

use super::Qp;
use super::compose::{Composed, Rc, Refusal, Transport, Ud, Xrc};
use super::send::{Parts, Sender};
use crate::abi::{BadRequest, QpType, SendWr};

type Bad<'a> = BadRequest<'a, SendWr>;

/// # Safety
///
/// The requests were made for a QP of this type.
pub unsafe extern "C" fn post_send(qp: &Qp, list: Option<&SendWr>, bad: Bad<'_>) -> c_int {
    // A branch that always goes one way is cheaper than a second jump through a pointer.
    // SAFETY: the caller's promise.
    unsafe {
        if qp.kind == QpType::RC {
            post::<Rc>(qp, list, bad)
        } else {
            post_other(qp, list, bad)
        }
    }
}

// The routines below have `post_send`'s condition, with `T` for the QP's type.

#[inline(never)]
unsafe extern "C" fn post_other(qp: &Qp, list: Option<&SendWr>, bad: Bad<'_>) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        if qp.kind == QpType::UD {
            post::<Ud>(qp, list, bad)
        } else {
            post_xrc(qp, list, bad)
        }
    }
}

#[inline(never)]
unsafe extern "C" fn post_xrc(qp: &Qp, list: Option<&SendWr>, bad: Bad<'_>) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { post::<Xrc>(qp, list, bad) }
}

#[inline(always)]
unsafe fn post<T: Transport>(qp: &Qp, list: Option<&SendWr>, bad: Bad<'_>) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        match list.and_then(|request| Some((request, Sender::unless_parked(qp)?))) {
            None => post_contended::<T>(qp, list, bad),
            Some((request, sq)) if request.next().is_some() => post_list::<T>(sq, request, bad),
            Some((request, sq)) if request.num_sge() != 1 => post_gathered::<T>(sq, request, bad),
            Some((request, sq)) => post_lone::<T, false>(sq, request, bad),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn post_gathered<T: Transport>(
    sq: Sender<'_>,
    request: &SendWr,
    bad: Bad<'_>,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { post_lone::<T, true>(sq, request, bad) }
}

#[inline(always)]
unsafe fn post_lone<T: Transport, const GATHERED: bool>(
    mut sq: Sender<'_>,
    request: &SendWr,
    bad: Bad<'_>,
) -> c_int {
    let Parts {
        cursor, composer, ..
    } = sq.parts();
    // SAFETY: the caller's promise.
    unsafe {
        let written = cursor.free_run().and_then(|run| {
            if GATHERED {
                composer.write_gathered::<T>(&run, request)
            } else {
                composer.write_single::<T>(&run, request)
            }?;
            Some(run.take())
        });
        let Some(head) = written else {
            return post_rest::<T>(sq, Some(request), bad, 0);
        };
        sq.ring_doorbell(head, |_| true);
    }
    sq.leave()
}

#[inline(never)]
unsafe extern "C" fn post_list<T: Transport>(
    mut sq: Sender<'_>,
    mut request: &SendWr,
    bad: Bad<'_>,
) -> c_int {
    let Parts {
        cursor, composer, ..
    } = sq.parts();
    let Some(mut run) = cursor.free_run() else {
        // SAFETY: the caller's promise.
        return unsafe { post_rest::<T>(sq, Some(request), bad, 0) };
    };
    let fresh = loop {
        // SAFETY: the caller's promise.
        if unsafe { composer.write_single::<T>(&run, request) }.is_none() {
            break run.leave();
        }
        let Some(next) = request.next() else {
            let head = run.take();
            sq.ring_doorbell(head, |_| false);
            return sq.leave();
        };
        request = next;
        match run.step() {
            Ok(on) => run = on,
            Err(fresh) => break fresh,
        }
    };
    // SAFETY: the caller's promise.
    unsafe { post_rest::<T>(sq, Some(request), bad, fresh) }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn post_contended<T: Transport>(
    qp: &Qp,
    list: Option<&SendWr>,
    bad: Bad<'_>,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        match qp.interrupt_own_batch() {
            Some((mut sq, outcome)) => {
                let status = post_any::<T>(&mut sq, list, bad, 0);
                sq.reopen_batch(outcome);
                status
            }
            None => post_rest::<T>(Sender::wait(qp), list, bad, 0),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn post_rest<T: Transport>(
    mut sq: Sender<'_>,
    list: Option<&SendWr>,
    bad: Bad<'_>,
    fresh: u64,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { post_any::<T>(&mut sq, list, bad, fresh) }
}

/// Posts `list` after `fresh` requests that have been written but not yet published.
#[inline(always)]
unsafe fn post_any<T: Transport>(
    sq: &mut Sender<'_>,
    mut list: Option<&SendWr>,
    bad: Bad<'_>,
    mut fresh: u64,
) -> c_int {
    let mut status = 0;
    while let Some(request) = list {
        // SAFETY: the caller's promise.
        if let Err(refusal) = unsafe { append::<T>(sq, request) } {
            status = sq.refuse(request.wr_id, refusal).0;
            bad.into_iter().for_each(|bad| _ = bad.write(request));
            break;
        }
        (list, fresh) = (request.next(), fresh + 1);
    }
    sq.publish(fresh);
    status
}

#[inline(always)]
unsafe fn append<T: Transport>(sq: &mut Sender<'_>, request: &SendWr) -> Composed {
    let Parts {
        cursor, composer, ..
    } = sq.parts();
    let (run, composer) = match cursor.free_run() {
        Some(run) => (run, composer),
        None => {
            sq.get_ready()?;
            // A request that is wrong in itself is not told to try again later.
            request
                .sges(sq.owner().granted.max_send_sge)
                .ok_or(Refusal::Sges(request.num_sge()))?;
            let (run, composer, _) = sq.open_run()?;
            (run, composer)
        }
    };
    // SAFETY: the caller's promise.
    unsafe { composer.write_any::<T>(run, request) }
}
