//! The device's life under a kernel: probe, link, reset, removal.

use hns_test_support::Chip;

use crate::guest::{Driver, Guest};

pub fn the_port_is_active(guest: &mut Guest) {
    let info = guest.run("ibv_devinfo -v -d hns_0");
    let version = match guest.machine.chip {
        Chip::Hip08 => "0x100",
        Chip::Hip09 => "0x130",
    };
    for expected in ["PORT_ACTIVE", "::ffff:192.0.2.1, RoCE v2", version] {
        assert!(info.contains(expected), "no {expected} in\n{info}");
    }
}

pub fn the_drivers_probe_without_an_error(guest: &mut Guest) {
    let log = guest.run("dmesg -r");
    let is_warning_or_worse = |line: &&str| ("<0>"..="<4>").contains(&line.get(..3).unwrap_or(""));
    let errors = log.lines().filter(is_warning_or_worse);
    // Linux 6.1 reads newer firmware's set of congestion controls as a number, and says so.
    let is_ours =
        |line: &&str| line.contains("hns3 ") && !line.contains("invalid type(15) for congestion");
    let errors: Vec<_> = errors.filter(is_ours).collect();
    assert!(
        log.contains("hclge driver initialization finished"),
        "{log}"
    );
    assert_eq!(errors, [""; 0]);
    if guest.machine.driver == Driver::Stock {
        // A module that Debian has not built and signed would taint the kernel.
        assert_eq!(guest.run("cat /proc/sys/kernel/tainted"), "0\n");
    }
}

/// There are more pings than either ring has descriptors.
pub fn the_neighbour_answers_ping(guest: &mut Guest) {
    guest.expect(
        "ping -q -A -c 300 -s 1401 -W 60 192.0.2.2",
        " 0% packet loss",
    );
}

pub fn the_drivers_unload_and_load_again(guest: &mut Guest) {
    guest.run(
        r#"
        rmmod "$HNS_DRIVER"
        test ! -e /sys/class/infiniband/hns_0
        device_works
        rmmod "$HNS_DRIVER" hns3 hclge $(grep -o ^hclge_common /proc/modules) hnae3
        test ! -e /sys/class/net/eth0
        device_works
        "#,
    );
}

/// The sender tries eight times, four seconds apart.
pub fn traffic_outlasts_a_short_loss_of_the_link(guest: &mut Guest) {
    guest.run(
        "
        start_traffic 20
        set-link down
        eventually port_is DOWN
        set-link up
        eventually port_is ACTIVE
        traffic_flows
        stop_traffic
        ",
    );
}

pub fn a_long_loss_of_the_link_fails_each_request_once(guest: &mut Guest) {
    guest.run(
        "
        start_traffic 14
        set-link down
        traffic_ends_by RETRY_EXC_ERR
        eventually port_is DOWN
        set-link up
        device_works
        ",
    );
}

pub fn a_function_reset_gives_the_fatal_event(guest: &mut Guest) {
    guest.run(
        "
        start_traffic 18
        ethtool --reset eth0 dedicated
        traffic_ends_by 'the fatal event'
        device_works
        ",
    );
}

pub fn removing_the_device_gives_the_fatal_event(guest: &mut Guest) {
    guest.run(
        "
        start_traffic 18
        echo 1 >/sys/class/net/eth0/device/remove
        traffic_ends_by 'the fatal event'
        echo 1 >/sys/bus/pci/rescan
        device_works
        ",
    );
}
