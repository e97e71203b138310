//! Creates, changes and destroys objects of every kind and many shapes, always in the same order.
//!
//! It posts nothing, and its peers are on the second card if there is one. Under two drivers, the
//! device should be told the same. `hns-objects new-rights` only tries some re-registrations, and
//! `hns-objects reset-page` only watches that page.

use std::env;

use hns_verbs::{
    Access, Api, Buffer, Context, Mtu, Path, Qp, QpSpec, QpType, ResetPage, Rig, State, page_size,
};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The driver picks a page size from where the pages lie, so no two neighbours may be adjacent.
fn scattered(len: usize) -> Buffer {
    let buffer = Buffer::new(len);
    let pages = len.div_ceil(page_size());
    let (even, odd) = ((0..pages).step_by(2), (1..pages).step_by(2));
    even.chain(odd)
        .for_each(|page| buffer.write(page * page_size(), &[1]));
    buffer
}

/// Starts at an odd page, so that it has small pages behind an IOMMU too, wherever it is mapped.
fn in_small_pages(len: usize) -> Buffer {
    let buffer = scattered(len + page_size());
    let is_even = buffer.raw().addr() & page_size() == 0;
    buffer.slice(usize::from(is_even) * page_size(), len)
}

/// A QP with a CQ of its own, and none of the memory that `Rig::end` would register.
fn qp(rig: &Rig, spec: &QpSpec) -> Qp {
    let cq = rig.cq(64);
    rig.pd.create_qp(spec, &cq, &cq).expect("a QP")
}

fn pair(rig: &Rig, spec: &QpSpec, path: &Path) -> (Qp, Qp) {
    let srq = spec.srq.filter(|_| rig.other_card.is_none());
    let (a, b) = (qp(rig, spec), qp(rig.far(), &QpSpec { srq, ..*spec }));
    a.join(&b, path);
    (a, b)
}

fn regions(rig: &Rig) {
    // No table, then one that is part full and one that is full, then two levels.
    for len in [1, 64 * KIB, 8 * MIB, 8 * MIB + 1] {
        rig.pd
            .register(&scattered(len), Access::ALL)
            .expect("a region");
    }
    let buffer = scattered(MIB);
    let rights = [Access::LOCAL_READ, Access::LOCAL_WRITE, Access::REMOTE_READ];
    for (access, offset) in rights.into_iter().zip([0, 1, 4095]) {
        let part = buffer.slice(offset, 256 * KIB);
        rig.pd.register(&part, access).expect("a region");
        rig.pd
            .register_at(&part, (1 << 40) + offset as u64, access)
            .expect("a region elsewhere");
    }

    let other = rig.context.alloc_pd().expect("a second domain");
    // The stock driver keeps a region's hop count, so both ranges must need the same.
    let [old, new] = [MIB, 512 * KIB].map(in_small_pages);
    let mut region = rig.pd.register(&old, Access::ALL).expect("a region");
    region
        .reregister(Some(&other), None, None)
        .expect("a new domain");
    region
        .reregister(None, None, Some(Access::LOCAL_WRITE))
        .expect("new rights");
    region
        .reregister(None, Some(&new), Some(Access::ALL))
        .expect("new pages");
}

fn completion_queues(rig: &Rig) {
    for entries in [1, 64, 1000, 100_000] {
        rig.cq(entries).moderate(8, 32).expect("moderation");
    }
}

fn shared_queues(rig: &Rig) {
    for (depth, sges) in [(1, 1), (64, 2), (4096, 7)] {
        let srq = rig.pd.create_srq(depth, sges).expect("an SRQ");
        srq.set_limit(1).expect("a limit");
        let spec = QpSpec {
            srq: Some(&srq),
            ..Default::default()
        };
        pair(rig, &spec, &Path::default());
    }
}

fn connections(rig: &Rig) {
    let plain = QpSpec::default();
    let shapes = [
        plain,
        QpSpec {
            send_wr: 1,
            recv_wr: 0,
            recv_sge: 0,
            signal_all: true,
            ..plain
        },
        QpSpec {
            send_sge: 5,
            recv_sge: 3,
            inline: 32,
            ..plain
        },
        QpSpec {
            send_wr: 32768,
            recv_wr: 32768,
            send_sge: 3,
            ..plain
        },
    ];
    let other_path = Path {
        mtu: Mtu::B256,
        access: Access::REMOTE_READ,
        timeout: 9,
        retries: 2,
        rnr_retries: 3,
        sl: 5,
        traffic_class: 0x6a,
        destination: None,
    };
    for spec in shapes {
        for path in [Path::default(), other_path] {
            let (a, b) = pair(rig, &spec, &path);
            a.force(State::ERR);
            a.force(State::RESET);
            a.connect(b.number(), &path.to(&b));
        }
    }
}

fn datagrams_and_xrc(rig: &Rig) {
    let spec = QpSpec {
        kind: QpType::UD,
        ..Default::default()
    };
    pair(rig, &spec, &Path::default());

    let domain = rig.context.open_xrcd(None).expect("an XRC domain");
    let cq = rig.cq(64);
    let _srq = rig
        .pd
        .create_srq_with(64, 1, Some((&domain, &cq)), |_| ())
        .expect("an XRC SRQ");
    let target = domain.create_qp(|_| ()).expect("an XRC target");
    let spec = QpSpec {
        kind: QpType::XRC_SEND,
        recv_wr: 0,
        recv_sge: 0,
        ..Default::default()
    };
    qp(rig, &spec).join(&target, &Path::default());
}

/// Adds write access to a region whose addresses lead to the same pages, and to one whose do not.
fn new_rights(rig: &Rig) {
    for pages in ["untouched", "written", "replaced"] {
        let buffer = if pages == "untouched" {
            Buffer::new(MIB)
        } else {
            scattered(MIB)
        };
        let mut region = rig
            .pd
            .register(&buffer, Access::LOCAL_READ)
            .expect("a region");
        if pages == "replaced" {
            buffer.remap(None);
        }
        println!(
            "{pages}: {:?}",
            region.reregister(None, None, Some(Access::LOCAL_WRITE))
        );
    }
}

/// Prints what the page says for each line of the standard input.
fn watch_reset_page() {
    let page = ResetPage::open().expect("a reset page");
    assert!(!page.can_be_written());
    for line in std::io::stdin().lines() {
        let (state, when) = (page.read(), line.expect("a line"));
        println!("{when}: {} {:#x}", state.reset_state, state.hw_ready);
    }
}

fn main() {
    if env::args().nth(1).is_some_and(|part| part == "reset-page") {
        return watch_reset_page();
    }
    let mut rig = Rig::new(Context::open(Api::CLASSIC).expect("an hns device"));
    if env::args().nth(1).is_some_and(|part| part == "new-rights") {
        return new_rights(&rig);
    }
    if env::var("HNS_CARDS").is_ok_and(|cards| cards != "1") {
        let second = Context::open_second(Api::CLASSIC).expect("a second hns device");
        rig.other_card = Some(Box::new(Rig::new(second)));
    }
    regions(&rig);
    println!("a memory window: {:?}", rig.pd.alloc_mw().map(drop));
    completion_queues(&rig);
    shared_queues(&rig);
    connections(&rig);
    if !rig.context.is_hip08() {
        datagrams_and_xrc(&rig);
    }
}
