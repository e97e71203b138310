//! The manual pages and the packages' lists keep up with the programs.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use hns_test_support::{Run, dist, workspace_root};

fn read(path: &str) -> String {
    fs::read_to_string(workspace_root().join(path)).expect(path)
}

/// The names and options in `text` that begin with `start`.
fn words<'a>(text: &'a str, start: &str) -> BTreeSet<&'a str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c));
    let found: BTreeSet<_> = words.filter(|word| word.starts_with(start)).collect();
    assert!(!found.is_empty(), "no {start} in {text}");
    found
}

#[test]
fn every_page_is_well_formed() {
    let pages = fs::read_dir(workspace_root().join("packaging/man")).unwrap();
    let mut mandoc = Command::new("mandoc");
    mandoc.args(["-Tlint", "-Wwarning"]);
    mandoc.args(pages.map(|page| page.unwrap().path()));
    mandoc.run().success();
}

#[test]
fn every_export_has_a_page_and_a_line_in_the_symbols_file() {
    let exports = read("provider/libhns.map");
    let exports = words(&exports, "hnsdv_");
    let symbols = read("packaging/debian/hns-rs-provider.symbols");
    assert_eq!(words(&symbols, "hnsdv_"), exports);
    // Its title has the name in capitals.
    let page = |name: &&str| {
        read(&format!("packaging/man/{name}.3hns"))
            .replace(&format!(".Dt {}", name.to_uppercase()), "")
    };
    let pages: String = exports.iter().map(page).collect();

    let header = fs::read_to_string(dist("include/infiniband/hnsdv.h")).unwrap();
    assert_eq!(words(&pages, "HNSDV_"), words(&header, "HNSDV_"));
}

#[test]
fn every_option_is_in_its_programs_page() {
    for (program, command) in [
        ("hns-sim", None),
        ("hnsctl", Some("run")),
        ("hnsctl", Some("inspect")),
        ("hnsctl", Some("status")),
        ("hnsctl", Some("self-test")),
        ("hnsctl", Some("bench")),
    ] {
        let mut help = Command::new(dist("bin").join(program));
        let help = help.args(command).arg("--help").run().success().stdout;
        let page = read(&format!("packaging/man/{program}.1"));
        for option in &words(&help, "--") - &["--", "--help", "--version"].into() {
            let markup = format!(" {}", &option[1..]);
            assert!(page.contains(&markup), "{program}.1 lacks {option}");
        }
    }
}

#[test]
fn every_variable_that_the_provider_reads_is_in_its_page() {
    let mut grep = Command::new("grep");
    grep.args(["-rhoE", "c\"HNS_[A-Z_]+\""]);
    let variables = grep.arg(workspace_root().join("provider/src")).run().stdout;
    let page = read("packaging/man/hns-rs.7");
    assert_eq!(words(&page, "HNS_"), words(&variables, "HNS_"));
}

#[test]
fn the_packages_have_the_workspaces_version() {
    let version = env!("CARGO_PKG_VERSION");
    let changelog = read("packaging/debian/changelog");
    assert!(changelog.starts_with(&format!("hns-rs ({version}-")));
    let spec = read("packaging/rpm/hns-rs.spec");
    assert!(spec.contains(&format!("\nVersion:        {version}\n")));
}
