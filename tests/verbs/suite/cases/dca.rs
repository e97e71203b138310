//! DCA as a program sees it: through its traffic, the counters and its calls to the kernel.

pub mod commands;
pub mod environment;
mod fixtures;
pub mod fork;
pub mod neighbours;
pub mod pool;
pub mod quiet_time;
pub mod random;
pub mod reset;
pub mod resources;
pub mod rings;
pub mod signals;
pub mod turns;
pub mod workloads;

use std::fs;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use hns_kernel_abi::registry::{self, Listed, Root};
use hns_verbs::simulator::Control;

use super::prelude::*;
use crate::case::{adopt, setup};

/// The size of the ring of a [`dca_sender`]: whole pages, whatever their size.
const RING: u64 = 64 << 10;

const ON: (&str, &str) = ("HNS_DCA", "1");

/// The device as an unchanged program has it under `HNS_DCA=1` and `settings`. libibverbs reads its
/// environment once, so this must be the first opening of the process.
fn open_dca(settings: &[(&str, &str)]) -> Rig {
    crate::process::use_settings(&[&[ON], settings].concat());
    open_for(Feature::Dca)
}

/// A context with a pool. Whatever the environment says, only QPs that ask for DCA get it.
fn open_pool(attr: dv::ContextAttr) -> Rig {
    crate::process::forget_settings();
    open_for(Feature::Dca);
    adopt(dv::open_device(setup().api, attr).expect("hnsdv_open_device"))
}

/// A pool that grows by one ring, up to `rings`.
fn pool_of(rings: u64) -> dv::ContextAttr {
    dv::ContextAttr::dca().unit(RING as u32).max(rings * RING)
}

/// A DCA QP that has only a send queue, and so can give its ring back.
fn dca_sender() -> QpSpec<'static> {
    QpSpec {
        send_wr: (RING / 64) as u32,
        recv_wr: 0,
        recv_sge: 0,
        dv: Some(dv::QpAttr::DCA),
        ..QpSpec::default()
    }
}

/// What a program that knows nothing of DCA would ask for.
fn sender() -> QpSpec<'static> {
    QpSpec {
        dv: None,
        ..dca_sender()
    }
}

/// A context with no pool, whatever the environment says.
fn open_without_dca() -> Rig {
    let none = dv::ContextAttr::dca().unit(0);
    adopt(dv::open_device(setup().api, none).expect("hnsdv_open_device"))
}

/// A QP of `rig`, with an ordinary peer in `far`.
fn link_to(rig: &Rig, spec: &QpSpec, far: &Rig) -> (End, End) {
    let a = rig.end(spec);
    let b = far.peer_of(&a);
    (a, b)
}

fn link(rig: &Rig, spec: &QpSpec) -> (End, End) {
    link_to(rig, spec, rig)
}

fn links_to(rig: &Rig, spec: &QpSpec, far: &Rig, count: u64) -> Vec<(End, End)> {
    each(0..count, |_| link_to(rig, spec, far))
}

fn links(rig: &Rig, spec: &QpSpec, count: u64) -> Vec<(End, End)> {
    links_to(rig, spec, rig, count)
}

/// That many QPs of `rig`, whose peers have no part in its pool.
fn senders(rig: &Rig, count: u64) -> Vec<(End, End)> {
    links_to(rig, &sender(), &open_without_dca(), count)
}

/// That many QPs whose ring is one page, all of which have had theirs at once.
fn one_page_each(rig: &Rig, spec: &QpSpec, count: u64) -> Vec<(End, End)> {
    let send_wr = page_size() as u32 / 64;
    let links = links_to(
        rig,
        &QpSpec { send_wr, ..*spec },
        &open_without_dca(),
        count,
    );
    links.iter().for_each(|(a, _)| stall(a));
    links.iter().for_each(|(a, b)| release(a, b));
    links
}

#[track_caller]
fn gets_no_ring((a, b): &(End, End)) {
    assert_eq!(a.qp.post(&[write(a, b, 0)]), refused(Errno::ENOMEM, 0));
}

/// `ulimit -l`, for a process that has the device open.
fn limit_locked_memory(bytes: u64) {
    match Control::connect() {
        Some(mut simulator) => _ = simulator.ask(&format!("memlock {bytes}")),
        None => crate::address_space::limit_locked_memory(bytes),
    }
}

/// Sets a limit, and registers regions until it is met. The last twenty have a page each.
fn use_up_locked_memory(rig: &Rig) -> Vec<Mr> {
    let page = page_size();
    limit_locked_memory(2048 * page as u64);
    let register = |pages: usize| {
        let buffer = Buffer::new(pages * page);
        std::iter::from_fn(move || rig.pd.register(&buffer, Access::ALL).ok())
    };
    let spare = Vec::from_iter(register(1).take(20));
    register(32).chain(register(1)).chain(spare).collect()
}

/// The size of this process's only pool, as `hnsctl status` finds it.
fn published_pool_size() -> u64 {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let marked = maps.split_once(registry::MARKER).expect("a marker").1;
    let memory = fs::File::open("/proc/self/mem").unwrap();
    let read = |base: u64, offset: usize| {
        let mut word = [0; 8];
        memory
            .read_exact_at(&mut word, base + offset as u64)
            .unwrap();
        u64::from_ne_bytes(word)
    };
    let root = u64::from_str_radix(marked.split(' ').next().unwrap(), 16).unwrap();
    let slab = read(root, offset_of!(Root, slabs));
    let places = 0..u64::from(registry::FIRST_SLAB);
    let mut listings = places.map(|place| slab + place * registry::LISTING_BYTES as u64);
    let has_pool = |&listing: &u64| {
        read(listing, offset_of!(registry::Header, kind)) as u32 == registry::Context::KIND
            && read(listing, offset_of!(registry::Context, has_pool)) as u8 != 0
    };
    let context = listings.find(has_pool).expect("a pool");
    read(context, offset_of!(registry::Context, pool_size))
}

/// Writes the patterns of `ids`, and checks them. The QP is drained afterwards.
#[track_caller]
fn burst((a, b): &(End, End), ids: std::ops::Range<u64>) {
    post_writes(a, b, ids.clone());
    a.send_cq.all_succeed(ids.clone());
    assert_all_arrived(&b.mr, ids);
}

fn counters(rig: &Rig) -> dv::DcaCounters {
    dv::query_dca(&rig.context).expect("hnsdv_query_dca")
}
