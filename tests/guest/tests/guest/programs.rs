//! Other people's programs, unmodified, and our black-box suite.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use hns_test_support::{Chip, Provider, Run, Sim, full, retry_known_races, workspace_root};
use xtask::cross::Toolchain;

use crate::guest::{Driver, Guest};

/// perftest 25.01 asks an mlx5 question of any device before it uses `ibv_wr_*`.
const PERFTEST: &str = "-d hns_0 -x 3 -F --use_old_post_send";
const PINGPONG: &str = "-d hns_0 -g 3 -c -n 20";

fn suite(guest: &mut Guest, filters: &str) {
    let provider = guest.machine.provider.name();
    let report = guest.run(&format!("hns-verbs-suite --provider {provider} {filters}"));
    print!(
        "[{}] ",
        report.trim_end().lines().last().unwrap_or_default()
    );
}

/// The suite fails unless the provider that it is told of owns `post_send`. If that is ours, the
/// C provider is then removed, so that no later program can fall back on it.
pub fn the_chosen_provider_moves_data_intact(guest: &mut Guest) {
    suite(guest, "data::");
    if guest.machine.provider == Provider::Rust {
        guest.run("remove_c_provider");
    }
}

/// The vendor's whole stack has its say on the model even in a guest that is about ours.
pub fn the_c_provider_moves_data_when_ours_stands_aside(guest: &mut Guest) {
    guest
        .run("as_vendor provider env HNS_PROVIDER=system hns-verbs-suite --provider system data::");
}

pub fn the_verbs_suite_passes(guest: &mut Guest) {
    guest.offer_memory_windows();
    suite(guest, "");
}

/// Limits on locked memory are the kernel's here, and so are the methods that only our driver has.
pub fn dca_serves_real_workloads(guest: &mut Guest) {
    let cases = "workloads::unsignalled workloads::receive_queues workloads::regions workloads::sixty_four workloads::what_can";
    // This one counts attaches, and so fails if the provider has not recognised our driver.
    let kept = "rings::qp_with_a_receive_queue";
    let report = guest.run(&format!("hns-verbs-suite --provider rust {cases} {kept}"));
    let has_dca = report.ends_with("absent: {}\n");
    assert_eq!(has_dca, guest.machine.driver == Driver::Rust, "{report}");
    if has_dca {
        let pools = "cat /sys/kernel/debug/hns_roce_rs/*/dca";
        let report = guest.run(&format!(
            "HNS_DCA=1 ibv_rc_pingpong {PINGPONG} >/dev/null &
             server=$!
             eventually server_is_ready
             {pools} | grep qps=1
             ibv_rc_pingpong {PINGPONG} localhost
             wait $server"
        ));
        assert!(report.contains("command=\"ibv_rc_pingpong\""), "{report}");
    }
}

pub fn hnsctl_names_what_is_wrong(guest: &mut Guest) {
    suite(guest, "inspection::");
}

pub fn the_self_test_passes(guest: &mut Guest) {
    let provider = guest.machine.provider.name();
    guest.expect("hnsctl self-test", &format!("provider       {provider} ("));
}

pub fn pingpongs_pass(guest: &mut Guest) {
    let mut runs = vec!["rc", "rc -e", "rc -s 1048576", "srq -q 4", "srq -q 4 -e"];
    // Debian 11's C provider lacks `ibv_wr_*`.
    let is_debian_11 = guest.machine.options().any(|it| it == "--suite=bullseye");
    if guest.machine.provider == Provider::Rust || !is_debian_11 {
        runs.push("rc -N");
    }
    if guest.machine.chip == Chip::Hip09 {
        runs.extend(["ud", "ud -e"]);
    }
    for run in runs {
        let (kind, options) = run.split_once(' ').unwrap_or((run, ""));
        let output = guest.run(&format!("pair ibv_{kind}_pingpong {PINGPONG} {options}"));
        assert_eq!(output.matches("20 iters in").count(), 2, "{output}");
        assert!(!output.contains("invalid data"), "{output}");
    }
}

fn perftest(guest: &mut Guest, program: &str, options: &str) {
    let output = guest.run(&format!("pair {program} {PERFTEST} {options}"));
    let mut results = output.lines().skip_while(|line| !line.contains("#bytes"));
    let is_result = |line: &str| line.trim_start().starts_with(|c: char| c.is_ascii_digit());
    assert!(results.any(is_result), "{output}");
}

pub fn perftest_passes(guest: &mut Guest) {
    each_perftest(guest, "-s 4096");
}

pub fn perftest_passes_at_every_size(guest: &mut Guest) {
    each_perftest(guest, "-a");
}

fn each_perftest(guest: &mut Guest, sizes: &str) {
    for measure in ["bw", "lat"] {
        for verb in ["write", "read", "send"] {
            perftest(
                guest,
                &format!("ib_{verb}_{measure}"),
                &format!("-n 5 {sizes}"),
            );
        }
        perftest(guest, &format!("ib_atomic_{measure}"), "-n 5");
    }
}

pub fn perftest_passes_with_each_option(guest: &mut Guest) {
    let mut options = vec!["--use-srq -s 4096", "-e", "-b", "-q 8", "-l 16"];
    if guest.machine.chip == Chip::Hip09 {
        options.extend(["-c UD -s 1024", "-c XRC"]);
    }
    for option in options {
        perftest(guest, "ib_send_bw", &format!("-n 64 {option}"));
    }
}

pub fn rping(guest: &mut Guest) {
    let rping = "rping -a 192.0.2.1 -C 10 -V -v";
    let script = format!("serve '{rping} -s' '{rping} -c'");
    retry_known_races(|| guest.expect(&script, "ping data: rdma-ping-9"));
}

pub fn the_connection_manager_connects(guest: &mut Guest) {
    rping(guest);
    retry_known_races(|| perftest(guest, "ib_write_bw", "-R -n 20"));
}

/// Builds one of the simulator's C programs for the guest. Returns its source file.
fn compile(guest: &Guest, name: &str) -> PathBuf {
    let source = workspace_root().join(format!("tests/programs/tests/programs/{name}.c"));
    let toolchain = Toolchain::fetch().expect("the guest's toolchain");
    let mut cc = toolchain.linker().gcc();
    cc.arg("-o").arg(guest.path(name)).arg(&source);
    cc.args(["-lrdmacm", "-libverbs", "-lpthread", "-lrt"])
        .run()
        .success();
    source
}

pub fn the_simulator_answers_random_calls_as_linux_does(guest: &mut Guest) {
    let (source, native) = (compile(guest, "sequences"), guest.path("sequences.native"));
    let mut cc = Command::new("cc");
    cc.arg("-o")
        .arg(&native)
        .arg(&source)
        .args(["-lrdmacm", "-libverbs"])
        .run()
        .success();
    let mut simulator = Sim::new(guest.machine.chip, Provider::Rust).command(native);
    let ours = simulator
        .args(["127.0.0.1", "0", "200"])
        .run()
        .success()
        .stdout;
    let linux = guest.run("sequences 192.0.2.1 0 200");
    assert!(
        linux.starts_with(
            &fs::read_to_string(source.with_extension("txt")).expect("the transcript")
        )
    );
    for (ours, linux) in ours.split("== ").zip(linux.split("== ")) {
        assert!(ours == linux, "hns-sim gives {ours}Linux gives {linux}");
    }
    assert_eq!(
        [ours, linux].map(|text| text.matches("== ").count()),
        [200; 2]
    );
}

/// The simulator is held to the same program.
pub fn a_daemon_drops_root_and_recovers_from_a_reset(guest: &mut Guest) {
    compile(guest, "daemon");
    guest.run(
        "daemon find_the_second_cards_address 192.0.2.11
         for case in drop_root post_in_a_handler post_with_every_signal_blocked destroy_beside_an_unread_event recover; do
             daemon $case 192.0.2.1
         done",
    );
}

/// The stock driver does not reset QP 1 for the move, and the model must bear that.
pub fn the_device_works_after_a_move_between_namespaces(guest: &mut Guest) {
    guest.run(
        "rdma system set netns exclusive
         ip netns add other
         rdma dev set hns_0 netns other
         ip netns delete other
         eventually test -e /sys/class/infiniband/hns_0",
    );
    rping(guest);
}

/// The simulator's connection manager is held to the same transcript.
pub fn the_connection_manager_gives_the_known_events(guest: &mut Guest) {
    let source = compile(guest, "manager");
    let (slow, known) = (
        if full() { "slow" } else { "" },
        fs::read_to_string(source.with_extension("txt")).expect("the transcript"),
    );
    let known = if full() {
        &known
    } else {
        known.split("== slow").next().expect("a first part")
    };
    assert_eq!(
        guest.run(&format!("manager 192.0.2.1 192.0.2.99 {slow}")),
        known
    );
}

pub fn traffic_passes_between_two_cards(guest: &mut Guest) {
    suite(guest, "--two-cards");
    for program in ["ib_write_bw", "ib_read_lat", "ib_send_bw", "ib_atomic_bw"] {
        let [server, client] = [0, 1].map(|card| {
            format!(
                "{program} {} -n 5",
                PERFTEST.replace("hns_0", &format!("hns_{card}"))
            )
        });
        guest.expect(
            &format!("serve '{server}' '{client} 192.0.2.1'"),
            "192:00:02:11",
        );
    }
    let rping = "rping -a 192.0.2.1 -C 10 -V -v";
    let script = format!("serve '{rping} -s' '{rping} -c -I 192.0.2.11'");
    retry_known_races(|| guest.expect(&script, "rdma-ping-9"));
}

pub fn libfabric_moves_checked_data(guest: &mut Guest) {
    // The default monitor patches libc's code. With 16 KiB pages, QEMU at times goes on running the old page.
    guest.expect(
        "FI_MR_CACHE_MONITOR=disabled pair fi_pingpong -p verbs -e msg -d hns_0 -c -I 5",
        "64k",
    );
}

/// The one-way tests ask for a QP with no send queue, which C libhns refuses.
pub fn qperf_passes(guest: &mut Guest) {
    let mut tests = vec!["rc_lat", "rc_bi_bw", "rc_rdma_write_lat"];
    if guest.machine.provider == Provider::Rust {
        tests.extend([
            "rc_bw",
            "rc_rdma_read_bw",
            "rc_rdma_read_lat",
            "rc_rdma_write_bw",
            "rc_rdma_write_poll_lat",
        ]);
        tests.extend([
            "rc_compare_swap_mr",
            "rc_fetch_add_mr",
            "ver_rc_compare_swap",
            "ver_rc_fetch_add",
        ]);
    }
    let client = format!("qperf 192.0.2.1 -cm1 -t 1 -to 60 {} quit", tests.join(" "));
    let output = guest.run(&format!("serve qperf '{client}'"));
    assert_eq!(output.matches(" = ").count(), tests.len(), "{output}");
}
