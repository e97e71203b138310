//! The neighbour table, which older providers consult for an address handle's MAC address.

use std::ffi::{c_int, c_void};

use hns_sim_protocol::PORT_MAC;

const NO_VLAN: u16 = 0xffff;

/// Hides libibverbs's function, which would ask the real kernel and get the zeros of `lo`. Every
/// destination that `hns-sim` has accepted for an address handle is the port itself.
#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn ibv_resolve_eth_l2_from_gid(
    _context: *mut c_void,
    _address: *mut c_void,
    mac: &mut std::mem::MaybeUninit<[u8; 6]>,
    vlan: Option<&mut std::mem::MaybeUninit<u16>>,
) -> c_int {
    mac.write(PORT_MAC);
    if let Some(vlan) = vlan {
        vlan.write(NO_VLAN);
    }
    0
}
