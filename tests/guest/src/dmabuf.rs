//! Passes checked traffic through regions that are made from udmabufs.
//!
//! It prints a line for each check, and panics at the first that fails. The status is
//! [`UNSUPPORTED`] if registration gives EOPNOTSUPP, and [`CANNOT_ASK`] without udmabuf or the verb.

#[allow(unsafe_code)]
mod system;

use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::process::exit;
use std::slice;

use hns_verbs::{
    Access, Api, Buffer, Context, End, Errno, Mr, Op, QpSpec, Recv, Remote, Result, Rig, Sge,
    Status, Wr, eventually, page_size,
};
use system::{UDMABUF, Watch, udmabuf};

const UNSUPPORTED: i32 = 3;
const CANNOT_ASK: i32 = 4;

/// Ten pages, of which only one pair are neighbours.
const SCATTERED: [Range<usize>; 9] = [
    12..13,
    2..3,
    16..17,
    6..8,
    0..1,
    18..19,
    10..11,
    4..5,
    14..15,
];
/// A multiple of every page size that the device has.
const FAR: u64 = 1 << 40;
/// A message that fits in a completion.
const SHORT: usize = 8;

fn register(
    rig: &Rig,
    fd: RawFd,
    part: (u64, usize),
    iova: u64,
    access: Access,
    view: &Buffer,
) -> Result<Mr> {
    let outcome = rig.pd.register_dmabuf(fd, part, iova, access, view);
    outcome.unwrap_or_else(|| {
        println!("this libibverbs has no ibv_reg_dmabuf_mr");
        exit(CANNOT_ASK)
    })
}

/// A region whose dma-buf has no descriptor left, and what all of that buffer should hold.
struct Subject<'a> {
    rig: &'a Rig,
    mr: Mr,
    offset: usize,
    whole: Buffer,
    expected: Vec<u8>,
    watch: Watch,
    /// Ordinary memory of the region's size.
    other: Mr,
    seed: u64,
}

impl<'a> Subject<'a> {
    fn new(
        rig: &'a Rig,
        runs: &[Range<usize>],
        bytes: Range<usize>,
        iova: u64,
        access: Access,
    ) -> Self {
        let (fd, whole) = udmabuf(runs);
        let (offset, len) = (bytes.start, bytes.len());
        let (part, view) = ((offset as u64, len), whole.slice(offset, len));
        let mr = match register(rig, fd.as_raw_fd(), part, iova, access, &view) {
            Err(errno @ Errno::EOPNOTSUPP) => {
                println!("ibv_reg_dmabuf_mr: {errno:?}");
                exit(UNSUPPORTED)
            }
            outcome => outcome.expect("ibv_reg_dmabuf_mr"),
        };
        Self {
            rig,
            mr,
            offset,
            expected: whole.fill(0, whole.size(), 0),
            whole,
            watch: Watch::of(&fd),
            other: rig.memory(len),
            seed: 0,
        }
    }

    fn pair(&self) -> (End, End) {
        self.rig.pair(&QpSpec::default())
    }

    /// Moves `len` bytes from offset `at` of one region to the same of another, in each way.
    fn each_way(
        (a, b): &(End, End),
        (from, to): (&Mr, &Mr),
        (at, len): (usize, usize),
    ) -> [Box<dyn Fn()>; 3] {
        let (source, target) = (from.sge(at, len), to.sge(at, len));
        [
            (Op::Write(to.at(at)), source),
            (Op::Read(from.at(at)), target),
            (Op::Send, source),
        ]
        .map(|(op, local)| -> Box<dyn Fn()> {
            let (a, b) = (a.clone(), b.clone());
            Box::new(move || {
                let is_send = matches!(op, Op::Send);
                if is_send {
                    b.qp.post_recv(&[Recv::new(2, [target])]).expect("a post");
                }
                a.qp.post(&[Wr::new(1, op, [local])]).expect("a post");
                a.send_cq.succeeds(1);
                if is_send {
                    assert_eq!(b.recv_cq.succeeds(2).byte_len, len as u32);
                }
            })
        })
    }

    /// The whole region, then its two ends in short messages.
    fn pieces(&self) -> [(usize, usize); 3] {
        let size = self.mr.size();
        [(0, size), (0, SHORT), (size - SHORT, SHORT)]
    }

    fn traffic_in(&mut self) {
        let pair = self.pair();
        for (at, len) in self.pieces() {
            for transfer in Self::each_way(&pair, (&self.other, &self.mr), (at, len)) {
                self.seed += 1;
                let bytes = self.other.fill(at, len, self.seed);
                self.expected[self.offset + at..][..len].copy_from_slice(&bytes);
                transfer();
                self.whole.assert_holds(0, &self.expected);
            }
        }
    }

    fn traffic_out(&mut self) {
        let pair = self.pair();
        for (at, len) in self.pieces() {
            for transfer in Self::each_way(&pair, (&self.mr, &self.other), (at, len)) {
                self.seed += 1;
                let bytes = self.mr.fill(at, len, self.seed);
                self.expected[self.offset + at..][..len].copy_from_slice(&bytes);
                transfer();
                self.other.assert_holds(at, &bytes);
            }
        }
        self.whole.assert_holds(0, &self.expected);
    }

    /// Each refusal takes a connection with it.
    #[track_caller]
    fn refuses(&self, op: Op, local: Sge, status: Status) {
        let (a, _b) = self.pair();
        a.qp.post(&[Wr::new(1, op, [local])]).expect("a post");
        a.send_cq.ends(1, status);
        self.whole.assert_holds(0, &self.expected);
    }

    /// Tries a byte too early, and a byte too late.
    fn bounds(&self) {
        let (start, last) = (self.mr.at(0), self.mr.at(self.mr.size() - SHORT));
        let (ours, theirs) = (self.other.sge(0, SHORT), self.other.at(0));
        for addr in [start.addr.wrapping_sub(1), last.addr + 1] {
            let remote = Remote { addr, ..start };
            self.refuses(Op::Write(remote), ours, Status::REM_ACCESS_ERR);
            self.refuses(Op::Read(remote), ours, Status::REM_ACCESS_ERR);
            let local = Sge {
                addr,
                ..self.mr.sge(0, SHORT)
            };
            self.refuses(Op::Read(theirs), local, Status::LOC_PROT_ERR);
        }
    }

    fn deregister(self) {
        assert!(self.watch.is_held(), "the region does not hold its buffer");
        let (old_key, (a, _b)) = (self.mr.at(0), self.pair());
        drop(self.mr);
        eventually("the dma-buf to go", || {
            (!self.watch.is_held()).then_some(())
        });
        let write = Wr::new(1, Op::Write(old_key), [self.other.sge(0, SHORT)]);
        a.qp.post(&[write]).expect("a post");
        a.send_cq.ends(1, Status::REM_ACCESS_ERR);
        self.whole.assert_holds(0, &self.expected);
    }
}

/// Short messages may have been arriving inline until the context's first registration, so this comes first.
fn inline_receives(rig: &Rig) {
    let srq = rig.pd.create_srq(8, 1).expect("an SRQ");
    let shared = QpSpec {
        srq: Some(&srq),
        ..QpSpec::default()
    };
    let pairs = || [QpSpec::default(), shared].map(|spec| (rig.pair(&spec), spec.srq));
    let earlier = pairs();
    let mut subject = ordinary(rig, Access::ALL);
    for (index, ((a, b), srq)) in earlier.into_iter().chain(pairs()).enumerate() {
        let (at, seed) = (index * SHORT, index as u64 + 1);
        let bytes = subject.other.fill(0, SHORT, seed);
        subject.expected[subject.offset + at..][..SHORT].copy_from_slice(&bytes);
        let receive = [Recv::new(2, [subject.mr.sge(at, SHORT)])];
        match srq {
            Some(srq) => srq.post_recv(&receive).expect("a post"),
            None => b.qp.post_recv(&receive).expect("a post"),
        }
        let send = Wr::new(1, Op::Send, [subject.other.sge(0, SHORT)]);
        a.qp.post(&[send]).expect("a post");
        a.send_cq.succeeds(1);
        // The provider copies an inline payload only when the receive is polled.
        subject.whole.assert_holds(0, &subject.expected);
        b.recv_cq.succeeds(2);
    }
    subject.deregister();
    println!("ok: the device writes short messages, on QPs from before and after, and on an SRQ");
}

fn shapes(rig: &Rig) {
    let page = page_size();
    let (scattered, long) = (&SCATTERED[..], 0..(2 << 20) / page + 2);
    let (uneven, adjacent) = (page + 123..9 * page - 45, slice::from_ref(&long));
    #[rustfmt::skip]
    let shapes = [
        ("within a page", scattered, page + 100..page + 1100, page as u64 + 100),
        ("across two pages", scattered, 2 * page - 50..2 * page + 50, 2 * page as u64 - 50),
        ("scattered pages", scattered, uneven.clone(), page as u64 + 123),
        ("another iova", scattered, uneven, FAR + 6 * page as u64 + 123),
        ("the whole buffer", scattered, 0..10 * page, 0),
        ("2 MiB at another iova", adjacent, page + 8..page + 8 + (2 << 20), FAR + 8),
    ];
    for (name, runs, bytes, iova) in shapes {
        let mut subject = Subject::new(rig, runs, bytes, iova, Access::ALL);
        subject.traffic_in();
        println!("ok: {name}: write, read and send into it, and nothing beside it");
        subject.traffic_out();
        println!("ok: {name}: write, read and send out of it");
        subject.bounds();
        println!("ok: {name}: access beyond it is refused");
        subject.deregister();
        println!("ok: {name}: deregistration lets the buffer go");
    }
}

fn ordinary(rig: &Rig, access: Access) -> Subject<'_> {
    Subject::new(rig, &SCATTERED, 24..3 * page_size(), FAR + 24, access)
}

fn uses(rig: &Rig) {
    let subject = ordinary(rig, Access::REMOTE_READ);
    let (remote, local) = (subject.mr.at(0), subject.mr.sge(0, SHORT));
    let (ours, theirs) = (subject.other.sge(0, SHORT), subject.other.at(0));
    let (a, _b) = subject.pair();
    a.qp.post(&[Wr::new(1, Op::Read(remote), [ours])])
        .expect("a post");
    a.send_cq.succeeds(1);
    subject.other.assert_holds(0, &subject.mr.read(0, SHORT));
    subject.other.fill(0, SHORT, 1);
    subject.refuses(Op::Write(remote), ours, Status::REM_ACCESS_ERR);
    subject.refuses(Op::Read(theirs), local, Status::LOC_PROT_ERR);
    subject.deregister();
    println!("ok: a read-only region is read, and not written");

    let mut subject = ordinary(rig, Access::ALL | Access::RELAXED_ORDERING);
    let outcome = subject.mr.reregister(None, None, Some(Access::LOCAL_WRITE));
    assert_eq!(outcome, Err(Errno::EINVAL));
    subject.traffic_in();
    println!("ok: re-registration is refused, and the region stays");

    system::beside_a_child(|| subject.traffic_in());
    subject.deregister();
    println!("ok: traffic goes on after a fork");

    let thread = rig.context.alloc_td(0).expect("a thread domain");
    let parent = Rig {
        pd: rig.pd.parent_domain(Some(&thread)).expect("a parent"),
        ..rig.clone()
    };
    let mut subject = ordinary(&parent, Access::ALL);
    subject.traffic_in();
    subject.traffic_out();
    subject.deregister();
    println!("ok: a parent domain takes such a region");
}

fn bad_arguments(rig: &Rig) {
    let (buffer, view) = udmabuf(&SCATTERED);
    let (watch, other) = (Watch::of(&buffer), std::io::stdout().as_raw_fd());
    let (fd, size, all) = (buffer.as_raw_fd(), view.size(), Access::ALL);
    let (invalid, last_page) = (Errno::EINVAL, 0u64.wrapping_sub(page_size() as u64));
    #[rustfmt::skip]
    let cases = [
        ("a file that is no dma-buf", other, (0, 100), 0, all, invalid),
        ("no file", -1, (0, 100), 0, all, Errno::EBADF),
        ("a range that ends past the buffer", fd, (1, size), 1, all, invalid),
        ("a range that starts past the buffer", fd, (size as u64, 1), 0, all, invalid),
        ("a range that wraps", fd, (last_page, size), 0, all, invalid),
        ("an iova that wraps", fd, (0, size), last_page, all, invalid),
        ("no bytes", fd, (0, 0), 0, all, invalid),
        ("no bytes, within a page", fd, (100, 0), 100, all, invalid),
        ("an iova at another offset in its page", fd, (100, 100), 101, all, invalid),
        ("remote write without local write", fd, (0, 100), 0, Access::REMOTE_WRITE, invalid),
    ];
    for (name, fd, part, iova, access, errno) in cases {
        let outcome = register(rig, fd, part, iova, access, &view);
        assert_eq!(outcome.err(), Some(errno), "{name}");
        println!("ok: {name} gives {errno:?}");
    }
    drop(buffer);
    eventually("the dma-buf to go", || (!watch.is_held()).then_some(()));
    println!("ok: no refusal keeps the buffer");
}

fn main() {
    if !Path::new(UDMABUF).exists() {
        println!("this kernel has no {UDMABUF}");
        exit(CANNOT_ASK);
    }
    system::fork_init();
    let rig = Rig::new(Context::open(Api::CLASSIC).expect("an hns device"));
    println!("provider: {:?}", rig.context.provider());
    inline_receives(&rig);
    shapes(&rig);
    uses(&rig);
    bad_arguments(&rig);
    let report = rig.context.inspect().output().expect("hnsctl").stdout;
    let report = String::from_utf8_lossy(&report);
    assert!(report.contains("regions 0 B"), "{report}");
    println!("all passed");
}
