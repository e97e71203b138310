//! Functions that stand for a provider and do nothing, to time the calls alone. They are in a shared library,
//! since a call from a program into one costs more than a call within it.

use std::ffi::{c_int, c_void};

/// A post, a reader, or a poll that finds no completion.
#[unsafe(no_mangle)]
pub extern "C" fn hns_bench_succeed() -> c_int {
    0
}

/// An `ibv_poll_cq` that finds all that it is asked for.
#[unsafe(no_mangle)]
pub extern "C" fn hns_bench_find_all(_cq: *mut c_void, most: c_int) -> c_int {
    most
}

/// An `ibv_start_poll` that finds nothing.
#[unsafe(no_mangle)]
pub extern "C" fn hns_bench_fail() -> c_int {
    1
}
