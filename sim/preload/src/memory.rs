//! Touching memory that may not be there. The kernel does the touching, and says EFAULT.

use crate::system::{Errno, Result, check, page_size};

/// Whether the 32-bit word at `address` holds `value`.
pub fn holds(address: usize, value: u32) -> Result<bool> {
    const COMPARE: i32 = libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel checks the address, and with both counts zero it only compares.
    match check(unsafe {
        libc::syscall(libc::SYS_futex, address, COMPARE, 0, 0usize, address, value)
    }) {
        Ok(_) => Ok(true),
        Err(Errno(libc::EAGAIN)) => Ok(false),
        Err(errno) => Err(errno),
    }
}

/// Atomically adds zero to the 32-bit word at `address`.
fn dirty(address: usize) -> Result<()> {
    const OPERATE: i32 = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0);
    // SAFETY: the kernel checks the address, and the word keeps its value. A waiter may be woken,
    // which the futex interface allows at any time.
    check(unsafe {
        libc::syscall(
            libc::SYS_futex,
            address,
            OPERATE,
            0,
            0usize,
            address,
            add_zero,
        )
    })
    .map(drop)
}

/// Faults in the pages of a range, as pinning does: EFAULT if one is absent or lacks the access.
pub fn populate(address: usize, length: usize, writable: bool) -> Result<()> {
    let fault = Errno(libc::EFAULT);
    let end = address.checked_add(length).ok_or(fault)?;
    let start = address - address % page_size();
    let advice = if writable {
        libc::MADV_POPULATE_WRITE
    } else {
        libc::MADV_POPULATE_READ
    };
    // SAFETY: the kernel checks the range, and this advice changes no byte.
    match check(unsafe { libc::madvise(start as *mut _, end - start, advice) }) {
        Ok(_) => Ok(()),
        // Either a page lacks the access, or the kernel is older than this advice (Linux 5.14).
        Err(Errno(libc::EINVAL)) => touch_each_page(start..end, writable).map_err(|_| fault),
        Err(_) => Err(fault),
    }
}

fn touch_each_page(range: std::ops::Range<usize>, writable: bool) -> Result<()> {
    range.step_by(page_size()).try_for_each(|page| {
        if writable {
            dirty(page)
        } else {
            holds(page, 0).map(drop)
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_populated_only_with_the_access_they_have() {
        let page = page_size();
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new mapping, of which only the test knows: writable, read-only and inaccessible.
        let base = unsafe {
            let base = libc::mmap(
                std::ptr::null_mut(),
                3 * page,
                libc::PROT_NONE,
                flags,
                -1,
                0,
            );
            libc::mprotect(base, 2 * page, libc::PROT_READ);
            libc::mprotect(base, page, libc::PROT_READ | libc::PROT_WRITE);
            base.cast::<u32>().write(7);
            base as usize
        };
        for (pages, writable, allowed) in [
            (1, true, true),
            (2, true, false),
            (2, false, true),
            (3, false, false),
        ] {
            let expected = if allowed {
                Ok(())
            } else {
                Err(Errno(libc::EFAULT))
            };
            assert_eq!(populate(base + 1, pages * page - 1, writable), expected);
            assert_eq!(
                touch_each_page(base..base + pages * page, writable),
                expected
            );
        }
        assert_eq!(holds(base, 7), Ok(true));
        assert_eq!(holds(base, 8), Ok(false));
    }
}
