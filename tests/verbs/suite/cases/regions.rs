//! Registration, re-registration and memory windows.

use std::os::fd::AsRawFd;

use super::prelude::*;
use crate::interpose::{Call, Plan, watch};

cases! {
    impossible_registrations_are_refused: Once,
    empty_or_null_range_sets_errno: Once | CDefect,
    optional_flags_are_accepted: Once,
    dmabuf_is_left_to_the_kernel_to_refuse: Once,
    reregistration_changes_the_rights: Once,
    reregistration_changes_the_domain: Once,
    reregistration_changes_the_memory: Once,
    send_with_invalidate_names_the_key,
    ordinary_key_cannot_be_invalidated,
    window_opens_a_part_of_a_region,
    window_has_rights_of_its_own,
    rebinding_retires_the_old_key,
    window_needs_a_region_that_allows_it,
    type_2_window_serves_one_qp_until_invalidated,
    type_2_window_needs_bytes_and_is_invalidated_only_through_its_qp,
    binding_opens_the_window_that_it_names: Once | BeyondC,
    zero_based_window_is_refused: Once | BeyondC,
    zero_based_region_is_reached_by_offsets: Once | CDefect,
}

/// WRITEs eight bytes to `at` over a new connection, and says how that ended.
fn write_to(rig: &Rig, at: Remote) -> Status {
    try_op(rig, Op::Write(at))
}

fn try_op(rig: &Rig, op: Op) -> Status {
    let (a, _b) = rig.pair(&QpSpec::default());
    a.mr.fill(0, 8, 1);
    a.post_op(1, op, 8);
    a.send_cq.next().status
}

fn impossible_registrations_are_refused() {
    let pd = open().pd;
    let buffer = Buffer::new(3 * page_size());
    let start = buffer.raw().addr();
    for without_local_write in [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC] {
        assert_eq!(
            pd.try_register(start, 100, without_local_write),
            Err(Errno::EINVAL)
        );
    }
    buffer.slice(page_size(), page_size()).forbid();
    for len in [buffer.size(), usize::MAX - 4096] {
        let errno = pd.try_register(start, len, Access::ALL).unwrap_err();
        assert!(errno.0 > 0, "{errno:?}");
    }
    pd.try_register(start, page_size(), Access::ALL).unwrap();
}

fn empty_or_null_range_sets_errno() {
    let (pd, buffer) = (open().pd, Buffer::new(4096));
    assert_eq!(
        pd.try_register(buffer.raw().addr(), 0, Access::ALL),
        Err(Errno::EINVAL)
    );
    assert_eq!(pd.try_register(0, 4096, Access::ALL), Err(Errno::EINVAL));
}

fn optional_flags_are_accepted() {
    let rig = open();
    let region = rig.memory_with(4096, Access::ALL | Access::RELAXED_ORDERING);
    assert_eq!(write_to(&rig, region.at(0)), Status::SUCCESS);
    region.assert_holds_only(0, &pattern(1, 8));
}

/// Only our module takes dma-bufs, and it knows that this file is none.
fn dmabuf_is_left_to_the_kernel_to_refuse() {
    let (rig, file, view) = (open(), tempfile::tempfile().unwrap(), Buffer::new(4096));
    let ours = rig.context.provider() == Provider::Rust;
    let on_our_module = std::env::var_os("HNS_SIM_DIR").is_none()
        && std::path::Path::new("/sys/module/hns_roce_rs").exists();
    let expected = match ours && on_our_module {
        true => Errno::EINVAL,
        false => Errno::EOPNOTSUPP,
    };
    let parent = ours.then(|| under_a_thread_domain(&rig).pd);
    for pd in parent.iter().chain([&rig.pd]) {
        let (outcome, seen) = watch(Plan::default(), || {
            pd.register_dmabuf(file.as_raw_fd(), (0, 4096), 0, Access::ALL, &view)
                .map(Result::err)
        });
        // rdma-core 33 has no such verb.
        let Some(errno) = outcome else { return };
        assert_eq!(errno, Some(expected));
        // For a provider without the verb libibverbs says EOPNOTSUPP too, but asks no kernel.
        assert_eq!(seen.count(Call::Command), u64::from(ours));
        assert!(!ours || seen.blocks == 0, "{seen:?}");
    }
}

fn reregistration_changes_the_rights() {
    let rig = open();
    let mut region = rig.memory(4096);
    region
        .reregister(None, None, Some(Access::ALL.without(Access::REMOTE_WRITE)))
        .unwrap();
    assert_eq!(write_to(&rig, region.at(0)), Status::REM_ACCESS_ERR);
    assert_eq!(try_op(&rig, Op::Read(region.at(0))), Status::SUCCESS);
    region.assert_untouched();
    region.reregister(None, None, Some(Access::ALL)).unwrap();
    assert_eq!(write_to(&rig, region.at(4088)), Status::SUCCESS);
    region.assert_holds_only(4088, &pattern(1, 8));
}

fn reregistration_changes_the_domain() {
    let rig = open();
    let other = Rig::new(rig.context.clone());
    let mut region = rig.memory(4096);
    region.reregister(Some(&other.pd), None, None).unwrap();
    assert_eq!(write_to(&rig, region.at(0)), Status::REM_ACCESS_ERR);
    assert_eq!(write_to(&other, region.at(16)), Status::SUCCESS);
    region.assert_holds_only(16, &pattern(1, 8));
    assert_eq!(other.pd.refused_destroy(), Errno::EBUSY);
}

/// Both ranges need one hop: the stock driver keeps the old count.
fn reregistration_changes_the_memory() {
    let rig = open();
    let (old, new) = (Buffer::new(7 * page_size()), Buffer::new(11 * page_size()));
    let mut region = rig.pd.register(&old, Access::ALL).unwrap();
    let old_address = region.at(0).addr;
    region
        .reregister(None, Some(&new), Some(Access::ALL))
        .unwrap();
    let across_pages = 10 * page_size() - 3;
    assert_eq!(write_to(&rig, region.at(across_pages)), Status::SUCCESS);
    new.assert_holds_only(across_pages, &pattern(1, 8));
    let stale = Remote {
        addr: old_address,
        ..region.at(0)
    };
    assert_eq!(write_to(&rig, stale), Status::REM_ACCESS_ERR);
    old.assert_untouched();
}

fn send_with_invalidate(rig: &Rig, rkey: u32) -> (End, End) {
    let (a, b) = rig.pair(&QpSpec::default());
    post_receives(&b, [1]);
    a.qp.post(&[Wr::new(1, Op::SendInv(rkey), send(&a, 1).sges)])
        .unwrap();
    (a, b)
}

fn send_with_invalidate_names_the_key() {
    let rig = open_for(Feature::Windows);
    let window = rig.pd.alloc_type_2_mw().unwrap();
    let (a, b) = send_with_invalidate(&rig, window.rkey());
    assert_eq!(a.send_cq.succeeds(1).opcode, Opcode::SEND);
    let wc = b.recv_cq.succeeds(1);
    assert_eq!(
        (wc.opcode, wc.flags, wc.immediate),
        (Opcode::RECV, WcFlags::WITH_INV, window.rkey())
    );
    assert_arrived(&b.mr, 1);
}

fn ordinary_key_cannot_be_invalidated() {
    let rig = open();
    let region = rig.memory(4096);
    let (a, _b) = send_with_invalidate(&rig, region.at(0).rkey);
    a.send_cq.ends(1, Status::REM_ACCESS_ERR);
    assert_eq!(write_to(&rig, region.at(0)), Status::SUCCESS);
}

struct Window {
    window: Mw,
    region: Mr,
    owner: End,
    _peer: End,
    rig: Rig,
}

impl Window {
    fn new(region_rights: Access) -> Self {
        let rig = open_for(Feature::Windows);
        let (owner, _peer) = rig.pair(&QpSpec::default());
        let region = rig.memory_with(3 * 4096, region_rights);
        Self {
            window: rig.pd.alloc_mw().unwrap(),
            region,
            owner,
            _peer,
            rig,
        }
    }

    /// Over a region that gives the peer nothing by itself.
    fn bindable() -> Self {
        Self::new(Access::LOCAL_WRITE | Access::MW_BIND)
    }

    fn bind(&self, range: std::ops::Range<usize>, access: Access) -> Remote {
        let start = self
            .window
            .bind(&self.owner.qp, 7, &self.region, range, access)
            .unwrap();
        assert_eq!(self.owner.send_cq.succeeds(7).opcode, Opcode::BIND_MW);
        start
    }
}

fn window_opens_a_part_of_a_region() {
    let w = Window::bindable();
    let Remote { addr: start, rkey } = w.bind(4000..5000, Access::REMOTE_WRITE);
    for addr in [start - 1, start + 993] {
        assert_eq!(
            write_to(&w.rig, Remote { addr, rkey }),
            Status::REM_ACCESS_ERR
        );
    }
    assert_eq!(write_to(&w.rig, w.region.at(4000)), Status::REM_ACCESS_ERR);
    let addr = start + 992;
    assert_eq!(write_to(&w.rig, Remote { addr, rkey }), Status::SUCCESS);
    w.region.assert_holds_only(4992, &pattern(1, 8));
}

fn window_has_rights_of_its_own() {
    let w = Window::bindable();
    let at = w.bind(0..4096, Access::REMOTE_READ);
    assert_eq!(try_op(&w.rig, Op::Read(at)), Status::SUCCESS);
    assert_eq!(write_to(&w.rig, at), Status::REM_ACCESS_ERR);
    assert_eq!(try_op(&w.rig, Op::FetchAdd(at, 1)), Status::REM_ACCESS_ERR);
    w.region.assert_untouched();
}

fn rebinding_retires_the_old_key() {
    let w = Window::bindable();
    let old = w.bind(0..4096, Access::REMOTE_WRITE);
    let new = w.bind(0..4096, Access::REMOTE_WRITE);
    assert_eq!(write_to(&w.rig, old), Status::REM_ACCESS_ERR);
    w.region.assert_untouched();
    assert_eq!(write_to(&w.rig, new), Status::SUCCESS);
    drop(w.window);
    assert_eq!(write_to(&w.rig, new), Status::REM_ACCESS_ERR);
}

fn window_needs_a_region_that_allows_it() {
    let w = Window::new(Access::LOCAL_WRITE);
    match w
        .window
        .bind(&w.owner.qp, 7, &w.region, 0..4096, Access::REMOTE_WRITE)
    {
        Ok(at) => {
            w.owner.send_cq.ends(7, Status::MW_BIND_ERR);
            assert_eq!(write_to(&w.rig, at), Status::REM_ACCESS_ERR);
        }
        Err(errno) => assert!(errno.0 > 0, "{errno:?}"),
    }
    w.region.assert_untouched();
}

fn type_2_window_serves_one_qp_until_invalidated() {
    let rig = open_for(Feature::Windows);
    let (peer, owner) = rig.pair(&QpSpec::default());
    let region = rig.memory_with(4096, Access::LOCAL_WRITE | Access::MW_BIND);
    let window = rig.pd.alloc_type_2_mw().unwrap();
    let rights = Access::REMOTE_WRITE | Access::LOCAL_WRITE;
    let at = window.bind(&owner.qp, 7, &region, 0..4096, rights).unwrap();
    assert_eq!(owner.send_cq.succeeds(7).opcode, Opcode::BIND_MW);
    assert_eq!(write_to(&rig, at), Status::REM_ACCESS_ERR);
    region.assert_untouched();

    let request = |op, seed| {
        peer.mr.fill(0, 8, seed);
        peer.post_op(1, op, 8);
        peer.send_cq.next().status
    };
    assert_eq!(request(Op::Write(at), 1), Status::SUCCESS);
    post_receives(&owner, [1]);
    assert_eq!(request(Op::SendInv(at.rkey), 2), Status::SUCCESS);
    assert_eq!(request(Op::Write(at), 3), Status::REM_ACCESS_ERR);
    region.assert_holds_only(0, &pattern(1, 8));
}

fn type_2_window_needs_bytes_and_is_invalidated_only_through_its_qp() {
    let rig = open_for(Feature::Windows);
    let [(peer, owner), (stranger, other)] = [(); 2].map(|()| rig.pair(&QpSpec::default()));
    let region = rig.memory_with(4096, Access::LOCAL_WRITE | Access::MW_BIND);
    let [window, empty] = [(); 2].map(|()| rig.pd.alloc_type_2_mw().unwrap());
    let rights = Access::REMOTE_WRITE | Access::LOCAL_WRITE;
    let at = window.bind(&owner.qp, 7, &region, 0..4096, rights).unwrap();
    owner.send_cq.succeeds(7);
    post_receives(&other, [1]);
    stranger.post_op(1, Op::SendInv(at.rkey), 8);
    assert_ne!(other.recv_cq.next().status, Status::SUCCESS);
    peer.post_op(2, Op::Write(at), 8);
    peer.send_cq.succeeds(2);

    empty.bind(&owner.qp, 8, &region, 0..0, rights).unwrap();
    owner.send_cq.ends(8, Status::MW_BIND_ERR);
}

fn binding_opens_the_window_that_it_names() {
    let rig = open_for(Feature::Windows);
    let region = rig.memory_with(4096, Access::LOCAL_WRITE | Access::MW_BIND);
    let [named, other] = [(); 2].map(|()| rig.pd.alloc_type_2_mw().unwrap());
    let (peer, owner) = rig.pair(&QpSpec::default());
    let others_key = other.rkey() ^ 1;
    let bound = named.bind_with_key(
        &owner.qp,
        7,
        &region,
        0..4096,
        Access::REMOTE_WRITE,
        others_key,
    );
    let addr = bound.unwrap().addr;
    owner.send_cq.succeeds(7);
    let own_key = named.rkey() & !0xff | others_key & 0xff;
    for (rkey, status) in [
        (own_key, Status::SUCCESS),
        (others_key, Status::REM_ACCESS_ERR),
    ] {
        let wr = Wr::new(1, Op::Write(Remote { addr, rkey }), [peer.mr.sge(0, 8)]);
        peer.qp.post(&[wr]).unwrap();
        peer.send_cq.ends(1, status);
    }
}

fn zero_based_window_is_refused() {
    let (w, access) = (
        Window::bindable(),
        Access::REMOTE_WRITE | Access::ZERO_BASED,
    );
    let bound = w.window.bind(&w.owner.qp, 7, &w.region, 0..4096, access);
    assert_eq!(bound.err(), Some(Errno::EINVAL));
}

fn zero_based_region_is_reached_by_offsets() {
    let (rig, access) = (open(), Access::ALL | Access::ZERO_BASED);
    let reaches = |region: &Mr| {
        let by_offset = Remote {
            addr: 100,
            ..region.at(0)
        };
        assert_eq!(write_to(&rig, region.at(0)), Status::REM_ACCESS_ERR);
        assert_eq!(write_to(&rig, by_offset), Status::SUCCESS);
        region.assert_holds_only(100, &pattern(1, 8));
    };
    let mut region = rig.memory_with(4096, access);
    reaches(&region);
    // An older ib_core takes no iova of 0 in a re-registration.
    if !linux_is_before([5, 11]) {
        region
            .reregister(None, Some(&Buffer::new(4096)), None)
            .unwrap();
        reaches(&region);
    }
    assert_eq!(
        region.reregister(None, None, Some(Access::ALL)),
        Err(Errno::EINVAL)
    );
    let within_a_page = Buffer::new(4096).slice(8, 100);
    assert_eq!(
        rig.pd.register(&within_a_page, access).err(),
        Some(Errno::EINVAL)
    );
}
