//! Times a row's calls, on the provider and then on empty functions.

use std::ffi::{CStr, CString};
use std::hint::black_box;
use std::mem::transmute_copy;
use std::os::unix::ffi::OsStringExt;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use hns_verbs::sys::*;

#[unsafe(no_mangle)]
#[inline(never)]
fn hns_bench_measured(work: &mut dyn FnMut()) {
    work();
    // Keeps the call above from becoming a jump, so that this function has a return to see.
    black_box(());
}

#[unsafe(no_mangle)]
#[inline(never)]
fn hns_bench_finished() {
    black_box(0);
}

/// Runs `work`, and returns its result and how long it took.
pub fn time<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let start = Instant::now();
    (work(), start.elapsed())
}

/// How long `work` takes.
pub fn nanoseconds(work: impl FnOnce()) -> u64 {
    time(work).1.as_nanos() as u64
}

/// The objects that a row calls. Whoever makes this keeps them alive.
pub struct Targets {
    /// One QP for every call, or the QP of each call.
    pub qps: Vec<*mut ibv_qp>,
    pub cq: *mut ibv_cq,
    pub srq: *mut ibv_srq,
    pub cq_is_empty: bool,
}

impl Default for Targets {
    fn default() -> Self {
        Self {
            qps: Vec::new(),
            cq: null_mut(),
            srq: null_mut(),
            cq_is_empty: false,
        }
    }
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Sync for Targets {}

/// Adds up the measured parts of a round.
#[derive(Default)]
pub struct Meter {
    pub nanoseconds: u64,
    pub calls: u64,
    /// The time of the same loops on empty functions, if that is wanted.
    pub floor: Option<u64>,
}

impl Meter {
    pub fn measure(&mut self, targets: &Targets, mut work: impl FnMut(&Targets)) {
        let mut run = |targets| {
            let ((), elapsed) = time(|| {
                // The compiler would otherwise clone the function for each closure, under other names.
                hns_bench_measured(black_box(&mut || work(targets)));
                hns_bench_finished();
            });
            elapsed.as_nanos() as u64
        };
        self.nanoseconds += run(targets);
        self.calls += 1;
        if let Some(floor) = &mut self.floor {
            let mut stand_ins = StandIns::new(targets.cq_is_empty);
            let targets = Targets {
                qps: vec![(&raw mut stand_ins.qp).cast(); targets.qps.len()],
                cq: (&raw mut stand_ins.cq).cast(),
                srq: &raw mut stand_ins.srq,
                ..*targets
            };
            // The provider's code has run in earlier rounds, so these calls get a practice run too.
            *floor += [run(&targets), run(&targets)][1];
        }
    }
}

/// Objects whose operations are the [empty](hns_bench_client::empty) functions.
struct StandIns {
    context: ibv_context,
    qp: ibv_qp_ex,
    cq: ibv_cq_ex,
    srq: ibv_srq,
}

/// # Safety
///
/// `F` is an optional C function that returns an integer or nothing. The callee may ignore its arguments.
unsafe fn empty<F>(name: &CStr) -> F {
    let program = std::env::current_exe().expect("procfs");
    let library = program
        .with_file_name("libhns_bench_client.so")
        .into_os_string();
    let library = CString::new(library.into_vec()).expect("a path");
    // SAFETY: both names are C strings, the library runs no code when it is loaded, and `F` is a pointer.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_NOW);
        assert!(!handle.is_null(), "cannot load {library:?}");
        transmute_copy(&libc::dlsym(handle, name.as_ptr()))
    }
}

impl StandIns {
    fn new(cq_is_empty: bool) -> Box<Self> {
        // SAFETY: these C structures hold integers, pointers and optional functions, for which zeros are valid.
        let mut all = Box::new(unsafe { std::mem::zeroed::<Self>() });
        let Self {
            context,
            qp,
            cq,
            srq,
        } = &mut *all;
        macro_rules! install {
            ($name:expr => $($operation:expr),*) => {
                // SAFETY: each is an operation of verbs.h, which returns an integer or nothing.
                $($operation = unsafe { empty($name) };)*
            };
        }
        let ops = &mut context.ops;
        install!(c"hns_bench_succeed" => ops.post_send, ops.post_recv, ops.post_srq_recv, ops.poll_cq,
            qp.wr_start, qp.wr_send, qp.wr_rdma_write, qp.wr_atomic_fetch_add, qp.wr_set_sge, qp.wr_set_sge_list,
            qp.wr_set_inline_data, qp.wr_set_ud_addr, qp.wr_complete,
            cq.start_poll, cq.next_poll, cq.end_poll, cq.read_byte_len);
        if cq_is_empty {
            install!(c"hns_bench_fail" => cq.start_poll);
        } else {
            install!(c"hns_bench_find_all" => ops.poll_cq);
        }
        [qp.qp_base.context, cq.context, srq.context] = [&raw mut *context; 3];
        all
    }
}
