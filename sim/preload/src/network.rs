//! What the real kernel cannot say of the cards' network: their interfaces and their MAC addresses.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ptr::null_mut;
use std::sync::OnceLock;

use hns_sim_protocol::{MOST_CARDS, VERBS_NODE, address, mac};
use libc::{ifaddrs, sockaddr_in};

use crate::system::{self, Errno, hide, keeping_errno, next};

const NO_VLAN: u16 = 0xffff;

/// Aliases of `lo`, so that the kernel knows the names.
const NAMES: [&CStr; MOST_CARDS as usize] = [
    c"lo:hns0", c"lo:hns1", c"lo:hns2", c"lo:hns3", c"lo:hns4", c"lo:hns5", c"lo:hns6", c"lo:hns7",
];

/// Hides libibverbs's function, which older providers ask for an address handle's MAC address. It would
/// get the zeros of `lo`. Each destination that `hns-sim` has accepted is a card. The address starts with it.
#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn ibv_resolve_eth_l2_from_gid(
    _context: *mut c_void,
    destination: &[u8; 16],
    found: &mut MaybeUninit<[u8; 6]>,
    vlan: Option<&mut MaybeUninit<u16>>,
) -> c_int {
    let is_ipv4 = Ipv6Addr::from(*destination).to_ipv4_mapped().is_some();
    found.write(mac(if is_ipv4 {
        destination[15].wrapping_sub(1)
    } else {
        destination[14]
    }));
    if let Some(vlan) = vlan {
        vlan.write(NO_VLAN);
    }
    0
}

fn has_card(card: u8) -> bool {
    let mut buffer = [0; 160];
    let path = system::join(&mut buffer, &[VERBS_NODE.as_bytes(), &[b'0' + card]]);
    // SAFETY: it is a C string.
    path.is_some_and(|path| unsafe { libc::access(path.as_ptr(), libc::F_OK) } == 0)
}

fn socket_address(ip: Ipv4Addr) -> sockaddr_in {
    sockaddr_in {
        sin_family: libc::AF_INET as libc::sa_family_t,
        sin_port: 0,
        sin_addr: libc::in_addr {
            s_addr: ip.to_bits().to_be(),
        },
        sin_zero: [0; 8],
    }
}

/// A list with an interface for each card. It is never freed: `freeifaddrs` frees only the block that
/// starts a list. The cards are not marked as loopbacks, which programs pass over.
fn interfaces() -> *mut ifaddrs {
    static FIRST: OnceLock<usize> = OnceLock::new();
    let leak = |ip| Box::into_raw(Box::new(socket_address(ip))).cast();
    let prepend = |next, card: u8| {
        Box::into_raw(Box::new(ifaddrs {
            ifa_next: next,
            ifa_name: NAMES[usize::from(card)].as_ptr().cast_mut(),
            ifa_flags: (libc::IFF_UP | libc::IFF_RUNNING) as u32,
            ifa_addr: leak(address(card)),
            ifa_netmask: leak(Ipv4Addr::new(255, 0, 0, 0)),
            ifa_ifu: null_mut(),
            ifa_data: null_mut(),
        }))
    };
    let cards = || (0..MOST_CARDS).rev().filter(|&card| has_card(card));
    *FIRST.get_or_init(|| cards().fold(null_mut(), prepend) as usize) as *mut ifaddrs
}

/// Answers a `SIOCGIFADDR` that the kernel has refused, if it names a card's interface.
///
/// # Safety
/// `request` is the call's argument, and errno its error.
pub unsafe fn give_address(request: *mut libc::ifreq) -> c_int {
    // SAFETY: with this error the kernel has read the request, and has found a terminated name in it.
    let request = (Errno::last() == Errno(libc::EADDRNOTAVAIL)).then(|| unsafe { &mut *request });
    let answer = |request: &mut libc::ifreq| {
        let name = request.ifr_name.map(|byte| byte.to_ne_bytes()[0]);
        let is_named = |&card: &u8| name.starts_with(NAMES[usize::from(card)].to_bytes_with_nul());
        let card = (0..MOST_CARDS)
            .find(is_named)
            .filter(|&card| keeping_errno(|| has_card(card)))?;
        // SAFETY: the union has room for an address.
        unsafe {
            (&raw mut request.ifr_ifru)
                .cast::<sockaddr_in>()
                .write(socket_address(address(card)))
        };
        Some(0)
    };
    request.and_then(answer).unwrap_or(-1)
}

hide! {
    fn getifaddrs: (list: *mut *mut ifaddrs) -> c_int, real {
        let result = real(list);
        if result == 0 && system::directory().is_some() && !(*list).is_null() {
            let mut last = *list;
            while !(*last).ifa_next.is_null() {
                last = (*last).ifa_next;
            }
            (*last).ifa_next = keeping_errno(interfaces);
        }
        result
    }
}
