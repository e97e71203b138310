//! Our driver against the stock one, by what the device is told.

use hns_device::trace::Comparison;

use super::traced;
use crate::guest::{Driver, Machine};

/// The stock driver has memory windows up to Linux 6.16.
const SCRIPT: &str = r#"
rmmod "$HNS_DRIVER"
case "$HNS_DRIVER $(uname -r)" in
"hns_roce_rs 6.12."*) modprobe hns_roce_rs memory_windows=1 ;;
esac
start-hns
./hns-objects
"#;

pub fn the_device_is_told_what_the_stock_driver_tells_it(machine: &Machine) {
    let [stock, ours] = [Driver::Stock, Driver::Rust].map(|driver| {
        let machine = Machine {
            driver,
            ..machine.clone()
        };
        traced(&machine, &[], SCRIPT)
    });
    let agreed = Comparison::of_drivers()
        .compare(&stock, &ours)
        .expect("the stock driver's, then ours");
    print!("[{agreed} records] ");
    assert!(agreed > 300, "only {agreed} records");
}
