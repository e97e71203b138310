//! The workspace's tests: in three goes for a default run, and in many parts for a full one.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{self, Run};

/// Its tests are split further, by machine.
const GUEST: &str = "hns-guest-tests";
/// Its tests sleep for much of their time, while DCA's rings fall quiet.
const BLACK_BOX: &str = "hns-verbs-tests";

/// One run of `cargo test`, as a part of a full run.
pub(super) struct Suite {
    pub(super) name: String,
    command: Command,
}

impl Suite {
    /// Others run beside it, so its output goes to a log, which is shown if it fails.
    pub(super) fn run(mut self) -> Result<()> {
        let logs = shell::target().join("test-logs");
        fs::create_dir_all(&logs)?;
        let path = logs.join(
            self.name
                .replace("::", "-")
                .replace(": ", "-")
                .replace(' ', "-"),
        );
        let log = File::create(&path)?;
        self.command.stdin(Stdio::null());
        let status = self.command.stdout(log.try_clone()?).stderr(log).status()?;
        ensure!(
            status.success(),
            "{} failed ({status})\n{}",
            self.name,
            String::from_utf8_lossy(&fs::read(&path)?)
        );
        Ok(())
    }
}

/// Always of the whole workspace: selecting a package would rebuild it with other features.
fn cargo_test(full: bool, targets: &[String]) -> Command {
    let mut cargo = shell::cargo("test");
    cargo.env("HNS_TEST_FULL", if full { "1" } else { "0" });
    cargo.args(["--workspace", "--no-fail-fast"]).args(targets);
    cargo.arg("--").args(full.then_some("--include-ignored"));
    cargo
}

pub(super) fn default() -> Result<[(&'static str, Command); 3]> {
    let (mut black_box, mut others) = (Vec::new(), vec!["--lib".into(), "--bins".into()]);
    for (package, targets) in integration_tests()? {
        match package == BLACK_BOX {
            true => black_box = targets,
            false => others.extend(targets),
        }
    }
    let mut black_box = cargo_test(false, &black_box);
    black_box.arg("--test-threads=4");
    Ok([
        ("tests", cargo_test(false, &others)),
        ("black-box tests", black_box),
        ("documentation tests", cargo_test(false, &["--doc".into()])),
    ])
}

/// Builds the tests, and lists their parts, with the guest's last.
pub(super) fn full() -> Result<Vec<Suite>> {
    cargo_test(true, &["--no-run".into()]).run()?;
    let suite = |name: &str, targets: &[String]| Suite {
        name: name.to_owned(),
        command: cargo_test(true, targets),
    };
    let mut suites = vec![
        suite("unit tests", &["--lib".into(), "--bins".into()]),
        suite("documentation tests", &["--doc".into()]),
    ];
    let mut machines = Vec::new();
    for (package, targets) in integration_tests()? {
        if package != GUEST {
            suites.push(suite(&package, &targets));
            continue;
        }
        let list = cargo_test(true, &targets).arg("--list").read()?;
        for prefix in guest_prefixes(&list)? {
            let mut part = suite(&format!("guest: {prefix}"), &targets);
            part.command.arg(format!("{prefix}::"));
            machines.push(part);
        }
    }
    suites.append(&mut machines);
    Ok(suites)
}

/// Each package that has any, with the options that select them.
fn integration_tests() -> Result<Vec<(String, Vec<String>)>> {
    let mut cargo = shell::cargo("metadata");
    let metadata = cargo.args(["--no-deps", "--format-version=1"]).read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let name = |item: &Value| Some(item["name"].as_str()?.to_owned());
    let of_package = |package: &Value| {
        let targets = package["targets"].as_array()?.iter();
        let tests = targets.filter(|target| target["kind"][0] == "test");
        let options = tests.map(|test| Some(format!("--test={}", name(test)?)));
        Some((name(package)?, options.collect::<Option<Vec<_>>>()?))
    };
    let packages = metadata["packages"].as_array();
    let packages = packages.and_then(|all| all.iter().map(of_package).collect());
    let mut packages: Vec<_> = packages.context("cargo's metadata has an unknown form")?;
    packages.retain(|(_, tests)| !tests.is_empty());
    packages.sort();
    Ok(packages)
}

/// The machine of each test in `list`, as `DRIVER::PROVIDER::CHIP::VARIANT`, or else its module.
fn guest_prefixes(list: &str) -> Result<Vec<String>> {
    let mut prefixes = Vec::new();
    for test in list.lines().filter_map(|line| line.strip_suffix(": test")) {
        let path: Vec<_> = test.split("::").collect();
        let length = if path[0].ends_with("_driver") { 4 } else { 1 };
        ensure!(path.len() > length, "{test} has no machine and no module");
        let prefix = path[..length].join("::");
        if !prefixes.contains(&prefix) {
            prefixes.push(prefix);
        }
    }
    ensure!(!prefixes.is_empty(), "{GUEST} lists no test:\n{list}");
    Ok(prefixes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_guest_test_is_in_a_part() {
        let list = "vm_command::a: test\n\
                    rust_driver::rust_provider::hip09::iommu::device::b: test\n\
                    traces::hip08::c: test\n\
                    rust_driver::rust_provider::hip08::iommu::d: test\n\
                    rust_driver::rust_provider::hip09::iommu::e: test\n";
        let expected = [
            "vm_command",
            "rust_driver::rust_provider::hip09::iommu",
            "traces",
            "rust_driver::rust_provider::hip08::iommu",
        ];
        assert_eq!(guest_prefixes(list).unwrap(), expected);
        assert!(guest_prefixes("alone: test\n").is_err());
        assert!(guest_prefixes("").is_err());
    }

    #[test]
    fn the_workspaces_integration_tests_are_found() {
        let packages = integration_tests().unwrap();
        assert!(packages.contains(&(GUEST.into(), vec!["--test=guest".into()])));
        assert!(packages.iter().all(|(name, _)| name != "xtask"));
    }

    /// `--test=NAME` selects in every package, so a shared name would run twice.
    #[test]
    fn no_two_packages_have_a_test_of_one_name() {
        let packages = integration_tests().unwrap().into_iter();
        let mut tests: Vec<_> = packages.flat_map(|(_, tests)| tests).collect();
        tests.sort();
        assert_eq!(tests.windows(2).find(|pair| pair[0] == pair[1]), None);
    }
}
