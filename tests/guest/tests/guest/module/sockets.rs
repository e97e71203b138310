//! Consumers in the kernel that offer sockets: RDS and SMC-R, with the guest at both ends.

use crate::device::reset_card;
use crate::guest::Guest;

/// SMC falls back to TCP without a word, so the card's packets have to cover the bytes.
const SOCKETS: &str = r#"
start_sockets() {
    count_packets
    start_flow hns-sockets "$1" "$2" "$2"
}

stop_sockets() {
    stop_traffic
    packets_cover "$(tail -n 1 /tmp/traffic | grep -o '[0-9]*')"
}

sockets_work() {
    start_sockets "$@"
    stop_sockets
}
"#;

/// Leaves RDS unloaded, since it can outlive the stock driver's device.
pub fn rds_carries_checked_messages(guest: &mut Guest) {
    guest.run(&format!(
        "{SOCKETS}
        sockets_work rds 192.0.2.1
        rmmod rds_rdma
        "
    ));
}

/// RDS connects again by itself, and repeats what was not acknowledged.
pub fn rds_loses_no_message_in_a_reset(guest: &mut Guest) {
    let reset = reset_card();
    guest.run(&format!(
        "{SOCKETS}
        start_sockets rds 192.0.2.1
        {reset}
        traffic_flows
        stop_traffic
        sockets_work rds 192.0.2.1
        "
    ));
}

/// RDS does not repeat an RDMA operation, so none is under way at the reset.
pub fn rds_writes_to_regions_before_and_after_a_reset(guest: &mut Guest) {
    let reset = reset_card();
    guest.run(&format!(
        "{SOCKETS}
        sockets_work rds-rdma 192.0.2.1
        {reset}
        sockets_work rds-rdma 192.0.2.1
        "
    ));
}

/// A connection ends with its only link.
pub fn smc_carries_a_checked_stream_before_and_after_a_reset(guest: &mut Guest) {
    let reset = reset_card();
    guest.run(&format!(
        "{SOCKETS}
        sockets_work smc 127.0.0.1
        start_sockets smc 127.0.0.1
        {reset}
        traffic_ends_by 'an error'
        sockets_work smc 127.0.0.1
        "
    ));
}
