//! The finished `libhns.so.1`.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use debian_archive::Arch;
use hns_provider::release::Release;
use hns_test_support::{Run, dist};
use xtask::cross::Toolchain;

fn readelf(option: &str) -> String {
    Command::new("readelf")
        .args(["--wide", option])
        .arg(dist("lib/libhns.so.1"))
        .run()
        .success()
        .stdout
}

/// The names of the dynamic symbols that the library defines, or that it needs.
fn symbols(defined: bool) -> BTreeSet<String> {
    let name = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [number, _, _, _, "GLOBAL" | "WEAK", _, section, name, ..]
            if number.ends_with(':') && section != "ABS" =>
        {
            ((section != "UND") == defined).then(|| name.to_owned())
        }
        _ => None,
    };
    readelf("--dyn-syms").lines().filter_map(name).collect()
}

#[test]
fn only_hnsdv_is_exported_each_call_with_its_version() {
    let expected = [
        "hnsdv_create_qp@@HNS_1.0",
        "hnsdv_is_supported@@HNS_1.0",
        "hnsdv_open_device@@HNS_1.0",
        "hnsdv_query_device@@HNS_1.0",
        "hnsdv_query_dca@@HNS_1.1",
    ];
    assert_eq!(symbols(true), expected.map(String::from).into());
}

#[test]
fn nothing_binds_it_to_one_libibverbs_and_it_takes_no_thread_or_signal() {
    let needed = symbols(false);
    assert!(
        needed.iter().any(|name| name.starts_with("dlvsym")),
        "{needed:?}"
    );
    for unwanted in ["ibv_", "verbs_", "pthread_create", "sigaction", "signal@"] {
        assert!(
            !needed.iter().any(|name| name.contains(unwanted)),
            "{unwanted} among {needed:?}"
        );
    }
}

#[test]
fn it_needs_libibverbs_but_no_version_of_it() {
    let dynamic = readelf("--dynamic");
    let needs_it = |line: &str| line.contains("(NEEDED)") && line.contains("[libibverbs.so.1]");
    assert!(dynamic.lines().any(needs_it), "{dynamic}");
    let versions = readelf("--version-info");
    assert!(
        versions.contains("File: libc.so") && !versions.contains("libibverbs"),
        "{versions}"
    );
}

#[test]
fn it_has_upstreams_soname_and_is_hardened() {
    let dynamic = readelf("--dynamic");
    for wanted in ["[libhns.so.1]", "NODELETE", "BIND_NOW"] {
        assert!(dynamic.contains(wanted), "no {wanted} in {dynamic}");
    }
    for unwanted in ["RPATH", "RUNPATH", "TEXTREL"] {
        assert!(!dynamic.contains(unwanted), "{unwanted} in {dynamic}");
    }
    let segments = readelf("--program-headers");
    assert!(
        segments.contains("GNU_RELRO") && !segments.contains("RWE"),
        "{segments}"
    );
}

#[test]
fn every_known_release_finds_a_plug_in_name_that_is_the_library() {
    let library = fs::canonicalize(dist("lib/libhns.so.1")).unwrap();
    for release in Release::all() {
        let plug_in = dist(&format!("lib/libhns-rdmav{}.so", release.private_abi()));
        assert_eq!(fs::canonicalize(plug_in).unwrap(), library);
    }
}

/// The RPMs and the tarball are built so. `distributions` reads every file of theirs.
#[test]
fn the_portable_build_needs_no_glibc_after_2_31() {
    for arch in [Arch::Amd64, Arch::Arm64] {
        let prefix = Toolchain::fetch_for(arch).unwrap().provider().unwrap();
        let mut readelf = Command::new("readelf");
        readelf
            .arg("--version-info")
            .arg(prefix.join("lib/libhns.so.1"));
        let versions = readelf.run().success().stdout;
        let minor = |rest: &str| {
            rest.split(|c: char| !c.is_ascii_digit())
                .next()?
                .parse::<u32>()
                .ok()
        };
        let newest = versions.split("GLIBC_2.").filter_map(minor).max();
        assert!(newest.is_some_and(|minor| minor <= 31), "{versions}");
    }
}
