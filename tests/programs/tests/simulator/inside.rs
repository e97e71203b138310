//! Running a test's body under `hns-sim`, and what it can do from there.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::{env, thread};

use hns_test_support::{Chip, Output, Provider, Run, Sim};
use hns_verbs::simulator::{self, Control};
use hns_verbs::{Api, Context, End, Op, QpSpec, Rig, Wr};

pub fn hip09() -> Sim {
    Sim::new(Chip::Hip09, Provider::Rust)
}

/// Starts the calling test again under `sim`, where this runs `body` and returns nothing.
pub fn rerun(sim: &Sim, environment: &[(&str, &str)], body: impl FnOnce()) -> Option<Output> {
    if simulator::is_present() {
        body();
        return None;
    }
    let mut command = sim.command(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    Some(command.envs(environment.iter().copied()).run())
}

/// Fails unless `body` passes under `sim`, with these variables set.
pub fn under_with(sim: &Sim, environment: &[(&str, &str)], body: impl FnOnce()) {
    if let Some(output) = rerun(sim, environment, body) {
        assert!(
            output.status.success() && output.stdout.contains(" 1 passed"),
            "{output}"
        );
    }
}

pub fn under(sim: &Sim, body: impl FnOnce()) {
    under_with(sim, &[], body);
}

/// Fails unless the command ended with this status, and gave this cause.
#[track_caller]
pub fn assert_fails(output: &Output, status: i32, cause: &str) {
    assert_eq!(output.status.code(), Some(status), "{output}");
    assert!(output.stderr.contains(cause), "{output}");
}

/// A context of our provider's.
pub fn open() -> Context {
    let context = Context::open(Api::CLASSIC).unwrap();
    assert_eq!(context.provider(), hns_verbs::Provider::Rust);
    context
}

pub fn rig() -> Rig {
    Rig::new(open())
}

/// A connection in a context of its own.
pub fn pair() -> (End, End) {
    rig().pair(&QpSpec::default())
}

/// Posts a write of no bytes.
#[track_caller]
pub fn post_empty(from: &End, to: &End, id: u64) {
    let write = Wr::new(id, Op::Write(to.mr.at(0)), []);
    from.qp.post(&[write]).unwrap();
}

/// Writes checked bytes from one end of a connection to the other.
pub fn write_across(from: &End, to: &End, seed: u64) {
    let bytes = from.mr.fill(0, 100, seed);
    from.post_op(seed, Op::Write(to.mr.at(0)), 100);
    from.send_cq.succeeds(seed);
    to.mr.assert_holds(0, &bytes);
}

/// Sends a line on the control channel, and returns the answer.
pub fn control(line: &str) -> String {
    Control::connect().unwrap().exchange(line)
}

/// Sends a line whose whole answer must be "ok".
#[track_caller]
pub fn tell(line: &str) {
    assert_eq!(control(line), "ok");
}

pub fn counts() -> BTreeMap<String, u64> {
    Control::connect().unwrap().counts()
}

/// The [`counts`] that come down again.
pub fn held() -> BTreeMap<String, u64> {
    let mut counts = counts();
    counts.retain(|name, _| !["syscalls", "opens", "posts", "doorbells"].contains(&&**name));
    assert_eq!(counts.len(), 5);
    counts
}

/// Swaps numbers with the process at the other end of `stream`.
pub fn exchange<const N: usize>(mut stream: &UnixStream, mut numbers: [u64; N]) -> [u64; N] {
    use zerocopy::IntoBytes;
    stream.write_all(numbers.as_bytes()).unwrap();
    stream.read_exact(numbers.as_mut_bytes()).unwrap();
    numbers
}
