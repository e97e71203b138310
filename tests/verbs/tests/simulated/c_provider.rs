//! The C provider judges the cases and our driver, and `docs/differences.md` claims no defect of
//! it that does not show.

use std::fs;

use hns_test_support::workspace_root;

use super::*;

#[test]
fn hip09() {
    passes(
        &mut suite(&theirs(Chip::Hip09).enable("rq-inline,cqe-inline")),
        "Windows",
    );
}

#[test]
fn hip08() {
    passes(&mut suite(&theirs(Chip::Hip08)), "Ud, Xrc, Windows");
}

/// The last cell of each row of the page's table of defects: a case, then options of `hns-sim`.
fn documented_defects() -> Vec<Vec<String>> {
    let page = fs::read_to_string(workspace_root().join("docs/differences.md")).unwrap();
    let last_cell = |row: &str| {
        let cell = row.strip_suffix("` |")?.rsplit_once("| `")?.1;
        let words = cell.split(['`', ' ']).filter(|word| !word.is_empty());
        cell.contains("::")
            .then(|| words.map(str::to_owned).collect())
    };
    let (defects, _) = page.split_once("## Deliberate differences").unwrap();
    defects.lines().filter_map(last_cell).collect()
}

#[test]
fn documented_defects_show() {
    let defects = documented_defects();
    assert!(!defects.is_empty());
    for words in defects {
        let (case, options) = words.split_first().unwrap();
        let mut sim = theirs(Chip::Hip09);
        for pair in options.chunks(2) {
            sim = match [&pair[0][..], &pair[1]] {
                ["--chip", "hip08"] => theirs(Chip::Hip08),
                [name, value] => sim.option(name, value),
            };
        }
        // A deadlock shows only by a timeout.
        let output = suite(&sim)
            .args(["--c-defects", "--patience", "2", case])
            .run();
        assert!(output.stdout.contains("FAIL"), "{case}: {output}");
    }
}

/// The simulator knows C libhns by what is loaded, whatever has become of the variable.
#[test]
fn c_is_excused_the_rules_that_it_breaks_unless_they_are_asked_for() {
    let sim = theirs(Chip::Hip09);
    let run = |sim: &Sim, wrapper: &[&str]| suite_under(sim, wrapper).arg("script").run();
    run(&sim, &["env", "-u", "HNS_PROVIDER"]).success();
    let output = run(&sim.enable("strict-provider"), &[]);
    let is_reported = output
        .stderr
        .contains("(rule sge-index of strict-provider)");
    assert!(is_reported && output.status.code() == Some(125), "{output}");
}
