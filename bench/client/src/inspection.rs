//! `hnsctl inspect` on this process: its estimate, its time, and whether it holds up a thread.

use std::process::{Child, Stdio};

use hns_verbs::Rig;
use nix::sys::resource::{UsageWho, getrusage};

use crate::loops;
use crate::meter::time;
use crate::program::{LEAST_DEPTH, Program};

pub fn start(rig: &Rig) -> Child {
    let mut inspect = rig.context.inspect();
    let output = inspect.arg("--json").stdout(Stdio::piped()).spawn();
    output.expect("hnsctl")
}

/// The bytes that DCA would save.
pub fn estimate(inspect: Child) -> u64 {
    let output = inspect.wait_with_output().expect("hnsctl");
    let report = String::from_utf8(output.stdout).expect("text");
    let rest = report.split_once(r#""would_save":"#).expect("a report").1;
    rest.split(',')
        .next()
        .and_then(|bytes| bytes.parse().ok())
        .expect("an estimate")
}

/// How often this thread has slept or been stopped.
fn sleeps() -> u64 {
    let usage = getrusage(UsageWho::RUSAGE_THREAD).expect("getrusage");
    usage.voluntary_context_switches() as u64
}

/// Has `count` connected QPs inspected, each with an unsignalled send outstanding, while this thread polls their CQ.
/// Returns the nanoseconds of that, and how often the thread has slept meanwhile.
pub fn cost(rig: &Rig, count: usize, format: &str) -> [u64; 2] {
    let program = Program::new(rig, "unsignalled");
    let qps = Vec::from_iter((0..count).map(|_| program.connect(LEAST_DEPTH)));
    qps.iter().for_each(|qp| program.send(qp, 2));
    let mut command = rig.context.inspect();
    command.args((format == "json").then_some("--json"));
    let (slept, elapsed) = time(|| {
        let mut inspect = command.stdout(Stdio::null()).spawn().expect("hnsctl");
        let (before, mut entries) = (sleeps(), loops::entries());
        while inspect.try_wait().expect("our child").is_none() {
            loops::poll_cq(program.cq.raw(), 1, 100, &mut entries);
        }
        assert!(inspect.wait().expect("our child").success());
        sleeps() - before
    });
    [elapsed.as_nanos() as u64, slept]
}
