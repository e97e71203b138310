//! What the provider takes of a process's locked memory and of its count of mappings.

use super::prelude::*;
use crate::address_space::{self, Mappings, mappings_left, resident_kib};
use crate::case::{adopt, setup};
use crate::interpose::{Plan, watch};
use crate::process::with_env;

cases! {
    opening_under_mlockall_takes_little: Once | OnRequest,
    mlockall_within_the_usual_limit: Once | OnRequest,
    qps_leave_mappings_to_a_program_that_has_many: Once | OnRequest | BeyondC,
    qps_do_without_windows_that_cannot_be_mapped: OnRequest | BeyondC,
    a_hundred_thousand_qps_leave_mappings: Once | Slow | BeyondC,
}

/// Runs `body` on a device opened after `mlockall`, with and without DCA, and gives it the KiB
/// that the opening added.
fn under_mlockall(prepare: fn(), body: fn(&Rig, u64)) {
    for dca in ["0", "1"] {
        with_env(&[("HNS_DCA", dca)], || {
            Context::load_providers();
            prepare();
            address_space::lock_future_mappings();
            let before = resident_kib();
            let context = Context::open(setup().api).expect("ibv_open_device");
            let added = resident_kib().saturating_sub(before);
            body(&adopt(context), added);
        });
    }
}

/// The short message arrives inline, where the device does that.
fn carry_traffic(rig: &Rig) {
    let (a, b) = rig.pair(&QpSpec::default());
    transfer(&a, &b, 1, 8);
    transfer(&b, &a, 2, 5000);
}

fn opening_under_mlockall_takes_little() {
    under_mlockall(
        || (),
        |rig, added| {
            println!("     opening added {added} KiB");
            assert!(added <= 256, "opening added {added} KiB");
            carry_traffic(rig);
        },
    );
}

fn mlockall_within_the_usual_limit() {
    under_mlockall(
        || address_space::limit_locked_memory(8 << 20),
        |rig, _| carry_traffic(rig),
    );
}

/// Creates `count` QPs, after which the program must be able to make `spare` mappings. That must
/// still be so when every second QP has gone, which leaves holes in whatever they share.
fn qps_leave_mappings(rig: &Rig, count: usize, spare: usize) {
    let (first, second) = (rig.end(&QpSpec::default()), rig.end(&QpSpec::default()));
    let (cq, mr) = (rig.cq(64), rig.memory(End::MEMORY));
    let create = |index| {
        let qp = rig.pd.create_qp(&QpSpec::default(), &cq, &cq);
        qp.unwrap_or_else(|errno| panic!("QP {index} of {count}: {errno:?}"))
    };
    let mut others: Vec<Qp> = (2..count).map(create).collect();
    let last = End {
        qp: others.pop().unwrap(),
        send_cq: cq.clone(),
        recv_cq: cq.clone(),
        mr,
    };
    first.qp.join(&last.qp, &Path::default());
    let check = |id| {
        let _mappings = Mappings::new(spare);
        transfer(&first, &last, id, 100);
        transfer(&last, &first, id + 1, 100);
    };
    check(1);
    drop(second);
    let mut keep = false;
    others.retain(|_| {
        keep = !keep;
        keep
    });
    check(3);
}

/// Neither DCA's pool nor its lack of windows is to help.
fn open_without_dca() -> Rig {
    crate::process::forget_settings();
    open()
}

/// A window for each QP would take all that the program has left.
fn qps_leave_mappings_to_a_program_that_has_many() {
    let rig = open_without_dca();
    let _own = Mappings::new(mappings_left() - 12_000);
    qps_leave_mappings(&rig, 6_000, 10_000);
}

/// Only on a device that offers direct WQE is there a mapping to fail.
fn qps_do_without_windows_that_cannot_be_mapped() {
    let rig = open_without_dca();
    let plan = Plan {
        no_device_mappings: true,
        ..Plan::default()
    };
    let ((a, b), seen) = watch(plan, || rig.pair(&QpSpec::default()));
    assert!(
        seen.failed_one || rig.context.is_hip08(),
        "no window was tried"
    );
    transfer(&a, &b, 1, 100);
    transfer(&b, &a, 2, 100);
}

fn a_hundred_thousand_qps_leave_mappings() {
    qps_leave_mappings(&open_without_dca(), 100_000, 10_000);
}
