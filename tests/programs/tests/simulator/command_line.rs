//! What `hns-sim` makes of its options.

use std::fs;
use std::process::Command;

use hns_test_support::{Output, Run, dist};

use crate::inside::{assert_fails, hip09, pair, post_empty, rerun, tell, write_across};

fn run(arguments: &str) -> Output {
    Command::new(dist("bin/hns-sim"))
        .args(arguments.split_whitespace())
        .run()
}

#[test]
fn it_says_which_chip_and_provider_are_in_use() {
    for (options, said) in [
        ("", "hip09, with the rust provider"),
        (
            "--chip HIP08 --provider=system --",
            "hip08, with the system provider",
        ),
    ] {
        let output = run(&format!("{options} echo --chip")).success();
        assert_eq!(
            output.stderr,
            format!(
                "hns-sim: hns_0 is a modelled {said}\nhns-sim: no process has opened the card\n"
            )
        );
        assert_eq!(output.stdout, "--chip\n");
    }
}

#[test]
fn a_bad_option_is_named_and_nothing_runs() {
    for (options, cause) in [
        ("--chip hip06", "hip08, hip09"),
        ("--chp hip08", "--chip"),
        ("--enable direct_wqe", "direct-wqe"),
        (
            "--enable dca --disable dca",
            "dca is both enabled and disabled",
        ),
        ("--chip hip08 --enable xrc", "HIP08 has no"),
        ("--enable prefetch", "prefetch needs owner-mode"),
        ("--hops sq", "TABLE=N"),
        ("--hops mr=1", "context, buffer, sq, sge and rq"),
        ("--hops sq=4", "at most 3 hops"),
        ("--qps 1000", "power of two"),
        ("--memlock lots", "64k"),
        ("--trace /dev/null/trace", "cannot create /dev/null/trace"),
        ("--trace /dev/full", "cannot write to /dev/full"),
    ] {
        let output = run(&format!("{options} -- echo ran"));
        assert_fails(&output, 125, cause);
        assert!(output.stdout.is_empty(), "{output}");
    }
}

#[test]
fn a_trace_names_what_reached_the_device() {
    let trace = tempfile::NamedTempFile::new().unwrap();
    let traffic = || {
        let (a, b) = pair();
        write_across(&a, &b, 1);
    };
    if let Some(output) = rerun(&hip09().option("--trace", trace.path()), &[], traffic) {
        output.success();
        let text = fs::read_to_string(trace).unwrap().to_lowercase();
        assert!(
            text.lines()
                .any(|line| line.contains("wqe") && line.contains("msg_len=0x64")),
            "{text}"
        );
    }
}

#[test]
fn a_violation_fails_the_run() {
    // The doorbell reaches the model only after its QP has gone.
    let ring = || {
        let (a, b) = pair();
        post_empty(&a, &b, 1);
        drop((a, b));
        tell("ring");
    };
    if let Some(output) = rerun(&hip09().switch("--plain-doorbells"), &[], ring) {
        assert_fails(&output, 125, "the model complains: ");
    }
}
