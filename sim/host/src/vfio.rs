//! Serves the whole PCI function to a virtual machine, over vfio-user.
//!
//! Three threads share the machine under one lock: one answers QEMU, one reads `link up` and
//! `link down` from standard input, and the caller's serves the device's timers.

mod backend;
mod guest;

use std::io::stdin;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use hns_device::Device;
use hns_device::pci::Function;

use backend::Backend;
use guest::Guest;

/// Listens at `socket`, and serves `device` to one client until that disconnects.
///
/// # Errors
/// The model's first complaints end the service, since a guest that went on would only hang.
pub fn serve(socket: &Path, device: Device) -> Result<()> {
    let function = Function::new(device);
    let server = Arc::new(
        backend::listen(socket, &function)
            .with_context(|| format!("cannot listen at {}", socket.display()))?,
    );
    let shared = Arc::new(Shared::new(function));

    let mut backend = Backend(Arc::clone(&shared));
    let listening = Arc::clone(&server);
    thread::spawn(move || {
        let outcome = listening.run(&mut backend).or_else(backend::unless_hang_up);
        backend.0.finish(outcome.context("vfio-user failed"));
    });
    let controlled = Arc::clone(&shared);
    thread::spawn(move || {
        if let Err(error) = obey_standard_input(&controlled) {
            controlled.finish(Err(error));
        }
    });

    let outcome = shared.serve_timers();
    // The server would do this when dropped, but its thread may still be waiting for the client.
    let _ = std::fs::remove_file(socket);
    outcome
}

fn obey_standard_input(shared: &Shared) -> Result<()> {
    for line in stdin().lines() {
        let up = match line?.split_whitespace().collect::<Vec<_>>()[..] {
            [] => continue,
            ["link", "up"] => true,
            ["link", "down"] => false,
            ref other => bail!(
                "expected `link up` or `link down`, not `{}`",
                other.join(" ")
            ),
        };
        shared.drive(|function, _| function.set_link(up));
    }
    Ok(())
}

struct Machine {
    function: Function,
    guest: Guest,
    /// When the timer thread will wake by itself.
    alarm: Option<Duration>,
    /// Set once, when the service is over.
    outcome: Option<Result<()>>,
}

impl Machine {
    fn drive(&mut self, now: Duration, action: impl FnOnce(&mut Function, &mut Guest)) {
        self.function.advance(&mut self.guest, now);
        action(&mut self.function, &mut self.guest);
        let complaints = self.function.take_complaints();
        if !complaints.is_empty() {
            let lines: Vec<_> = complaints.iter().map(ToString::to_string).collect();
            let error = anyhow!("the model complains: {}", lines.join("; "));
            self.outcome.get_or_insert(Err(error));
        }
    }
}

struct Shared {
    machine: Mutex<Machine>,
    /// Wakes the timer thread for an earlier deadline, or for the outcome.
    changed: Condvar,
    epoch: Instant,
}

impl Shared {
    fn new(function: Function) -> Self {
        Self {
            machine: Mutex::new(Machine {
                guest: Guest::new(function.vectors()),
                function,
                alarm: None,
                outcome: None,
            }),
            changed: Condvar::new(),
            epoch: Instant::now(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Machine> {
        self.machine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets `action` at the device, once its clock is up to date.
    fn drive(&self, action: impl FnOnce(&mut Function, &mut Guest)) {
        let mut machine = self.lock();
        machine.drive(self.epoch.elapsed(), action);
        let due = machine.function.next_deadline();
        let is_earlier = due.is_some_and(|due| machine.alarm.is_none_or(|alarm| due < alarm));
        if is_earlier || machine.outcome.is_some() {
            self.changed.notify_one();
        }
    }

    fn finish(&self, outcome: Result<()>) {
        self.lock().outcome.get_or_insert(outcome);
        self.changed.notify_one();
    }

    fn serve_timers(&self) -> Result<()> {
        /// Lets the other threads have the lock, however dense the timers are.
        const SHORTEST_SLEEP: Duration = Duration::from_micros(100);
        let mut machine = self.lock();
        loop {
            if let Some(outcome) = machine.outcome.take() {
                machine.function.close_trace();
                return outcome;
            }
            machine.alarm = machine.function.next_deadline();
            let sleep = machine.alarm.map_or(Duration::MAX, |alarm| {
                alarm.saturating_sub(self.epoch.elapsed())
            });
            let woken = self
                .changed
                .wait_timeout(machine, sleep.max(SHORTEST_SLEEP));
            machine = woken.unwrap_or_else(PoisonError::into_inner).0;
            if machine.outcome.is_none() {
                machine.drive(self.epoch.elapsed(), |_, _| ());
            }
        }
    }
}
