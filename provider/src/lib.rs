//! libhns: the libibverbs provider for HiSilicon RoCE devices.
//!
//! libibverbs finds the provider through `entry`, which also has the control verbs. Each verb of
//! the data path is in its queue's module. docs/architecture.md maps the modules.
//!
//! The modules below are in layers: each imports only from those before it.
//!
//! # Safety
//!
//! A function with a condition that it cannot check is an `unsafe fn`, and states the condition. Most
//! come down to the verbs contract: the application passes live objects and valid pointers, and uses
//! the queues of a thread domain from one thread at a time.
//!
//! # Lock order
//!
//! A thread that holds one of these locks may wait only for a later one:
//!
//! 1. The lock of a work queue, or of a CQ. The application may take these in either order, with an open
//!    `ibv_wr_*` batch or poll session, so the provider itself never waits for one while it holds the other.
//! 2. A QP's *control*, the mutex around its state and its commands to the kernel.
//! 3. The DCA pool's mutex. Its holder takes a control only by `try_lock`, and never a queue's lock.
//! 4. Every other lock, such as an arena's, a QP table's, or the one under which pollers free an SRQ's slots.
//!
//! There is one exception. Before a flush, the control's holder waits for a post that is under way. It
//! stops waiting if that post is itself waiting for the control, so the two cannot deadlock.

#![allow(unsafe_code)]

pub mod abi;
mod errno;
mod os;

mod log;
mod probes;
mod sync;

mod environment;
mod heap;
mod libibverbs;

mod memory;

mod device_state;
mod keys;
mod registry;

mod dca;
mod queue;

mod context;

mod domain;

mod ah;
mod cq;
mod mr;

mod srq;

mod qp;

mod mw;

mod entry;

#[cfg(any(test, feature = "fuzzing"))]
pub mod testing;

pub use libibverbs::{BUFFER_SIZES, PROTOTYPES, release};

/// Marks a branch that is seldom taken.
#[cold]
fn rarely() {}

#[test]
fn each_module_imports_only_from_those_before_it_and_forbids_unsafe_if_it_can() {
    let declared = include_str!("lib.rs").lines();
    let name = |line: &'static str| line.split_once("mod ")?.1.strip_suffix(';');
    let modules = Vec::from_iter(declared.filter_map(name));
    let src = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for (index, module) in modules.iter().enumerate() {
        let mut paths = vec![src.join(module), src.join(format!("{module}.rs"))];
        while let Some(path) = paths.pop() {
            let children = path.read_dir().into_iter().flatten();
            paths.extend(children.map(|child| child.unwrap().path()));
            let text = std::fs::read_to_string(&path).unwrap_or_default();
            // A leaf module's code either has `unsafe`, or names it in `forbid(unsafe_code)`.
            let mut code = text.lines().filter_map(|line| line.split("//").next());
            let is_leaf = path.is_file() && !path.with_extension("").is_dir();
            let names_unsafe = code.any(|line| line.contains("unsafe"));
            assert!(
                !is_leaf || names_unsafe,
                "{path:?} should forbid unsafe_code"
            );
            for later in &modules[index + 1..] {
                let is_imported = text.contains(&format!("crate::{later}::"));
                assert!(!is_imported, "{path:?} imports from {later}");
            }
        }
    }
}
