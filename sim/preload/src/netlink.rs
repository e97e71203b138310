//! RDMA netlink. The program gets a `NETLINK_USERSOCK` socket, so that all but sending
//! works by itself. Nobody listens at the kernel's port there. So a send is refused, and we then answer it.

use std::ffi::{c_int, c_void};
use std::mem;

use hns_sim_protocol::{NETLINK_BYTES, Request};
use libc::{size_t, sockaddr_nl, ssize_t};

use crate::channel;
use crate::files::{self, NETLINK_MARK};
use crate::system::{self, Errno, Result, check, hide, next, report};

/// If a send on `fd` has `failed` because it was to the kernel's RDMA netlink, queues the answer on that socket.
fn answer(fd: c_int, failed: ssize_t, request: *const c_void, length: size_t) -> ssize_t {
    let is_refused = failed == -1 && Errno::last() == Errno(libc::ECONNREFUSED);
    if !is_refused || files::mark_of(fd) != Some(NETLINK_MARK) {
        return failed;
    }
    let deliver = || -> Result<ssize_t> {
        // SAFETY: zeros are a valid address.
        let (mut own, mut size): (sockaddr_nl, _) = (
            unsafe { mem::zeroed() },
            size_of::<sockaddr_nl>() as libc::socklen_t,
        );
        // SAFETY: `size` is that of `own`.
        check(unsafe { libc::getsockname(fd, (&raw mut own).cast(), &mut size) })?;
        let mut answer = [0u8; NETLINK_BYTES];
        let bytes = channel::call(&Request::Netlink {
            address: request as u64,
            length: length as u64,
            port_id: own.nl_pid,
            answer: answer.as_mut_ptr() as u64,
        })?;
        // SAFETY: the answer has that many bytes, and `size` is that of `own`.
        check(unsafe {
            libc::syscall(
                libc::SYS_sendto,
                fd,
                answer.as_ptr(),
                bytes,
                0,
                &raw const own,
                size,
            )
        })?;
        Ok(length as ssize_t)
    };
    report(deliver())
}

hide! {
    fn socket: (domain: c_int, kind: c_int, protocol: c_int) -> c_int, real {
        match (domain, protocol, system::directory()) {
            (libc::AF_NETLINK, libc::NETLINK_RDMA, Some(_)) => {
                report(check(real(domain, kind, libc::NETLINK_USERSOCK)).and_then(|fd| files::mark(fd, NETLINK_MARK)))
            }
            _ => real(domain, kind, protocol),
        }
    }

    fn send: (fd: c_int, bytes: *const c_void, length: size_t, flags: c_int) -> ssize_t, real {
        answer(fd, real(fd, bytes, length, flags), bytes, length)
    }

    fn sendto: (fd: c_int, bytes: *const c_void, length: size_t, flags: c_int, to: *const c_void, size: u32) -> ssize_t, real {
        answer(fd, real(fd, bytes, length, flags, to, size), bytes, length)
    }

    fn sendmsg: (fd: c_int, message: *const libc::msghdr, flags: c_int) -> ssize_t, real {
        match real(fd, message, flags) {
            -1 if Errno::last() == Errno(libc::ECONNREFUSED) && (*message).msg_iovlen == 1 => {
                answer(fd, -1, (*(*message).msg_iov).iov_base, (*(*message).msg_iov).iov_len)
            }
            sent => sent,
        }
    }
}
