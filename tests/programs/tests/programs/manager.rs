//! Programs that connect through librdmacm, or look for the device in sysfs.

use std::fs;
use std::process::Command;

use hns_test_support::{Chip, Provider, Run, Sim};

use crate::served::{Served, pair_passes};
use crate::stage::{Stage, compile, every_hip09, every_sim, source};

/// The guest's tests hold Linux to the same transcript.
#[test]
fn the_events_are_those_of_linux() {
    let program = compile("manager.c", &["-lrdmacm", "-libverbs"]);
    for sim in every_hip09() {
        let output = Stage::new(&sim, &program, 1)
            .with("127.0.0.1 127.0.0.99 slow")
            .run();
        assert_eq!(
            output.stdout,
            fs::read_to_string(source("manager.txt")).unwrap()
        );
    }
}

#[test]
fn rdma_cores_examples_and_perftest_connect() {
    for sim in every_sim() {
        let rping = "rping -c -a localhost -C 10 -V -v";
        pair_passes(&sim, "rping -s -C 10 -V", rping, "rdma-ping-9");
        // Each of the others is a client if it is given an address.
        let passes = |server, address, expected| {
            pair_passes(&sim, server, &format!("{server} {address}"), expected);
        };
        passes("ucmatose -c 3", "-s 127.0.0.1", "return status 0");
        passes("ucmatose -m", "-s 127.0.0.1", "return status 0");
        passes(
            "rstream -T v -T b -S 5000 -I 2 -C 20",
            "-s 127.0.0.1",
            "custom",
        );
        passes("ib_write_bw -R -F -n 20", "127.0.0.1", " 65536 ");
        if sim.chip == Chip::Hip09 {
            passes("udaddy -c 2", "-s 127.0.0.1", "return status 0");
        }
    }
}

#[test]
fn a_connection_crosses_from_one_card_to_the_other() {
    let sim = Sim::new(Chip::Hip09, Provider::Rust).option("--cards", "2");
    let client = "rping -c -I 127.0.0.1 -a 127.0.0.2 -C 10 -V -v";
    pair_passes(
        &sim,
        "rping -s -a 127.0.0.2 -C 10 -V",
        client,
        "rdma-ping-9",
    );
    let client = "udaddy -b 127.0.0.2 -s 127.0.0.1";
    pair_passes(&sim, "udaddy -b 127.0.0.1", client, "return status 0");
}

#[test]
fn fio_and_libfabric_move_checked_data() {
    // fio allows no RNR retry, so the receiver must be ready for every message.
    let fio = "fio --name=a --thread --ioengine=rdma --port=PORT --bs=4k --size=256k --verb=send \
               --verify=crc32c --verify_state_save=0";
    for sim in every_hip09() {
        let reader = format!("{fio} --rw=read --iodepth=64");
        let writer = format!("{fio} --rw=write --do_verify=0 --hostname=127.0.0.1");
        pair_passes(&sim, &reader, &writer, "io=256KiB");

        // C libhns 44 refuses inline data that it has granted, here as in the guest.
        let setting = match sim.provider {
            Provider::Rust => "",
            Provider::System => "FI_VERBS_INLINE_SIZE=64",
        };
        // An end that loses libfabric's race at exit never ends by itself.
        let start = format!("env {setting} timeout 60 stdbuf -oL");
        for endpoint in ["msg", "rdm"] {
            let [server, client] = ["-B PORT", "-P PORT 127.0.0.1"].map(|end| {
                format!("{start} fi_pingpong -p verbs -e {endpoint} -c -I 3 -S 65536 {end}")
            });
            pair_passes(&sim, &server, &client, "64k");
        }
    }
}

#[test]
fn sysfs_shows_each_card_and_its_link() {
    let served = Served::start(&Sim::new(Chip::Hip09, Provider::Rust).option("--cards", "2"));
    assert_eq!(served.control("hns_1 link down"), "ok");
    let script = "/usr/sbin/ibstat && ls -l /sys/class/infiniband /dev/infiniband && cd /sys/class/infiniband/hns_1 && \
                  cat ports/1/gids/3 /sys/class/infiniband/*/device/numa_node && realpath /sys/class/infiniband/hns_1/device";
    let output = served
        .sim
        .command("bash")
        .args(["-c", script])
        .run()
        .success();
    for expected in [
        "CA 'hns_1'",
        "State: Active",
        "State: Down",
        "uverbs1",
        "ffff:7f00:0002",
        "/hns-sim.1\n",
    ] {
        assert!(
            output.stdout.contains(expected),
            "no {expected} in {output}"
        );
    }
    served.stop();
}

#[test]
fn the_first_device_is_the_first_card() {
    let sim = Sim::new(Chip::Hip08, Provider::Rust).option("--cards", "8");
    let output = sim.command("ibv_devinfo").run().success();
    let values = |name| {
        let lines = output.stdout.lines();
        lines.filter_map(move |line| Some(line.trim().strip_prefix(name)?.trim()))
    };
    let expected = (0..8).map(|card| (format!("hns_{card}"), format!("0068:6eff:fe73:0{card}01")));
    let found = values("hca_id:").zip(values("node_guid:"));
    assert!(
        found
            .map(|(name, guid)| (name.into(), guid.into()))
            .eq(expected),
        "{output}"
    );
}

#[test]
fn each_address_of_the_host_leads_to_the_first_card() {
    let addresses = Command::new("ip")
        .args(["-4", "-oneline", "address"])
        .run()
        .success();
    let sim = Sim::new(Chip::Hip08, Provider::Rust);
    for line in addresses.stdout.lines() {
        let address = line
            .split([' ', '/'])
            .skip_while(|&word| word != "inet")
            .nth(1)
            .unwrap();
        let rping = format!("rping -a {address} -C 3 -V -v");
        let [server, client] = ["-s", "-c"].map(|end| format!("{rping} {end}"));
        pair_passes(&sim, &server, &client, "rdma-ping-2");
    }
}

/// The guest's tests have recorded these from Linux, and compare 200 seeds.
#[test]
fn random_calls_get_the_answers_of_linux() {
    let program = compile("sequences.c", &["-lrdmacm", "-libverbs"]);
    let sim = Sim::new(Chip::Hip09, Provider::Rust);
    let output = Stage::new(&sim, &program, 1).with("127.0.0.1 0 5").run();
    assert_eq!(
        output.stdout,
        fs::read_to_string(source("sequences.txt")).unwrap()
    );
}
