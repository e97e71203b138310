//! The client's requests to `hns-sim`.

use std::sync::{LazyLock, Mutex};

use hns_verbs::simulator::Control;
use hns_verbs::{Cq, Status};

/// Hands the model the doorbell that was stored last, and waits until it has done the work.
pub fn ring() {
    with_model(|model| model.ask("ring"));
}

/// Locks the one connection to `hns-sim`.
pub fn with_model<T>(work: impl FnOnce(&mut Control) -> T) -> T {
    static MODEL: LazyLock<Mutex<Control>> =
        LazyLock::new(|| Mutex::new(Control::connect().expect("only under hns-sim")));
    work(&mut MODEL.lock().expect("no holder panics"))
}

/// How many commands the kernel has had so far.
pub fn commands() -> u64 {
    with_model(Control::counts)["syscalls"]
}

/// How many commands `call` sends to the kernel.
pub fn commands_in(call: impl FnOnce()) -> u64 {
    let before = commands();
    call();
    commands() - before
}

/// Takes `count` completions, all of them successes.
pub fn drain(cq: &Cq, count: usize) {
    assert!(cq.take(count).iter().all(|wc| wc.status == Status::SUCCESS));
}
