//! Device memory: pages that fault on every store.
//!
//! Polling a page would lose one of two stores in a row, so the page is read-only, and the fault
//! handler decodes the store, sends it, and steps over it. The page says what it stands for in a
//! [`Label`] at its start: there is no table to lock in a signal handler, or to mend after `munmap`.

use std::cell::Cell;
use std::ffi::{c_int, c_long, c_void};

use hns_sim_protocol::{DEVICE_PAGE_MAGIC as MAGIC, FileId, Register, Request, STORE_WORDS};

use crate::store::{self, Store};
use crate::system::{self, Errno, Result, check};
use crate::{channel, memory, signals};

#[repr(C)]
struct Label {
    magic: u32,
    /// The label's own address, so that a copy of it is not taken for one.
    address: usize,
    file: FileId,
    register: u64,
}

/// The exit status with which `hns-sim` fails.
const FAILURE: c_int = 125;

/// Set in the first word of a direct WQE, and clear in a doorbell that is rung at the same address.
const DIRECT_WQE_FLAG: u64 = 1 << 31;

/// Maps `length` bytes whose first page stands for the device memory at `register`.
///
/// # Safety
/// `hint` and `flags` are what the program gave to `mmap`.
pub unsafe fn map(
    hint: *mut c_void,
    length: usize,
    flags: c_int,
    file: FileId,
    register: Register,
) -> Result<c_long> {
    signals::claim_faults();
    let placement = flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE);
    // Private mappings would merge with their neighbours, and so hide from `vm.max_map_count`.
    let flags = placement | libc::MAP_SHARED | libc::MAP_ANONYMOUS;
    // SAFETY: the mapping goes where the program asked, is at least a page long, and is ours alone
    // until it is returned.
    unsafe {
        let writable = libc::PROT_READ | libc::PROT_WRITE;
        let page = system::map(hint, length, writable, flags, -1)? as *mut c_void;
        let label = Label {
            magic: MAGIC,
            address: page as usize,
            file,
            register: register.to_word(),
        };
        page.cast::<Label>().write(label);
        check(libc::mprotect(page, length, libc::PROT_READ))
            .inspect_err(|_| _ = libc::munmap(page, length))?;
        Ok(page as c_long)
    }
}

/// The label of the page that holds `address`, and the offset into it.
fn locate(address: usize) -> Option<(Label, usize)> {
    let offset = address % system::page_size();
    let page = address - offset;
    if memory::holds(page, MAGIC) != Ok(true) {
        return None;
    }
    // SAFETY: the kernel has just read from this page.
    let label = unsafe { (page as *const Label).read_volatile() };
    (label.address == page).then_some((label, offset))
}

/// A direct WQE that is being written: its page, its words, and how many of those have come.
type Combined = (usize, [u64; STORE_WORDS], usize);

thread_local! {
    /// This thread's, as write combining buffers hold them for the card. There are several, since a signal
    /// handler may post to another QP in the middle of one.
    static COMBINED: [Cell<Combined>; 8] = const { [const { Cell::new((0, [0; STORE_WORDS], 0)) }; 8] };
}

/// Runs `work` on this thread's buffer for `page`, or else on one that is free.
fn with_buffer<T>(page: usize, work: impl FnOnce(&Cell<Combined>) -> T) -> T {
    COMBINED.with(|all| {
        let find = |page| all.iter().find(|buffer| buffer.get().0 == page);
        work(find(page).or_else(|| find(0)).unwrap_or(&all[0]))
    })
}

fn send(file: FileId, register: Register, stored: &[u64]) {
    let mut words = [0; STORE_WORDS];
    words[..stored.len()].copy_from_slice(stored);
    let store = Request::Store {
        file,
        register,
        count: stored.len() as u64,
        words,
    };
    // A store cannot fail, and the program would wait for its work for ever.
    if let Err(Errno(errno)) = channel::call(&store) {
        system::print_error(match errno {
            libc::EMFILE | libc::ENFILE => {
                "hns-sim: a doorbell is lost, since no descriptor is left to reach the simulator\n"
            }
            libc::EACCES => {
                "hns-sim: a doorbell is lost, since this user may not reach the simulator\n"
            }
            _ => "hns-sim: a doorbell is lost, since the simulator has gone\n",
        });
        // SAFETY: takes no pointer.
        unsafe { libc::_exit(FAILURE) }
    }
}

fn deliver(label: &Label, offset: usize, stored: &[u64]) {
    let page = Register::from_word(label.register);
    if let Register::DirectWqe(_) = page {
        let (_, mut words, count) = with_buffer(label.address, Cell::take);
        let begins = offset == 0 && stored[0] & DIRECT_WQE_FLAG != 0;
        let continues = count > 0 && offset == count * size_of::<u64>();
        let start = if begins { 0 } else { count };
        let end = start + stored.len();
        if (begins || continues) && end <= STORE_WORDS {
            words[start..end].copy_from_slice(stored);
            return if end == STORE_WORDS {
                send(label.file, page, &words)
            } else {
                with_buffer(label.address, |buffer| {
                    buffer.set((label.address, words, end))
                })
            };
        }
    }
    send(label.file, page.plus(offset as u64), stored);
}

/// Carries out the store that faulted at `address`, if it was to device memory.
///
/// # Safety
/// `context` is the one that the kernel passed to the handler of that fault.
pub unsafe fn emulate(address: usize, context: &mut libc::ucontext_t) -> bool {
    let Some((label, offset)) = locate(address) else {
        return false;
    };
    // SAFETY: `context` is the one that the kernel gave the handler of this fault.
    let Some(store) = (unsafe { step(context) }) else {
        system::print_error(
            "hns-sim: device memory was written by an instruction that is not emulated\n",
        );
        return false;
    };
    deliver(&label, offset, store.words());
    true
}

/// Decodes the instruction that faulted, and moves the thread past it.
///
/// # Safety
/// `context` is the one that the kernel passed to the handler of a fault on a data access.
#[cfg(target_arch = "x86_64")]
unsafe fn step(context: &mut libc::ucontext_t) -> Option<Store> {
    use libc::*;
    const IN_ENCODING_ORDER: [c_int; 16] = [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9,
        REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ];
    let machine = &mut context.uc_mcontext;
    let start = machine.gregs[REG_RIP as usize] as *const u8;
    // SAFETY: the processor has fetched this instruction, and the decoder reads no further.
    let code = (0..).map(|index| unsafe { start.add(index).read() });
    let general = |number: usize| machine.gregs[IN_ENCODING_ORDER[number] as usize] as u64;
    let vector = |number: usize| {
        // SAFETY: the kernel saves the vector registers in the signal's frame.
        let lanes = unsafe { (*machine.fpregs)._xmm[number].element };
        lanes
            .iter()
            .rev()
            .fold(0, |value, lane| (value << 32) | u128::from(*lane))
    };
    let (store, length) = store::x86_64::decode(code, general, vector)?;
    machine.gregs[REG_RIP as usize] += length as i64;
    Some(store)
}

/// Decodes the instruction that faulted, and moves the thread past it.
///
/// # Safety
/// `context` is the one that the kernel passed to the handler of a fault on a data access.
#[cfg(target_arch = "aarch64")]
unsafe fn step(context: &mut libc::ucontext_t) -> Option<Store> {
    /// The kernel's `sigcontext`, with the record that it always puts first in the reserved space.
    #[repr(C)]
    struct Frame {
        fault_address: u64,
        /// x0 to x30, then the stack pointer.
        general: [u64; 32],
        pc: u64,
        pstate: u64,
        vectors: Vectors,
    }
    #[repr(C, align(16))]
    struct Vectors {
        header: [u32; 4],
        registers: [u128; 32],
    }
    // SAFETY: `Frame` is a prefix of what the kernel wrote there.
    let frame = unsafe { &mut *(&raw mut context.uc_mcontext).cast::<Frame>() };
    // SAFETY: the processor has fetched this instruction.
    let instruction = unsafe { (frame.pc as *const u32).read() };
    let store = store::aarch64::execute(instruction, &mut frame.general, &frame.vectors.registers)?;
    frame.pc += size_of::<u32>() as u64;
    Some(store)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adjacent_windows_count_as_a_mapping_each() {
        const COUNT: usize = 4;
        let (page, flags) = (system::page_size(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the windows replace a new mapping, of which only the test knows.
        let base = unsafe {
            let base = system::map(std::ptr::null_mut(), COUNT * page, 0, flags, -1).unwrap();
            for index in 0..COUNT {
                let at = (base as usize + index * page) as *mut c_void;
                map(at, page, libc::MAP_FIXED, FileId(1), Register::DirectWqe(0)).unwrap();
            }
            base as usize
        };
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        for start in (0..COUNT).map(|index| base + index * page) {
            let range = format!("{start:x}-{:x} ", start + page);
            assert!(maps.contains(&range), "no {range}in\n{maps}");
        }
    }
}
