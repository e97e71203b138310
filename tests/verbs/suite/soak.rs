//! Random traffic from several threads of one context, with QPs coming and going. Every byte and
//! every `wr_id` is checked, and memory must stay flat.

use std::sync::Barrier;
use std::thread;

use fastrand::Rng;
use hns_verbs::*;

use crate::case::open;
use crate::fixtures::on_srq;
use crate::process::status_field;

const LINKS: usize = 12;
/// How many links of a thread have requests under way at once.
const ACTIVE: usize = 3;
const LONGEST_LIST: usize = 48;
/// Each request of a list has this much memory to itself, on each side.
const LANE: usize = 512;
/// Memory is read at the end of each.
const PHASES: u64 = 10;

#[derive(clap::Args)]
pub struct Options {
    /// Work requests to post, in all
    #[arg(long, default_value_t = 100_000)]
    operations: u64,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..=64))]
    threads: u64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

pub fn run(options: &Options) {
    let rig = open();
    let quota = options.operations.div_ceil(options.threads * PHASES);
    let phase_end = Barrier::new(options.threads as usize + 1);
    let mut resident = Vec::new();
    let totals: Vec<(u64, u64)> = thread::scope(|scope| {
        let work = |index: u64| {
            let mut worker = Worker::new(&rig, options.seed.wrapping_mul(1000).wrapping_add(index));
            for phase in 1..=PHASES {
                while worker.operations < phase * quota {
                    worker.step();
                }
                phase_end.wait();
                phase_end.wait();
            }
            (worker.operations, worker.replacements)
        };
        let workers: Vec<_> = (0..options.threads)
            .map(|index| scope.spawn(move || work(index)))
            .collect();
        for _ in 0..PHASES {
            phase_end.wait();
            resident.push(status_field("RssAnon").parse::<u64>().expect("KiB"));
            phase_end.wait();
        }
        workers
            .into_iter()
            .map(|worker| worker.join().unwrap())
            .collect()
    });

    println!(
        "operations: {}",
        totals.iter().map(|total| total.0).sum::<u64>()
    );
    println!(
        "connections replaced: {}",
        totals.iter().map(|total| total.1).sum::<u64>()
    );
    println!("resident KiB after each tenth: {resident:?}");
    if rig.context.provider() == Provider::Rust {
        if let Ok(pool) = dv::query_dca(&rig.context) {
            println!("attaches: {}\nreclaims: {}", pool.attaches, pool.reclaims);
            assert_eq!(pool.attached_qps, 0, "with every QP gone");
        }
    }
    // Which pages are resident varies with the rings that happen to be in use.
    let (early, late) = resident.split_at(resident.len() / 2);
    let (early, late) = (early.iter().max().unwrap(), late.iter().min().unwrap());
    assert!(*late <= early + early / 8, "memory grows");
}

/// What a request must leave behind.
enum Effect {
    /// These bytes, in the peer's lane.
    Written(Vec<u8>),
    /// These bytes, in the local lane.
    Fetched(Vec<u8>),
    /// These bytes, in the SRQ's next buffer.
    Received(Vec<u8>),
    /// The value before, in the local lane, and the value after, in the peer's.
    Added(u64, u64),
}

/// A posted request: its id, whether it will complete, and its effect.
type Pending = (u64, bool, Effect);

/// A connection whose QPs have no receive queue of their own, and so can give up their rings.
struct Link {
    a: End,
    b: End,
    srq: Srq,
}

impl Link {
    fn new(rig: &Rig, rng: &mut Rng) -> Self {
        let api = [Api::CLASSIC, Api::EXTENDED][rng.usize(..2)];
        let rig = rig.with_api(api);
        let srq = rig.pd.create_srq(64, 1).unwrap();
        let spec = QpSpec {
            send_wr: 64 << rng.u8(..3),
            send_sge: 4,
            inline: 64,
            ..on_srq(&srq)
        };
        let (a, b) = rig.pair(&spec);
        Self { a, b, srq }
    }

    fn post(&self, rng: &mut Rng) -> Vec<Pending> {
        let Self { a, b, srq } = self;
        let count = rng.usize(1..=LONGEST_LIST);
        let (mut list, mut receives, mut pending) = (Vec::new(), Vec::new(), Vec::new());
        for lane in 0..count {
            let (id, at, len) = (rng.u64(..), lane * LANE, rng.usize(1..=LANE) >> rng.u8(..4));
            let parts = rng.usize(1..=4);
            let cut = |part| len * part / parts;
            let mut sges: Vec<_> = (0..parts)
                .map(|part| a.mr.sge(at + cut(part), cut(part + 1) - cut(part)))
                .collect();
            let (op, effect) = match rng.u8(..7) {
                0 | 1 => (
                    Op::Write(b.mr.at(at)),
                    Effect::Written(a.mr.fill(at, len, id)),
                ),
                2 | 3 => (
                    Op::Read(b.mr.at(at)),
                    Effect::Fetched(b.mr.fill(at, len, id)),
                ),
                4 | 5 => {
                    receives.push(Recv::new(!id, [b.mr.sge(at, LANE)]));
                    (Op::Send, Effect::Received(a.mr.fill(at, len, id)))
                }
                _ => {
                    sges = vec![a.mr.sge(at, 8)];
                    let before = b.mr.read_u64(at);
                    (
                        Op::FetchAdd(b.mr.at(at), id),
                        Effect::Added(before, before.wrapping_add(id)),
                    )
                }
            };
            let signalled = lane == count - 1 || rng.u8(..4) == 0;
            let wr = Wr::new(id, op, sges).signalled(signalled);
            let fits = matches!(op, Op::Send | Op::Write(_))
                && len <= a.qp.granted().max_inline_data as usize;
            list.push(if fits && rng.bool() { wr.inline() } else { wr });
            pending.push((id, signalled, effect));
        }
        if !receives.is_empty() {
            srq.post_recv(&receives).unwrap();
        }
        a.qp.post(&list).unwrap();
        pending
    }

    fn check(&self, pending: &[Pending]) {
        let Self { a, b, .. } = self;
        let signalled = pending.iter().filter(|(_, signalled, _)| *signalled);
        a.send_cq.all_succeed(signalled.map(|(id, ..)| *id));
        for (lane, (id, _, effect)) in pending.iter().enumerate() {
            let at = lane * LANE;
            match effect {
                Effect::Written(bytes) => b.mr.assert_holds(at, bytes),
                Effect::Fetched(bytes) => a.mr.assert_holds(at, bytes),
                Effect::Received(bytes) => {
                    assert_eq!(b.recv_cq.succeeds(!id).byte_len as usize, bytes.len());
                    b.mr.assert_holds(at, bytes);
                }
                Effect::Added(before, after) => {
                    assert_eq!((a.mr.read_u64(at), b.mr.read_u64(at)), (*before, *after));
                }
            }
        }
        assert_eq!(a.send_cq.poll(1), []);
    }
}

struct Worker<'a> {
    rig: &'a Rig,
    rng: Rng,
    links: Vec<Link>,
    operations: u64,
    replacements: u64,
}

impl<'a> Worker<'a> {
    fn new(rig: &'a Rig, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let links = (0..LINKS).map(|_| Link::new(rig, &mut rng)).collect();
        Self {
            rig,
            rng,
            links,
            operations: 0,
            replacements: 0,
        }
    }

    fn step(&mut self) {
        self.rng.shuffle(&mut self.links);
        let active = &self.links[..ACTIVE];
        let posted: Vec<_> = active.iter().map(|link| link.post(&mut self.rng)).collect();
        for (link, pending) in active.iter().zip(posted) {
            link.check(&pending);
            self.operations += pending.len() as u64;
        }
        if self.rng.u8(..8) == 0 {
            // It goes with completions unpolled, or with requests still under way.
            self.links[0].post(&mut self.rng);
            self.links[0] = Link::new(self.rig, &mut self.rng);
            self.replacements += 1;
        }
    }
}
