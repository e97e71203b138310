//! Doorbells are faults, and yet a program's own use of SIGSEGV works.

use std::os::unix::process::ExitStatusExt;
use std::thread;

use hns_test_support::Output;
use hns_verbs::QpSpec;
use nix::libc::{PROT_NONE, PROT_READ, SIGSEGV};
use nix::sys::signal::{SigHandler, SigSet, Signal, raise};

use crate::inside::{counts, hip09, rerun, rig, under, write_across};
use crate::raw::{self, HANDLED};

const SURVIVED: &str = "the doorbell was rung";

/// Does `before`, opens the device, does `after`, rings a doorbell, and then does `last`.
fn around_a_doorbell(before: fn(), after: fn(), last: fn()) -> Option<Output> {
    let output = rerun(&hip09(), &[], || {
        before();
        let (a, b) = rig().pair(&QpSpec::default());
        after();
        write_across(&a, &b, 1);
        println!("{SURVIVED}");
        last();
    })?;
    assert!(output.stdout.contains(SURVIVED), "{output}");
    Some(output)
}

fn handle() {
    let handler = SigHandler::Handler(raw::exit_on_signal);
    raw::on_fault(handler);
    assert_eq!(raw::on_fault(handler), handler);
}

fn leave_unhandled() {
    raw::on_fault(SigHandler::SigDfl);
}

#[test]
fn a_handler_from_before_the_device_gets_only_real_faults() {
    if let Some(output) = around_a_doorbell(handle, || (), || raw::crash(PROT_NONE)) {
        assert_eq!(output.status.code(), Some(HANDLED), "{output}");
    }
}

#[test]
fn a_handler_from_after_the_device_gets_only_real_faults() {
    if let Some(output) = around_a_doorbell(|| (), handle, || raw::crash(PROT_READ)) {
        assert_eq!(output.status.code(), Some(HANDLED), "{output}");
    }
}

#[test]
fn an_unhandled_fault_kills() {
    if let Some(output) = around_a_doorbell(|| (), leave_unhandled, || raw::crash(PROT_READ)) {
        assert_eq!(output.status.signal(), Some(SIGSEGV), "{output}");
    }
}

#[test]
fn an_unhandled_signal_that_was_sent_kills() {
    if let Some(output) =
        around_a_doorbell(leave_unhandled, || (), || raise(Signal::SIGSEGV).unwrap())
    {
        assert_eq!(output.status.signal(), Some(SIGSEGV), "{output}");
    }
}

#[test]
fn threads_with_every_signal_blocked_lose_no_doorbell() {
    const THREADS: u64 = 4;
    const WRITES: u64 = 100;
    under(&hip09(), || {
        let rig = rig();
        thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| {
                    SigSet::all().thread_block().unwrap();
                    let (a, b) = rig.pair(&QpSpec::default());
                    (0..WRITES).for_each(|seed| write_across(&a, &b, seed));
                });
            }
        });
        // Each of these was a direct WQE, whose stores travel together.
        assert_eq!(counts()["doorbells"], THREADS * WRITES);
    });
}
