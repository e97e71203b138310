//! The reset page, as a provider finds it.

use hns_kernel_abi::hns::ResetState;
use hns_test_support::Sim;

use crate::inside::{control, hip09, under};
use crate::raw::{ResetPage, open_context};

fn map() -> ResetPage {
    let (file, reply) = open_context();
    ResetPage::map(file, reply.reset_mmap_key)
}

fn changes_for_open_contexts_alone(sim: &Sim, changed: ResetState) {
    under(sim, || {
        for line in ["resetting", "fatal"] {
            let page = map();
            assert_eq!(page.read(), ResetState::READY);
            assert_eq!(control(line), "ok");
            assert_eq!((page.read(), map().read()), (changed, ResetState::READY));
        }
    });
}

#[test]
fn a_reset_changes_the_pages_of_the_contexts_that_are_open() {
    changes_for_open_contexts_alone(&hip09(), ResetState::STOPPED);
}

#[test]
fn on_openeuler_they_then_read_as_zeros() {
    changes_for_open_contexts_alone(&hip09().enable("openeuler-dca"), ResetState::REVOKED);
}

#[test]
fn a_process_cannot_make_it_writable() {
    under(&hip09(), || {
        assert_eq!(map().make_writable(), Err(nix::errno::Errno::EACCES));
    });
}

#[test]
fn mainline_linux_has_none() {
    under(&hip09().disable("reset-page"), || {
        assert_eq!(open_context().1.reset_mmap_key, 0);
    });
}
