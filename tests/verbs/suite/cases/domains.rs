//! Thread domains, parent domains and their allocators.

use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use hns_verbs::sys::{ibv_parent_domain_init_attr_mask as mask, ibv_pd};

use super::prelude::*;

cases! {
    traffic_under_a_thread_domain,
    parent_domain_shares_its_protection,
    parent_domain_outlives_its_queues: Once,
    parent_domain_outlives_its_address_handle: Once | BeyondC,
    region_outlives_its_parent_domain: Once,
    window_outlives_its_parent_domain: Once,
    failed_creation_holds_no_domain: Once,
    unknown_mask_bits_are_unsupported: Once,
    allocator_provides_the_rings: BeyondC,
    allocator_may_leave_it_to_the_provider: Once | BeyondC,
    allocator_may_fail: Once | BeyondC,
}

fn under(rig: &Rig, pd: Pd) -> Rig {
    Rig { pd, ..rig.clone() }
}

fn cq_of(rig: &Rig) -> Result<Cq> {
    rig.context.create_cq(&CqSpec {
        parent: Some(&rig.pd),
        ..CqSpec::of(128)
    })
}

/// Laps of traffic through a QP, a CQ and an SRQ, all of the rig's parent domain.
fn exercise(rig: &Rig, while_alive: impl FnOnce()) {
    let srq = rig.pd.create_srq(64, 1).unwrap();
    let [a, b] = [QpSpec::default(), on_srq(&srq)]
        .map(|spec| rig.end_on(&spec, &cq_of(rig).unwrap(), &cq_of(rig).unwrap()));
    a.qp.join(&b.qp, &Path::default());
    for id in 1..150 {
        srq.post_recv(&[receive(&b.mr, id)]).unwrap();
        pass_message(&a, &b, id);
    }
    transfer(&b, &a, 1, 20);
    a.qp.post(&[forbidden_write(&a, &b, 1), send(&a, 2)])
        .unwrap();
    a.send_cq.ends(1, Status::REM_ACCESS_ERR);
    a.send_cq.ends(2, Status::WR_FLUSH_ERR);
    while_alive();
}

fn traffic_under_a_thread_domain() {
    exercise(&under_a_thread_domain(&open()), || ());
}

fn parent_domain_shares_its_protection() {
    let rig = open();
    let parent = under(&rig, rig.pd.parent_domain(None).unwrap());
    let (mut a, mut b) = (rig.end(&QpSpec::default()), parent.end(&QpSpec::default()));
    a.qp.join(&b.qp, &Path::default());
    std::mem::swap(&mut a.mr, &mut b.mr);
    transfer(&a, &b, 1, 3000);
    if Feature::Ud.is_in(&rig) {
        let ud = Datagrams::new(&parent, &QpSpec::default());
        ud.b.post_buffer(2, 100);
        ud.send(send(&ud.a, 2));
        ud.b.recv_cq.succeeds(2);
    }
}

/// Each domain is then freed as it is dropped, which must succeed.
fn parent_domain_outlives_its_queues() {
    let rig = open();
    let (td, cq) = (rig.context.alloc_td(0).unwrap(), rig.cq(1));
    let base = rig.context.alloc_pd().unwrap();
    let parent = under(&rig, base.parent_domain(Some(&td)).unwrap());
    assert_eq!(
        [td.refused_destroy(), base.refused_destroy()],
        [Errno::EBUSY; 2]
    );
    let holds_it = |_queue: &dyn Send| assert_eq!(parent.pd.refused_destroy(), Errno::EBUSY);
    holds_it(&parent.qp(&QpSpec::default(), &cq));
    holds_it(&cq_of(&parent).unwrap());
    holds_it(&parent.pd.create_srq(4, 1).unwrap());
}

fn parent_domain_outlives_its_address_handle() {
    let rig = open_for(Feature::Ud);
    let parent = rig.pd.parent_domain(None).unwrap();
    let _ah = parent.create_ah(rig.context.own_address()).unwrap();
    assert_eq!(parent.refused_destroy(), Errno::EBUSY);
}

/// Makes something in a parent domain and then frees that, as the C provider lets a program do.
fn orphan<T>(rig: &Rig, create: impl FnOnce(&Pd) -> Result<T>) -> T {
    let parent = rig.pd.parent_domain(None).unwrap();
    create(&parent.not_kept_alive()).unwrap()
}

fn region_outlives_its_parent_domain() {
    let rig = open();
    let (a, mut b) = rig.pair(&QpSpec::default());
    b.mr = orphan(&rig, |pd| pd.register(&Buffer::new(4096), Access::ALL));
    transfer(&a, &b, 1, 20);
}

fn window_outlives_its_parent_domain() {
    let rig = open_for(Feature::Windows);
    let (a, b) = rig.pair(&QpSpec::default());
    let window = orphan(&rig, Pd::alloc_mw);
    let region = rig.memory_with(4096, Access::ALL | Access::MW_BIND);
    let start = window.bind(&b.qp, 1, &region, 0..SLOT, Access::REMOTE_WRITE);
    b.send_cq.succeeds(1);
    let wr = Wr::new(2, Op::Write(start.unwrap()), send(&a, 2).sges);
    a.complete(wr);
    region.assert_holds(0, &pattern(2, SLOT));
}

fn failed_creation_holds_no_domain() {
    let rig = open();
    let (parent, cq) = (rig.pd.parent_domain(None).unwrap(), rig.cq(1));
    let too_deep = QpSpec {
        send_wr: u32::MAX,
        ..QpSpec::default()
    };
    let bad_vector = CqSpec {
        parent: Some(&parent),
        vector: 1 << 20,
        ..CqSpec::of(64)
    };
    let errors = [
        parent.create_qp(&too_deep, &cq, &cq).err(),
        rig.context.create_cq(&bad_vector).err(),
        parent.create_srq(4, 0).err(),
    ];
    assert_eq!(errors, [Some(Errno::EINVAL); 3]);
    drop(parent);
}

fn unknown_mask_bits_are_unsupported() {
    let rig = open();
    assert_eq!(rig.context.alloc_td(1).err(), Some(Errno::EOPNOTSUPP));
    let parent = rig
        .pd
        .parent_domain_with(None, |attr| attr.comp_mask = 1 << 20);
    assert_eq!(parent.err(), Some(Errno::EOPNOTSUPP));
    assert_eq!(
        cq_of(&rig).err(),
        Some(Errno::EINVAL),
        "not a parent domain"
    );
}

/// What the allocator has handed out, with the resource type of each.
static ALLOCATED: Mutex<Vec<(Buffer, u64)>> = Mutex::new(Vec::new());
/// How many more requests it will serve.
static BUDGET: AtomicUsize = AtomicUsize::new(usize::MAX);
static DECLINED: AtomicUsize = AtomicUsize::new(0);
const USER_CONTEXT: usize = 0xc0ffee;

/// Hands out dirty memory, as an allocator may.
extern "C" fn allocate(
    _: *mut ibv_pd,
    context: *mut c_void,
    size: usize,
    alignment: usize,
    kind: u64,
) -> *mut c_void {
    assert_eq!(context.addr(), USER_CONTEXT);
    if BUDGET
        .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1))
        .is_err()
    {
        return std::ptr::null_mut();
    }
    let mapping = Buffer::new(size + alignment);
    let buffer = mapping.slice(mapping.raw().align_offset(alignment), size);
    buffer.write(0, &vec![u8::MAX; size]);
    let address = buffer.raw().cast();
    ALLOCATED.lock().unwrap().push((buffer, kind));
    address
}

extern "C" fn decline(_: *mut ibv_pd, _: *mut c_void, _: usize, _: usize, _: u64) -> *mut c_void {
    const IBV_ALLOCATOR_USE_DEFAULT: usize = usize::MAX;
    DECLINED.fetch_add(1, Relaxed);
    std::ptr::without_provenance_mut(IBV_ALLOCATOR_USE_DEFAULT)
}

extern "C" fn take_back(_: *mut ibv_pd, context: *mut c_void, address: *mut c_void, kind: u64) {
    assert_eq!(context.addr(), USER_CONTEXT);
    let mut allocated = ALLOCATED.lock().unwrap();
    let index = allocated
        .iter()
        .position(|(buffer, _)| buffer.raw() == address.cast());
    assert_eq!(
        allocated
            .swap_remove(index.expect("memory that was allocated"))
            .1,
        kind
    );
}

fn allocated() -> usize {
    ALLOCATED.lock().unwrap().len()
}

type Allocator = unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, usize, u64) -> *mut c_void;

/// A DCA QP takes its ring from the pool instead, so the environment is kept out of it.
fn with_allocator(allocator: Allocator) -> Rig {
    crate::process::forget_settings();
    let rig = open();
    let parent = rig.pd.parent_domain_with(None, |attr| {
        attr.comp_mask = mask::IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS.0
            | mask::IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT.0;
        attr.alloc = Some(allocator);
        attr.free = Some(take_back);
        attr.pd_context = std::ptr::without_provenance_mut(USER_CONTEXT);
    });
    under(&rig, parent.unwrap())
}

fn allocator_provides_the_rings() {
    const QUEUES: usize = 2 + 4 + 1;
    let rig = with_allocator(allocate);
    exercise(&rig, || {
        assert!(allocated() >= QUEUES, "only {} rings", allocated())
    });
    drop(rig);
    assert_eq!(allocated(), 0);
}

fn allocator_may_leave_it_to_the_provider() {
    exercise(&with_allocator(decline), || ());
    assert!(DECLINED.load(Relaxed) > 0);
}

fn allocator_may_fail() {
    let rig = with_allocator(allocate);
    let cq = rig.cq(1);
    let creations: [&dyn Fn() -> Result<()>; 3] = [
        &|| cq_of(&rig).map(drop),
        &|| rig.pd.create_qp(&QpSpec::default(), &cq, &cq).map(drop),
        &|| rig.pd.create_srq(64, 1).map(drop),
    ];
    for create in creations {
        let attempt = |budget| {
            BUDGET.store(budget, Relaxed);
            create().err()
        };
        let errors: Vec<Errno> = (0..10).map_while(attempt).collect();
        assert!((1..10).contains(&errors.len()), "{errors:?}");
        assert!(
            errors.iter().all(|&errno| errno == Errno::ENOMEM),
            "{errors:?}"
        );
    }
    drop(rig);
    assert_eq!(allocated(), 0);
}
