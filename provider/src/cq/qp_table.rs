//! Finds a CQ's queue by the QP number in a completion: a hash table of chains, which grows and
//! shrinks with the number of queues.
//!
//! The poller reads it through a [`View`], with no lock but the CQ's. Insertion does not take that
//! lock, and so may move the chains to a larger table at any time. The old view then misses some queues,
//! but never finds a wrong one. Its buckets are not freed until the poller has refreshed the view.

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, compiler_fence, fence};

use super::WorkQueue;
use crate::errno::Result;
use crate::heap::try_slice;
use crate::rarely;
use crate::sync::Mutex;

/// The device deals QP numbers from eight banks, by their lowest three bits. A CQ's QPs may come from only
/// two banks, and each bank should fit the eighth of the table that it starts in.
const BUCKETS_PER_QUEUE: usize = 4;
const FEWEST_BUCKETS: usize = 8;

/// A [`WorkQueue`]'s place in a chain. The key is the QP's number.
#[derive(Default)]
#[repr(C)]
pub struct Link {
    key: AtomicU64,
    next: AtomicPtr<Link>,
}

/// Ends every chain, so that an empty bucket needs no test of its own. No number has its key.
static END: Link = Link {
    key: AtomicU64::new(u64::MAX),
    next: AtomicPtr::new(ptr::null_mut()),
};

fn end() -> *mut Link {
    ptr::from_ref(&END).cast_mut()
}

impl Link {
    /// # Safety
    ///
    /// No other thread knows the link yet.
    pub unsafe fn set_key(&self, number: u32) {
        self.key.store(number.into(), Relaxed);
    }

    #[inline(always)]
    fn key(&self) -> u64 {
        // SAFETY: the key is only set before another thread knows the link, so this plain load cannot race.
        // An atomic load would cost an instruction more.
        unsafe { *self.key.as_ptr() }
    }

    #[inline(always)]
    pub fn number(&self) -> u32 {
        self.key() as u32
    }
}

/// The poller's pointer to the buckets.
#[repr(C)]
pub struct View {
    buckets: NonNull<AtomicPtr<Link>>,
    /// The hash's multiplier: the distance between consecutive numbers, in 2^-64ths of the table. Its lowest
    /// six bits hardly affect that, and hold the shift that turns such a fraction into an index.
    step: u64,
    count: u64,
}

// SAFETY: the buckets are atomics, which any thread may read.
unsafe impl Send for View {}

// Safety of `bucket`, `find` and `chain`: the view's buckets have not been freed, and
// no queue is removed from the table during `'a`. For a poller's view, holding the CQ's lock ensures both.

impl View {
    fn of(buckets: &[AtomicPtr<Link>]) -> Self {
        /// An eighth of √5 / 2. As that is near 1, a bank's neighbours share cache lines. As it is
        /// irrational, it spreads numbers that are a power of two apart.
        const WITHIN_BANK: u64 = 0x23c6_ef37_2fe9_4f83;
        /// Each bank starts three eighths of the table after the one before. Eight numbers on, that
        /// comes round to the same place, and only the step within the bank is left.
        const NEXT_BANK: u64 = 3 << (u64::BITS - 3);
        let count = buckets.len() as u64;
        Self {
            buckets: NonNull::from(buckets).cast(),
            count,
            step: (NEXT_BANK + WITHIN_BANK / count) & !63 | u64::from(u64::BITS - count.ilog2()),
        }
    }

    #[inline(always)]
    unsafe fn bucket<'a>(&self, number: u32) -> &'a AtomicPtr<Link> {
        let fraction = u64::from(number).wrapping_mul(self.step);
        // Both arms compute `fraction * count / 2^64`, each in the fewest instructions for its CPU.
        let index = match cfg!(target_arch = "x86_64") {
            true => ((u128::from(fraction) * u128::from(self.count)) >> u64::BITS) as u64,
            false => fraction.wrapping_shr(self.step as u32),
        };
        // SAFETY: the caller keeps the buckets allocated, and `index` is below `count`, as a fraction of it.
        unsafe { self.buckets.add(index as usize).as_ref() }
    }

    /// The queue of QP `number`, if this view finds it.
    #[inline(always)]
    pub unsafe fn find<'a>(&self, number: u32) -> Option<&'a WorkQueue> {
        // SAFETY: the caller keeps the buckets and the queues. Every link but `END` starts a `WorkQueue`, and
        // `END`'s key matches no 32-bit number.
        unsafe {
            let mut link = follow(self.bucket(number));
            while (*link).key() != number.into() {
                rarely();
                link = NonNull::new(follow(&(*link).next))?.as_ptr();
            }
            Some(&*link.cast())
        }
    }

    pub fn buckets(&self) -> usize {
        self.count as usize
    }

    /// The queues in one of the buckets.
    pub unsafe fn chain<'a>(&self, bucket: usize) -> impl Iterator<Item = &'a WorkQueue> {
        assert!(bucket < self.buckets());
        // SAFETY: the index has been checked, and the caller keeps the buckets allocated.
        let first = follow(unsafe { self.buckets.add(bucket).as_ref() });
        // SAFETY: every link but `END` starts a `WorkQueue` that the caller keeps in the table.
        let wq = |link: *mut Link| (link != end()).then(|| unsafe { &*link.cast::<WorkQueue>() });
        std::iter::successors(wq(first), move |it| wq(follow(&it.link.next)))
    }
}

/// Loads a link. An inserting thread fills in a queue and then stores its address with `Release`; the poller
/// loads the address and then reads the queue, and must not see it half made. arm64 and x86-64 both keep such
/// dependent loads in order, as RCU relies on, so only the compiler needs a fence. An acquiring load would
/// wait, on arm64, for the poller's last releasing store.
#[inline(always)]
fn follow(pointer: &AtomicPtr<Link>) -> *mut Link {
    let link = pointer.load(Relaxed);
    compiler_fence(Acquire);
    link
}

#[doc(alias = "qp_table")]
pub struct QpTable {
    /// Whether the poller's view is of an older table.
    outgrown: AtomicBool,
    table: Mutex<Table>,
}

struct Table {
    buckets: Vec<AtomicPtr<Link>>,
    queues: usize,
    /// The older buckets that the poller's view still points to, kept until `refresh`.
    viewed: Option<Vec<AtomicPtr<Link>>>,
}

fn empty_buckets(count: usize) -> Result<Vec<AtomicPtr<Link>>> {
    try_slice(count, || AtomicPtr::new(end())).map(Vec::from)
}

impl QpTable {
    /// A QP table, and its only view.
    pub fn new() -> Result<(Self, View)> {
        let table = Table {
            buckets: empty_buckets(FEWEST_BUCKETS)?,
            queues: 0,
            viewed: None,
        };
        let view = View::of(&table.buckets);
        let qp_table = Self {
            outgrown: AtomicBool::new(false),
            table: Mutex::new(table),
        };
        Ok((qp_table, view))
    }

    pub fn has(&self, number: u32) -> bool {
        let table = self.table.lock();
        // SAFETY: the table's mutex is held, so the buckets are not replaced and no queue is removed.
        unsafe { View::of(&table.buckets).find(number) }.is_some()
    }

    /// # Safety
    ///
    /// `wq` is in no QP table, and neither moves nor is freed until it is removed.
    pub unsafe fn insert(&self, wq: &WorkQueue) {
        let mut table = self.table.lock();
        table.queues += 1;
        if table.queues * BUCKETS_PER_QUEUE > table.buckets.len() {
            self.resize(&mut table, |count| count * 2);
        }
        // SAFETY: a `WorkQueue` starts with its link, and the caller keeps `wq` in place until it is removed.
        unsafe { push(&table.buckets, ptr::from_ref(wq).cast_mut().cast()) };
    }

    /// The queue of QP `number`. Refreshes `view` if it misses because the table has grown.
    ///
    /// # Safety
    ///
    /// `view` is this QP table's, and no queue is removed during `'a`.
    #[inline(always)]
    pub unsafe fn find<'a>(&self, view: &mut View, number: u32) -> Option<&'a WorkQueue> {
        // SAFETY: this table frees the buckets of its view only in `refresh`, which also replaces the view.
        // The caller removes no queue during `'a`.
        unsafe {
            view.find(number).or_else(|| {
                // `resize` sets `outgrown` and then relinks the queues with `Release`. If the search has
                // followed a changed link and so missed its queue, the fence lets the poller see `outgrown`.
                fence(Acquire);
                self.outgrown.load(Relaxed).then(|| {
                    let mut table = self.table.lock();
                    self.refresh(&mut table, view);
                    view.find(number)
                })?
            })
        }
    }

    /// # Safety
    ///
    /// `view` is this QP table's, and nothing that it has found is still in use.
    pub unsafe fn remove(&self, view: &mut View, wq: &WorkQueue) {
        let mut table = self.table.lock();
        // SAFETY: the table's mutex is held, so the buckets stay, and each linked queue is live.
        unsafe {
            let mut place = View::of(&table.buckets).bucket(wq.number());
            while let Some(link) = place.load(Relaxed).as_ref() {
                if ptr::eq(link, &wq.link) {
                    place.store(link.next.load(Relaxed), Relaxed);
                    table.queues -= 1;
                    break;
                }
                place = &link.next;
            }
        }
        if table.buckets.len() > FEWEST_BUCKETS.max(4 * table.queues * BUCKETS_PER_QUEUE) {
            self.resize(&mut table, |count| count / 2);
        }
        self.refresh(&mut table, view);
    }

    /// Makes `view` one of the present table.
    ///
    /// # Safety
    ///
    /// `view` is this QP table's.
    pub unsafe fn update(&self, view: &mut View) {
        self.refresh(&mut self.table.lock(), view);
    }

    fn refresh(&self, table: &mut Table, view: &mut View) {
        (*view, table.viewed) = (View::of(&table.buckets), None);
        self.outgrown.store(false, Relaxed);
    }

    /// Moves the queues to `count(present)` buckets. If memory is short it does nothing, and the chains grow.
    fn resize(&self, table: &mut Table, count: fn(usize) -> usize) {
        let Ok(buckets) = empty_buckets(count(table.buckets.len())) else {
            return;
        };
        self.outgrown.store(true, Relaxed);
        let old = std::mem::replace(&mut table.buckets, buckets);
        for mut link in old.iter().map(|bucket| bucket.load(Relaxed)) {
            while link != end() {
                // SAFETY: `link` is not `END`, so it starts a queue that stays until it is removed, which
                // takes the table's mutex that the caller holds.
                unsafe {
                    let next = (*link).next.load(Relaxed);
                    push(&table.buckets, link);
                    link = next;
                }
            }
        }
        table.viewed.get_or_insert(old);
    }
}

/// # Safety
///
/// `link` starts a [`WorkQueue`] that stays until it is removed.
unsafe fn push(buckets: &[AtomicPtr<Link>], link: *mut Link) {
    // SAFETY: `buckets` is borrowed, so it outlives the view, and the caller passes a live queue's link.
    unsafe {
        let bucket = View::of(buckets).bucket((*link).number());
        (*link).next.store(bucket.load(Relaxed), Release);
        bucket.store(link, Release);
    }
}
