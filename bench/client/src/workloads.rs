//! Programs with many connections, and the options that decide what DCA can do for them.

use std::thread;
use std::time::{Duration, Instant};

use hns_verbs::Rig;

use crate::inspection;
use crate::memory::{pinned, status};
use crate::model::commands;
use crate::program::{DEPTH, LEAST_DEPTH, Program, has};

const HEARTBEAT: Duration = Duration::from_millis(100);

fn memory() -> [u64; 2] {
    [status("RssAnon"), pinned()]
}

/// Has `count` QPs send in turn, and then fall quiet but for a heartbeat on one. With the option
/// `small` they have the least depth. With `closing` seven in eight are closed, and with that or
/// `busy` all that exist have the heartbeat. Returns the growth of resident and of pinned memory,
/// and what `hnsctl inspect` expects DCA to save meanwhile.
pub fn after_quiet(rig: &Rig, workload: &str, count: usize, quiet: Duration) -> [u64; 3] {
    let program = Program::new(rig, workload);
    let before = memory();
    let depth = if has(workload, "small") {
        LEAST_DEPTH
    } else {
        DEPTH
    };
    let mut qps = Vec::from_iter((0..count).map(|_| program.connect(depth)));
    for qp in qps.iter().cycle().take(3 * count) {
        program.send(qp, 4);
    }
    if has(workload, "closing") {
        qps = qps.into_iter().step_by(8).collect();
    }
    let beating = if has(workload, "closing") || has(workload, "busy") {
        qps.len()
    } else {
        1
    };
    let (start, inspect) = (Instant::now(), inspection::start(rig));
    while start.elapsed() < quiet {
        qps[..beating].iter().for_each(|qp| program.send(qp, 1));
        thread::sleep(HEARTBEAT.min(quiet.saturating_sub(start.elapsed())));
    }
    let after = memory();
    let [resident, pinned] = [0, 1].map(|index| after[index].saturating_sub(before[index]));
    [resident, pinned, inspection::estimate(inspect)]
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
        commands()
    };
    let warm = commands_after(WARMING_LAPS * count);
    [commands_after(MESSAGES) - warm, MESSAGES as u64]
}
