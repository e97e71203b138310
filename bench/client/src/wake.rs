//! What a post costs on a QP whose ring has gone back to the pool.

use std::thread;
use std::time::{Duration, Instant};

use hns_verbs::{Api, Context, Qp, Rig, eventually};

use crate::model::commands_in;
use crate::program::{DEPTH, Program};

const HEARTBEAT: Duration = Duration::from_millis(20);
/// Long enough for a pool to see that a QP is busy, or to give up the memory that it does not need.
const SETTLING: Duration = Duration::from_secs(1);

/// A context with a pool of its own, so that one wait for quiet serves many measurements.
struct Pool {
    program: Program,
    /// Holds the one ring that a pool always keeps, which the sleeper would otherwise find free.
    busy: Qp,
    sleeper: Qp,
}

impl Pool {
    fn new(workload: &str) -> Self {
        let rig = Rig::new(Context::open(Api::CLASSIC).expect("an hns device"));
        let program = Program::new(&rig, &format!("unsignalled,{workload}"));
        let [busy, sleeper] = [(); 2].map(|()| program.connect(DEPTH));
        Self {
            program,
            busy,
            sleeper,
        }
    }

    /// The burst ends with an unsignalled request, so that the QP's ring cannot be taken at once.
    fn use_ring(&self, qp: &Qp) {
        self.program.send(qp, 2);
    }

    fn lent_bytes(&self) -> u64 {
        let counters = self.program.pool();
        counters.pool_size - counters.free_size
    }

    /// Returns the commands and the nanoseconds of one post on the sleeper.
    fn post(&self) -> [u64; 2] {
        self.program.send_measured(&self.sleeper, 1, |post| {
            let mut time = Duration::ZERO;
            let commands = commands_in(|| {
                let start = Instant::now();
                post();
                time = start.elapsed();
            });
            [commands, time.as_nanos() as u64]
        })
    }

    /// Returns 1 if the pool grew, the commands and nanoseconds of the waking post, and the
    /// nanoseconds of an ordinary one.
    fn wake(&self) -> [u64; 4] {
        self.use_ring(&self.busy);
        let before = self.program.pool();
        let [commands, waking] = self.post();
        let after = self.program.pool();
        assert_eq!(after.attaches, before.attaches + 1, "the QP had a ring");
        let ordinary = median((0..9).map(|_| self.post()[1]));
        [
            (after.pool_size > before.pool_size).into(),
            commands,
            waking,
            ordinary,
        ]
    }
}

fn median(values: impl Iterator<Item = u64>) -> u64 {
    let mut values = Vec::from_iter(values);
    values.sort_unstable();
    values[values.len() / 2]
}

fn settle(beat: impl Fn()) {
    let start = Instant::now();
    while start.elapsed() < SETTLING {
        beat();
        thread::sleep(HEARTBEAT);
    }
}

/// Wakes one QP in each of `count` pools. Returns the answer to `wake`.
pub fn cost(workload: &str, count: usize) -> [u64; 5] {
    let pools = Vec::from_iter((0..count).map(|_| Pool::new(workload)));
    let beat = || pools.iter().for_each(|pool| pool.use_ring(&pool.busy));
    settle(|| {
        beat();
        pools.iter().for_each(|pool| pool.use_ring(&pool.sleeper));
    });
    let ring = pools[0].lent_bytes() / pools[0].program.pool().attached_qps;
    eventually("the quiet QPs' rings to go back", || {
        beat();
        pools
            .iter()
            .all(|pool| pool.lent_bytes() <= ring)
            .then_some(())
    });
    settle(beat);

    let wakes = Vec::from_iter(pools.iter().map(Pool::wake));
    let column = |index: usize| wakes.iter().map(move |wake| wake[index]);
    let [commands, waking, ordinary] = [1, 2, 3].map(column).map(median);
    [ring, column(0).sum(), commands, waking, ordinary]
}
