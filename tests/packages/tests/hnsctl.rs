//! `hnsctl` under `hns-sim`. What it changes on a system is tested in `hnsctl_switch`.

use std::process::Command;

use hns_test_support::{Chip, Output, Provider, Run, Sim, dist, reserve_port, workspace_root};
use serde_json::{Value, json};

fn hnsctl(sim: &Sim, arguments: &[&str]) -> Output {
    sim.command(dist("bin/hnsctl")).args(arguments).run()
}

fn ours() -> Sim {
    Sim::new(Chip::Hip09, Provider::Rust)
}

fn device(mut hnsctl: Command) -> Value {
    let output = hnsctl.args(["status", "--json"]).run().success();
    let status: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!(status["devices"].as_array().unwrap().len(), 1, "{output}");
    status["devices"][0].clone()
}

#[test]
fn status_says_why_there_is_no_dca() {
    let (old_chip, c) = (
        Sim::new(Chip::Hip08, Provider::Rust),
        Sim::new(Chip::Hip09, Provider::System),
    );
    let old_kernel = ours().disable("dca");
    for (sim, reason) in [
        (ours(), None),
        (old_chip, Some("it needs HIP09 or later")),
        (c, Some("it needs the Rust provider")),
        (
            old_kernel,
            Some("the kernel driver or the firmware lacks it"),
        ),
    ] {
        let device = device(sim.command(dist("bin/hnsctl")));
        assert_eq!(device["chip"], sim.chip.name().to_uppercase());
        assert_eq!(device["provider"], sim.provider.name());
        let dca = json!({ "available": reason.is_none(), "reason": reason });
        assert_eq!(device["dca"], dca);
    }
}

#[test]
fn status_lists_each_process_with_its_provider_and_its_pool() {
    // Each server has made its 16 QPs, with rings of a page, once it prints.
    let script = r#"
        for setting in HNS_DCA=1 HNS_DCA=0 HNS_PROVIDER=system; do
            exec {server}< <(exec env $setting stdbuf -oL ibv_srq_pingpong -g 3 -p $1)
            read -r -u $server && echo $! >&2
            shift
        done
        "$0" status >&2 && "$0" status --json
    "#;
    let mut bash = ours().command("bash");
    bash.args(["-c", script]).arg(dist("bin/hnsctl"));
    let output = bash
        .args([(); 3].map(|()| reserve_port().to_string()))
        .run()
        .success();
    let status: Value = serde_json::from_str(&output.stdout).unwrap();
    let pool = json!([{ "size": 4096, "peak": 4096, "saved": 15 * 4096 }]);
    let expected = [
        ("rust", pool, "; pool 4 KiB, peak 4 KiB, saves 60 KiB"),
        ("rust", json!([]), ", no DCA"),
        ("system", json!([]), ", no DCA"),
    ];
    let listed = status["devices"][0]["processes"].as_array().unwrap();
    assert_eq!(listed.len(), expected.len(), "{output}");
    let pids: Vec<u32> = output.stderr.lines().flat_map(str::parse).collect();
    for (index, (provider, pools, words)) in expected.into_iter().enumerate() {
        let (pid, command) = (pids[index], "ibv_srq_pingpon");
        let process = json!({ "pid": pid, "command": command, "provider": provider, "pools": pools, "unreadable": null });
        let line = format!("{pid} ({command}), {provider} provider{words}\n");
        assert!(
            listed.contains(&process) && output.stderr.contains(&line),
            "{output}"
        );
    }
}

#[test]
fn the_self_test_passes_on_each_chip_and_provider() {
    for chip in Chip::ALL {
        for provider in Provider::ALL {
            let output = hnsctl(&Sim::new(chip, provider), &["self-test"]).success();
            let line = format!("provider       {} (", provider.name());
            assert!(output.stdout.contains(&line), "{output}");
            // HIP08 lacks UD, XRC and long inline data. An old C provider may lack `ibv_wr_*`, and
            // cannot wrap long inline data.
            let each_api = if chip == Chip::Hip09 { 21 } else { 16 };
            let passed = output.stdout.matches(" ok\n").count();
            match (chip, provider) {
                (Chip::Hip09, Provider::Rust) => assert_eq!(passed, 2 * each_api + 5, "{output}"),
                (_, Provider::Rust) => assert_eq!(passed, 2 * each_api, "{output}"),
                _ => assert!(passed >= each_api.min(20), "{output}"),
            }
        }
    }
}

#[test]
fn the_self_test_passes_with_whatever_the_firmware_offers() {
    for offer in ["rq-inline", "cqe-inline,owner-mode,srq-record"] {
        let output = hnsctl(&ours().enable(offer), &["self-test"]).success();
        assert_eq!(output.stdout.matches(" ok\n").count(), 47, "{output}");
    }
}

#[test]
fn the_self_test_notices_stale_sges_and_faulty_flushes() {
    let directory = tempfile::tempdir().unwrap();
    let faults = directory.path().join("faults.so");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-Wall", "-Werror", "-o"])
        .arg(&faults);
    cc.arg(workspace_root().join("tests/packages/tests/faults.c"));
    cc.arg("-ldl").run().success();
    let race = "posts racing ERR";
    for (fault, check, cause) in [
        ("stale-sge", "mixed SGE counts", "Write(4): byte 0 is"),
        (
            "stale-inline",
            "mixed inline sizes",
            "InlineSend(256): byte 0 is",
        ),
        ("skipped-flush", race, "completed, not"),
        // Whether a repeat is seen as out of order or as one too many depends on the race.
        ("repeated-flush", race, "complet"),
        ("late-success", race, "success"),
    ] {
        let mut hnsctl = ours().disable("dca").command(dist("bin/hnsctl"));
        hnsctl.env("LD_PRELOAD", &faults).env("FAULT", fault);
        let output = hnsctl.args(["self-test", "--json"]).run();
        assert_eq!(output.status.code(), Some(1), "{fault}: {output}");
        let report: Value = serde_json::from_str(&output.stdout).unwrap();
        assert_eq!(report["devices"][0]["provider"], "rust");
        let mut checks = report["devices"][0]["checks"].as_array().unwrap().iter();
        let found = &checks.find(|found| found["name"] == check).unwrap()["cause"];
        assert!(
            found.as_str().is_some_and(|found| found.contains(cause)),
            "{fault}: {found}"
        );
    }
}

#[test]
fn reports_name_the_system_but_no_address_or_host() {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let [test, bench] = ["self-test", "bench"].map(|command| {
        let sim = Sim::new(Chip::Hip08, Provider::Rust);
        let output = hnsctl(&sim, &[command, "--json"]).success();
        for private in ["127.0.0.1", "ffff", &format!("\"{}\"", host.trim())] {
            assert!(!output.stdout.contains(private), "{output}");
        }
        let report: Value = serde_json::from_str(&output.stdout).unwrap();
        let device = report["devices"][0].clone();
        let named = [
            &report["version"],
            &report["kernel"],
            &report["rdma_core"],
            &device["firmware"],
        ];
        assert!(named.iter().all(|value| value.is_string()), "{output}");
        assert_eq!(device["chip"], "HIP08");
        device
    });
    assert_eq!(
        test["checks"][0],
        json!({ "name": "send", "result": "ok", "cause": null })
    );
    for provider in Provider::ALL {
        for figure in ["writes_per_second", "latency_ns"] {
            assert!(bench[provider.name()][figure].is_u64(), "{bench}");
        }
    }
}

#[test]
fn the_self_test_takes_a_provider_that_is_not_enabled() {
    let sim = Sim::new(Chip::Hip08, Provider::System);
    let output = hnsctl(&sim, &["self-test", "--provider", "rust"]).success();
    assert!(output.stdout.contains("provider       rust ("), "{output}");
}

#[test]
fn a_self_test_that_cannot_run_fails_and_says_why() {
    let cramped = ours().option("--memlock", "1MiB");
    for (sim, option, cause) in [
        (ours(), "--device=mlx5_0", "no hns device `mlx5_0`"),
        (ours(), "--gid-index=200", "no GID 200"),
        (cramped, "--device=hns_0", "ulimit -l"),
    ] {
        let output = hnsctl(&sim, &["self-test", option]);
        assert_eq!(output.status.code(), Some(1), "{output}");
        let said = [&*output.stdout, &output.stderr].concat();
        assert!(said.contains(cause) && !said.contains("passed"), "{output}");
    }
}
