//! What services, their containers and their test scripts ask of the machine.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use hns_test_support::{Chip, Provider, Run, Sim, dist, full};
use nix::unistd::Uid;

use crate::examples;
use crate::served::{Served, pair_passes};
use crate::stage::{Stage, compile, every_hip09};

fn ours() -> Sim {
    Sim::new(Chip::Hip09, Provider::Rust)
}

#[test]
fn a_daemon_recovers_from_a_reset_and_posts_in_a_handler() {
    let program = compile("daemon.c", &["-lrdmacm", "-libverbs"]);
    for sim in every_hip09() {
        Stage::new(&sim, &program, 2)
            .with("recover 127.0.0.1")
            .run();
    }
    Stage::new(&ours(), &program, 1)
        .with("post_in_a_handler 127.0.0.1")
        .run();
    for case in [
        "post_with_every_signal_blocked",
        "destroy_beside_an_unread_event",
        "write_an_event",
        "find_the_second_cards_address",
    ] {
        ours()
            .option("--cards", "2")
            .command(&program)
            .args([case, "127.0.0.2"])
            .run()
            .success();
    }
}

/// Only root can become another user, so anyone else is root in a user namespace of the subordinate ids.
#[test]
fn a_daemon_may_drop_root_first() {
    let (program, copy) = (
        compile("daemon.c", &["-lrdmacm", "-libverbs"]),
        tempfile::tempdir().unwrap(),
    );
    fs::set_permissions(&copy, fs::Permissions::from_mode(0o755)).unwrap();
    Command::new("cp")
        .arg("-a")
        .arg(dist("."))
        .arg(copy.path())
        .run()
        .success();
    let mut command = Command::new("unshare");
    command.args(
        (!Uid::effective().is_root())
            .then_some(["--map-auto", "--map-root-user"])
            .iter()
            .flatten(),
    );
    command
        .arg(copy.path().join("bin/hns-sim"))
        .arg("--require-traffic")
        .arg(&program)
        .args(["drop_root", "127.0.0.1"]);
    let private = copy.path().join("private");
    fs::create_dir(&private).unwrap();
    fs::set_permissions(&private, fs::Permissions::from_mode(0o700)).unwrap();
    let output = command
        .env("TMPDIR", private)
        .env("LD_DEBUG", "files")
        .run()
        .success();
    assert!(
        output.stderr.contains(&format!(
            "calling init: {}/lib/libhns",
            copy.path().display()
        )),
        "{output}"
    );
}

#[test]
fn direct_wqe_follows_the_provider_that_has_the_device() {
    let sim = Sim::new(Chip::Hip09, Provider::System);
    let pingpong = format!(
        "-u HNS_PROVIDER ibv_rc_pingpong -d hns_0 -g 3 -c -n {}",
        examples::ITERATIONS
    );
    examples::check(&Stage::pair(&sim, "env", &pingpong).run());
}

#[test]
fn rdma_lists_each_device_and_link() {
    let served = Served::start(&ours().option("--cards", "2"));
    assert_eq!(served.control("hns_1 link down"), "ok");
    let script = "rdma dev; rdma link; rdma -j link show hns_1/1; rdma -j dev show hns_0";
    let output = served
        .sim
        .command("sh")
        .args(["-ec", script])
        .run()
        .success();
    for expected in [
        "1: hns_1: node_type ca",
        "link hns_0/1 state ACTIVE physical_state LINK_UP netdev lo",
        r#""ifname":"hns_1","port":1,"state":"DOWN""#,
        r#""node_guid":"0068:6eff:fe73:0001""#,
    ] {
        assert!(
            output.stdout.contains(expected),
            "no {expected} in {output}"
        );
    }
    served.stop();
}

#[test]
fn a_server_on_the_recommended_address_keeps_its_port() {
    let rping = "rping -a 127.0.1.1 -C 3 -V -v";
    pair_passes(
        &ours(),
        &format!("{rping} -s"),
        &format!("{rping} -c"),
        "rdma-ping-2",
    );
    let mut info = ours().command("fi_info");
    let output = info
        .args([
            "-p",
            "verbs",
            "-t",
            "FI_EP_MSG",
            "-v",
            "-n",
            "127.0.1.1",
            "-P",
            "7471",
        ])
        .run()
        .success();
    assert!(output.stdout.contains("://127.0.1.1:7471"), "{output}");
}

#[test]
fn a_container_that_the_simulator_cannot_serve_is_told_why() {
    let place = tempfile::tempdir().unwrap();
    let script = r#"
        unshare --pid --fork --kill-child --mount-proc "$0" --serve "$1" &
        "$0" --attach "$1" ibv_devinfo; echo "status $?"
        # This refusal comes only after the 10 seconds that a simulator may take to start.
        $2 && unshare --mount sh -c 'mount -t tmpfs none "$(dirname "$(readlink "$1/hns-sim")")" && "$0" --attach "$1" true' "$0" "$1"
        kill -KILL $!
    "#;
    let (mut command, private) = (Command::new("unshare"), tempfile::tempdir().unwrap());
    command
        .args(["--map-root-user", "sh", "-c", script])
        .arg(dist("bin/hns-sim"))
        .arg(place.path())
        .arg(full().to_string());
    let output = command.env("TMPDIR", private.path()).run();
    assert_eq!(output.stdout, "status 125\n", "{output}");
    assert!(
        output.stderr.contains("one PID namespace") && output.stderr.contains("TMPDIR") == full(),
        "{output}"
    );
}

#[test]
fn a_container_needs_its_own_proc_and_gets_no_low_port() {
    for (namespace, command, why) in [
        ("--pid", "true", "/proc is not that of this PID namespace"),
        (
            "--mount",
            "rping -s -a 127.0.1.1 -p 80",
            "Permission denied",
        ),
    ] {
        let mut unshare = Command::new("unshare");
        unshare
            .args(["--map-root-user", "--fork", namespace])
            .arg(dist("bin/hns-sim"));
        let output = unshare.args(command.split(' ')).run();
        assert!(output.stderr.contains(why), "{output}");
    }
}

#[test]
fn a_run_without_traffic_is_pointed_out() {
    let served = Served::start(&ours());
    for sim in [ours(), served.sim.clone()] {
        let strict = sim.switch("--require-traffic");
        for (program, has_opened) in [("true", false), ("ibv_devinfo", true)] {
            let output = strict.command(program).run();
            assert!(
                output.status.code() == Some(125) && output.stderr.contains("no send request has"),
                "{output}"
            );
            assert_eq!(
                output.stderr.contains("no process has opened the card"),
                !has_opened,
                "{output}"
            );
        }
        examples::check(&examples::stage(&strict, "ibv_rc_pingpong", "").run());
    }
    served.stop();
}
