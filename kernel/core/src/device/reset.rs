//! The end of a device's service: a reset, or its removal.

use core::sync::atomic::Ordering;
use core::time::Duration;

use hns_hw::command::{FuncClear, FuncResA, Opcode};

use super::Device;
use crate::firmware::Firmware;
use crate::platform::{Health, Platform};
use crate::{Errno, Result};

/// The "done" flag is not valid at once after a clear.
const CLEAR_DELAY: Duration = Duration::from_millis(40);
const CLEAR_TIMEOUT: Duration = Duration::from_secs(50);
const RESET_TIMEOUT: Duration = Duration::from_secs(10);

impl<P: Platform> Device<P> {
    /// A reset is about to begin: rings no more doorbells, and opens no more contexts.
    pub fn stop(&self) {
        self.core.stopped.store(true, Ordering::Release);
    }

    /// The device will complete nothing more: from now on the kernel's CQs report what is
    /// outstanding as flushed. Sleeps.
    #[doc(alias = "hns_roce_handle_device_err")]
    pub fn fail(&self) {
        self.stop();
        self.core.failed.store(true, Ordering::SeqCst);
        self.core
            .qps
            .scan(|qp| Some(qp.clone()))
            .for_each(|qp| qp.wake_consumers());
    }
}

impl<P: Platform> Drop for Device<P> {
    fn drop(&mut self) {
        let (core, firmware) = (&self.core, &self.core.firmware);
        let drain = core.drain.lock().take();
        drop(drain);
        self.stop();
        if firmware.health() == Health::Running {
            core.event_queues.enable_interrupts(core.platform(), false);
        }
        if clear_functions(firmware, core.caps.functions)
            .or_else(|_| await_reset(firmware))
            .is_ok()
        {
            firmware.forget_everything();
        } else {
            firmware.complain(format_args!(
                "the device was neither cleared nor reset: leaking its memory"
            ));
            core::mem::forget(core.clone());
        }
    }
}

/// Ends a probe that got no further than the command ring, which an unanswered command may yet write to.
pub(super) fn abandon_probe<P: Platform>(firmware: Firmware<P>, error: Errno) -> Errno {
    if error == Errno::ETIMEDOUT && await_reset(&firmware).is_err() {
        core::mem::forget(firmware);
    }
    error
}

/// Makes the device forget the virtual functions, and then this one.
fn clear_functions<P: Platform>(firmware: &Firmware<P>, functions: u32) -> Result {
    for index in (1..functions).rev() {
        let no_share = FuncResA::ZERO.with(FuncResA::VF_ID, index.into());
        // A virtual function has none of our memory, so a failure here, which is logged, costs us nothing.
        let _ = clear_function(firmware, index)
            .and_then(|()| firmware.write_pair(Opcode::ALLOC_VF_RES, [no_share.0, [0; 3]]));
    }
    clear_function(firmware, 0)
}

fn clear_function<P: Platform>(firmware: &Firmware<P>, index: u32) -> Result {
    let which = FuncClear::ZERO.with(FuncClear::FUNC_ID, index.into());
    firmware.write(Opcode::FUNC_CLEAR, which.0)?;
    firmware.platform.sleep(CLEAR_DELAY);
    firmware.wait(CLEAR_TIMEOUT, || {
        match firmware.read(Opcode::FUNC_CLEAR, which.0) {
            Ok(reply) => Ok(FuncClear(reply)
                .is_set(FuncClear::RST_FUN_DONE)
                .then_some(())),
            Err(_) if firmware.health() == Health::Running => Ok(None),
            Err(error) => Err(error),
        }
    })
}

fn await_reset<P: Platform>(firmware: &Firmware<P>) -> Result {
    if firmware.health() == Health::Running {
        firmware.platform.request_reset();
    }
    firmware.wait(RESET_TIMEOUT, || {
        Ok((firmware.health() == Health::Reset).then_some(()))
    })
}
