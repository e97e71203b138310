//! How many commands one call sends to the kernel on behalf of other QPs.
//!
//! A run makes either posts or other calls. In a mixture the other calls would do the pool's work
//! before a post came to it.

use std::time::{Duration, Instant};
use std::{mem, thread};

use hns_verbs::{Path, Qp, Rig, State, Status};

use crate::memory::pinned;
use crate::model::{commands, commands_in};
use crate::program::{LEAST_DEPTH, Program};

/// The longest that any loop goes on, so that a slow provider gives figures too.
const LIMIT: Duration = Duration::from_secs(30);
/// Long enough for several tries at each stuck ring, of which the first comes after a quiet second.
const STUCK_FOR: Duration = Duration::from_secs(5);
/// How long the calls go on after nine tenths of the pool have gone, to cover the rest.
const TAIL: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_micros(200);

/// The kinds of call, in the order of the answer.
#[derive(Clone, Copy)]
enum Call {
    Post,
    EmptyPoll,
    Arm,
    QueryPort,
    CreateQp,
    DestroyQp,
}

/// The commands that calls have sent, less those that they send without DCA.
#[derive(Default)]
struct Tally {
    slowest: [u64; Call::DestroyQp as usize + 1],
    for_others: u64,
    own: u64,
}

impl Tally {
    fn count(&mut self, kind: Call, call: impl FnOnce()) {
        let own = matches!(kind, Call::QueryPort | Call::CreateQp | Call::DestroyQp).into();
        let sent = commands_in(call).checked_sub(own);
        let sent = sent.expect("the call's own command");
        let slowest = &mut self.slowest[kind as usize];
        *slowest = sent.max(*slowest);
        self.for_others += sent;
        self.own += own;
    }

    fn other_calls(&mut self, program: &Program) {
        let (context, mut spare) = (&program.rig.context, None);
        let before = self.for_others;
        self.count(Call::EmptyPoll, || assert_eq!(program.cq.poll(1), []));
        self.count(Call::Arm, || program.cq.arm(false));
        self.count(Call::QueryPort, || {
            _ = context.query_port(1).expect("ibv_query_port")
        });
        // Each destruction restarts the second that openEuler's driver waits before it frees rings.
        // So QPs are destroyed only while the pool has work, or it would never shrink.
        if self.for_others == before {
            return;
        }
        self.count(Call::CreateQp, || spare = Some(program.create(LEAST_DEPTH)));
        self.count(Call::DestroyQp, || drop(spare));
    }
}

/// Makes `calls`, which is `posts` or `others`, until `done`. Returns the answer to `slowest`.
fn watch(program: &Program, healthy: &Qp, calls: &str, mut done: impl FnMut() -> bool) -> Vec<u64> {
    program.send(healthy, 1);
    let others_with_rings = program.pool().attached_qps - 1;
    let (mut tally, start, before) = (Tally::default(), Instant::now(), commands());
    while !done() && start.elapsed() < LIMIT {
        match calls {
            "posts" => program.send_measured(healthy, 1, |post| tally.count(Call::Post, post)),
            "others" => tally.other_calls(program),
            _ => panic!("unknown calls: {calls}"),
        }
        thread::sleep(PAUSE);
    }
    let (time, total) = (start.elapsed(), commands() - before - tally.own);
    program.send(healthy, 1);
    let run = [
        others_with_rings,
        time.as_millis() as u64,
        done().into(),
        total,
    ];
    [&run[..], &tally.slowest].concat()
}

/// Watches the calls while `count` QPs that all have rings fall quiet, and the pool shrinks.
pub fn among_quiet(rig: &Rig, calls: &str, count: usize) -> Vec<u64> {
    const STEP: usize = 500;
    // Each burst ends with an unsignalled request, so only the driver can tell that it has finished.
    let program = Program::new(rig, "unsignalled");
    let qps = Vec::from_iter((0..=count).map(|_| program.connect(LEAST_DEPTH)));
    // The QPs join in steps, or the first would be quiet again before the last had attached.
    let (start, mut busy) = (Instant::now(), 0);
    while program.pool().attached_qps < qps.len() as u64 && start.elapsed() < LIMIT {
        busy = qps.len().min(busy + STEP);
        qps[..busy].iter().for_each(|qp| program.send(qp, 2));
    }
    qps.iter().for_each(|qp| program.send(qp, 2));

    // `hnsdv_query_dca` does some of the pool's work, so the model is asked what is still pinned.
    let pool_size = program.pool().pool_size;
    let (goal, mut shrunk) = (pinned() - pool_size / 10 * 9, None);
    let answer = watch(&program, &qps[0], calls, || {
        pinned() <= goal && shrunk.get_or_insert_with(Instant::now).elapsed() >= TAIL
    });
    qps.iter().step_by(100).for_each(|qp| program.send(qp, 1));
    answer
}

/// QPs that are connected to a peer that does not answer.
struct Unanswered {
    program: Program,
    qps: Vec<Qp>,
    signalled: bool,
    _peer: Qp,
}

impl Unanswered {
    fn new(rig: &Rig, count: usize, signalled: bool) -> Self {
        let program = Program::new(rig, "");
        let peer = program.create(LEAST_DEPTH);
        // Each try waits 17 s, so the retries outlast the run.
        let path = Path {
            timeout: 22,
            ..Path::default()
        };
        let qps = Vec::from_iter((0..count).map(|_| program.create(LEAST_DEPTH)));
        qps.iter().for_each(|qp| qp.connect(peer.number(), &path));
        Self {
            program,
            qps,
            signalled,
            _peer: peer,
        }
    }

    fn post(&self, qp: &Qp) {
        qp.post_send(&[self.program.write(0).signalled(self.signalled)])
            .expect("ibv_post_send");
    }

    /// Checks that no send has ended, and that the oldest is still there to be flushed.
    fn check(self) {
        assert_eq!(self.program.cq.poll(1), [], "a send was not stuck");
        self.qps[0].force(State::ERR);
        self.program.cq.ends(0, Status::WR_FLUSH_ERR);
        // Destroying them could take minutes, if each call looked at all the others.
        mem::forget(self);
    }
}

/// Watches the calls while `count` QPs each have a send that waits for its peer.
pub fn among_stuck(rig: &Rig, calls: &str, count: usize) -> Vec<u64> {
    let program = Program::new(rig, "");
    let healthy = program.connect(LEAST_DEPTH);
    let stuck = Unanswered::new(rig, count, true);
    let start = Instant::now();
    let in_time = stuck.qps.iter().take_while(|_| start.elapsed() < LIMIT);
    in_time.for_each(|qp| stuck.post(qp));

    let start = Instant::now();
    let answer = watch(&program, &healthy, calls, || start.elapsed() >= STUCK_FOR);
    stuck.check();
    answer
}

/// Posts once on each of `count` new QPs, whose sends stay unfinished. Returns the commands of all
/// those posts and of the slowest, with the ones for the QP's own ring.
pub fn first_posts(rig: &Rig, count: usize) -> [u64; 2] {
    // With no completion to wait for, only the driver can tell that these rings are still in use.
    let stuck = Unanswered::new(rig, count, false);
    let each = Vec::from_iter(stuck.qps.iter().map(|qp| commands_in(|| stuck.post(qp))));
    stuck.check();
    [each.iter().sum(), each.into_iter().max().unwrap_or(0)]
}
