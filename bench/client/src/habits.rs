//! Programs with many connections, and the habits that decide what DCA can do for them.

use std::thread;
use std::time::{Duration, Instant};

use hns_verbs::simulator::Control;
use hns_verbs::{Channel, Cq, CqSpec, Mr, Op, Path, Qp, QpSpec, Recv, Rig, Srq, Wr};

use crate::memory::status;
use crate::rows::with_model;

const QPS: usize = 1000;
const DEPTH: u32 = 1024;
const RECEIVES: u32 = 128;
const HEARTBEAT: Duration = Duration::from_millis(100);

fn has(habits: &str, habit: &str) -> bool {
    habits.split(',').any(|word| word == habit)
}

/// One CQ and one region for all of a program's QPs.
struct Program<'a> {
    rig: &'a Rig,
    /// Present if it waits for events, and so never polls an empty CQ.
    channel: Option<Channel>,
    cq: Cq,
    mr: Mr,
    /// Absent if each QP has a receive queue.
    srq: Option<Srq>,
    /// One request in so many asks for a completion.
    signalled: usize,
}

impl<'a> Program<'a> {
    fn new(rig: &'a Rig, habits: &str) -> Self {
        let channel =
            has(habits, "events").then(|| rig.context.create_channel().expect("a channel"));
        let spec = CqSpec {
            channel: channel.as_ref(),
            ..CqSpec::of(64)
        };
        Self {
            rig,
            cq: rig.context.create_cq(&spec).expect("ibv_create_cq"),
            channel,
            mr: rig.memory(4096),
            srq: (!has(habits, "receives"))
                .then(|| rig.pd.create_srq(64, 1).expect("ibv_create_srq")),
            signalled: if has(habits, "unsignalled") { 16 } else { 1 },
        }
    }

    fn connect(&self, send_wr: u32) -> Qp {
        let spec = QpSpec {
            send_wr,
            recv_wr: if self.srq.is_some() { 0 } else { RECEIVES },
            recv_sge: 1,
            srq: self.srq.as_ref(),
            ..QpSpec::default()
        };
        let qp = self.rig.pd.create_qp(&spec, &self.cq, &self.cq);
        let qp = qp.expect("ibv_create_qp");
        qp.connect(qp.number(), &Path::default());
        if self.srq.is_none() {
            let receives = vec![Recv::new(0, [self.mr.sge(1024, 64)]); RECEIVES as usize];
            qp.post_recv(&receives).expect("ibv_post_recv");
        }
        qp
    }

    /// Writes `count` messages, and checks them.
    fn send(&self, qp: &Qp, count: usize) {
        let sent = self.mr.fill(0, 64, qp.number().into());
        let write = |index| {
            let wr = Wr::new(
                index as u64,
                Op::Write(self.mr.at(2048)),
                [self.mr.sge(0, 64)],
            );
            wr.signalled(index % self.signalled == 0)
        };
        self.channel.iter().for_each(|_| self.cq.arm(false));
        let writes = Vec::from_iter((0..count).map(write));
        qp.post_send(&writes).expect("ibv_post_send");
        self.channel.iter().for_each(|it| it.expect_event(&self.cq));
        self.cq
            .all_succeed((0..count as u64).step_by(self.signalled));
        self.mr.assert_holds(2048, &sent);
        if self.channel.is_none() {
            assert_eq!(self.cq.poll(1), []);
        }
    }
}

fn memory() -> [u64; 2] {
    let pinned = match Control::connect() {
        Some(mut model) => model.counts()["pinned_pages"] * hns_verbs::page_size() as u64,
        None => status("VmPin"),
    };
    [status("RssAnon"), pinned]
}

/// Has many QPs send in turn, and then fall quiet but for a heartbeat on one. With the habit
/// `small` they have the least depth. With `closing` seven in eight are closed, and with that or
/// `busy` all that exist have the heartbeat. Returns the growth of resident and of pinned memory.
pub fn after_quiet(rig: &Rig, habits: &str, quiet: Duration) -> [u64; 2] {
    let program = Program::new(rig, habits);
    let before = memory();
    let depth = if has(habits, "small") { 64 } else { DEPTH };
    let mut qps = Vec::from_iter((0..QPS).map(|_| program.connect(depth)));
    for qp in qps.iter().cycle().take(3 * QPS) {
        program.send(qp, 4);
    }
    if has(habits, "closing") {
        qps = qps.into_iter().step_by(8).collect();
    }
    let beating = if has(habits, "closing") || has(habits, "busy") {
        qps.len()
    } else {
        1
    };
    let start = Instant::now();
    while start.elapsed() < quiet {
        qps[..beating].iter().for_each(|qp| program.send(qp, 1));
        thread::sleep(HEARTBEAT.min(quiet.saturating_sub(start.elapsed())));
    }
    let after = memory();
    [0, 1].map(|index| after[index].saturating_sub(before[index]))
}

/// Sends one message on each of `count` QPs in turn. Returns the commands to the kernel once warm,
/// and the messages that they were for.
pub fn in_turn(rig: &Rig, count: usize) -> [u64; 2] {
    const WARMING_LAPS: usize = 3;
    const MESSAGES: usize = 12_000;
    let program = Program::new(rig, "");
    let qps = Vec::from_iter((0..count).map(|_| program.connect(DEPTH)));
    let mut turns = qps.iter().cycle();
    let mut commands_after = |messages| {
        turns
            .by_ref()
            .take(messages)
            .for_each(|qp| program.send(qp, 1));
        with_model(Control::counts)["syscalls"]
    };
    let warm = commands_after(WARMING_LAPS * count);
    [commands_after(MESSAGES) - warm, MESSAGES as u64]
}
