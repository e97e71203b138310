//! A consumer in the kernel: iSER, with the guest as both initiator and target.

use crate::device::reset_card;
use crate::guest::Guest;

/// A portal on every address outlives the device.
const EXPORT: &str = r#"
mount -t configfs config /sys/kernel/config
truncate -s $SIZE /dev/shm/disk

store=/sys/kernel/config/target/core/fileio_0/disk
group=/sys/kernel/config/target/iscsi/$TARGET/tpgt_1
mkdir -p $store $group/lun/lun_0 $group/np/0.0.0.0:3260
echo fd_dev_name=/dev/shm/disk,fd_dev_size=$SIZE,fd_buffered_io=1 >$store/control
echo 1 >$store/enable
ln -s $store $group/lun/lun_0/disk
echo 1 >$group/np/0.0.0.0:3260/iser
echo 0 >$group/attrib/authentication
echo 0 >$group/attrib/demo_mode_write_protect
echo 1 >$group/attrib/generate_node_acls
echo 1 >$group/enable
"#;

/// The initiator registers data that it sends along with a command, and does not tell the target the key.
/// It would then have to invalidate the region itself, which the chips cannot.
const LOG_IN: &str = r#"
node() { iscsiadm -m node -T $TARGET -p 192.0.2.1:3260 -I iser "$@"; }
mkdir -p /run/lock
echo InitiatorName=iqn.2000-01.example:guest >/etc/iscsi/initiatorname.iscsi
iscsid -f &
daemon=$!
eventually grep -q ISCSIADM /proc/net/unix
node -o new
node -o update -n node.session.iscsi.ImmediateData -v No -n node.session.iscsi.InitialR2T -v Yes
node --login
eventually test -b /dev/sda
"#;

/// The small blocks make each region of the initiator's pool serve many times.
const ROUNDS: &str = r#"
round() {
    head -c $SIZE /dev/urandom >/dev/shm/written
    dd if=/dev/shm/written of=/dev/sda bs=$1 oflag=direct status=none
    dd if=/dev/sda of=/dev/shm/read bs=$1 iflag=direct status=none
    cmp /dev/shm/written /dev/shm/disk
    cmp /dev/shm/written /dev/shm/read
}

disk_works() {
    count_packets
    round 1M
    round 8K
    packets_cover $((4 * SIZE))
}

rounds() {
    until [ -e "$1" ]; do
        round 64K
        echo progress
    done
    echo ended by the stop file
}

failures() { dmesg | grep -c 'detected conn error' || true; }
"#;

/// The session connects again by itself, and SCSI repeats the commands that were under way.
pub fn iser_reads_back_what_it_wrote_through_a_reset(guest: &mut Guest) {
    let reset = reset_card();
    guest.run(&format!(
        r#"SIZE=$((4 << 20)) TARGET=iqn.2000-01.example:disk
        {EXPORT}{LOG_IN}{ROUNDS}
        # A failed request would be hidden by a new connection and a retry.
        disk_works
        test "$(failures)" = 0
        start_flow rounds
        {reset}
        traffic_flows
        stop_traffic
        at_reset=$(failures)
        test "$at_reset" != 0
        disk_works
        test "$(failures)" = "$at_reset"
        node --logout
        # In an orderly exit it would signal this shell too.
        kill -KILL $daemon
        "#
    ));
}
