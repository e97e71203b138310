//! Runs each ordering of docs/barriers.md as a litmus test, on Arm's own memory model in herd7.
//!
//! `orderings.txt` gives each as threads of steps. Every variable starts at 0, and is stored once.
//!
//! | Step | Is |
//! |---|---|
//! | `store x`, `release x` | a plain or a releasing store of 1 |
//! | `sees x`, `acquires x`, `misses x` | a plain or an acquiring load that gets 1, or a plain one that gets 0 |
//! | `loses x` | a store that another thread's overwrites |
//! | `dmb ...` | that barrier |
//! | `branch`, `follows` | a branch on the last load; the next load's address depends on the last load |
//! | `membarrier` | the system call. It interrupts the first thread, before any one of its steps or after all |
//! | `then` | an order that is taken as given, such as the device's own |
//!
//! The run must be impossible, and must become possible when any one step that orders is taken out.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;
use std::fs;

use debian_archive::{Arch, Packages, Suite, Tree};
use hns_test_support::{Run, workspace_root};

type Threads = Vec<Vec<String>>;

fn orderings() -> Vec<(&'static str, Threads)> {
    let steps = |line: &str| {
        line.split_once(": ")
            .unwrap()
            .1
            .split(", ")
            .map(String::from)
            .collect()
    };
    let paragraphs = include_str!("orderings.txt").trim().split("\n\n").skip(1);
    let parts = paragraphs.map(|text| text.split_once('\n').unwrap());
    parts
        .map(|(name, threads)| (name, threads.lines().map(steps).collect()))
        .collect()
}

/// The step without its order, unless it has none of ours.
fn weakened(step: &str) -> Option<String> {
    match step.split_once(' ').unwrap_or((step, "")) {
        ("dmb" | "branch" | "follows" | "membarrier", _) => Some("nothing".into()),
        ("release", name) => Some(format!("store {name}")),
        ("acquires", name) => Some(format!("sees {name}")),
        _ => None,
    }
}

/// Spells out any `membarrier`, once for each place where its interrupt can arrive.
fn with_interrupts(threads: &Threads) -> Vec<Threads> {
    const CALL: [&str; 4] = ["then", "store interrupt", "sees answer", "then"];
    const HANDLER: [&str; 3] = ["sees interrupt", "then", "store answer"];
    let Some(call) = threads[1].iter().position(|step| step == "membarrier") else {
        return vec![threads.clone()];
    };
    let interrupted = |place: usize| {
        let mut threads = threads.clone();
        threads[1].splice(call..=call, CALL.map(String::from));
        threads[0].splice(place..place, HANDLER.map(String::from));
        threads
    };
    (0..=threads[0].len()).map(interrupted).collect()
}

/// The test in herd7's format. Step N has its value in register N + 2, and its address in register N + 16.
fn litmus(threads: &Threads) -> String {
    let (mut start, mut outcome, mut columns) = (String::new(), Vec::new(), Vec::new());
    for (thread, steps) in threads.iter().enumerate() {
        let (mut code, mut loaded) = (vec![format!("P{thread}")], 0);
        for (index, step) in steps.iter().enumerate() {
            let (kind, name) = step.split_once(' ').unwrap_or((step, ""));
            let (value, address) = (index + 2, index + 16);
            let (instructions, number) = match kind {
                "store" | "loses" => (
                    format!("STR W{value},[X{address}]"),
                    if kind == "store" { 1 } else { 2 },
                ),
                "release" => (format!("STLR W{value},[X{address}]"), 1),
                "acquires" => (format!("LDAR W{value},[X{address}]"), 0),
                "sees" | "misses" => (format!("LDR W{value},[X{address},W0,SXTW]"), 0),
                "dmb" => (step.to_uppercase(), 0),
                "then" => ("DMB SY".into(), 0),
                "branch" => (
                    format!("CMP W{loaded},W{loaded};B.NE L{thread};L{thread}:"),
                    0,
                ),
                "follows" => (format!("EOR W0,W{loaded},W{loaded}"), 0),
                "nothing" => continue,
                _ => panic!("unknown step: {step}"),
            };
            code.extend(instructions.split(';').map(String::from));
            if instructions.contains('[') {
                write!(
                    start,
                    "{thread}:X{address}={name}; {thread}:X{value}={number}; "
                )
                .unwrap();
            }
            match kind {
                "loses" => outcome.push(format!("{name}=1")),
                "sees" | "acquires" | "misses" => {
                    outcome.push(format!("{thread}:X{value}={}", u8::from(kind != "misses")));
                    loaded = value;
                }
                _ => {}
            }
        }
        columns.push(code);
    }
    let row = |row: usize| {
        let cells = columns
            .iter()
            .map(|code| code.get(row).map_or("", String::as_str));
        Vec::from_iter(cells).join(" | ") + " ;\n"
    };
    let code = String::from_iter((0..columns.iter().map(Vec::len).max().unwrap()).map(row));
    format!(
        "AArch64 ordering\n{{ {start}}}\n{code}exists ({})\n",
        outcome.join(" /\\ ")
    )
}

fn is_possible(herd: &Tree, threads: &Threads) -> bool {
    with_interrupts(threads).iter().any(|threads| {
        let file = tempfile::Builder::new()
            .suffix(".litmus")
            .tempfile()
            .unwrap();
        fs::write(&file, litmus(threads)).unwrap();
        let mut command = herd.command("usr/bin/herd7");
        command
            .arg("-set-libdir")
            .arg(herd.path("usr/share/herdtools7/herd"));
        let output = command
            .args(["-model", "aarch64.cat"])
            .arg(file.path())
            .run()
            .success();
        let verdicts = HashMap::from([("Never", false), ("Sometimes", true)]);
        let verdict = (output.stdout.split_once("Observation ordering "))
            .and_then(|(_, rest)| verdicts.get(rest.split(' ').next()?).copied());
        verdict.unwrap_or_else(|| panic!("{}{output}", litmus(threads)))
    })
}

#[test]
fn each_ordering_in_the_manual_has_a_litmus_test() {
    let manual = fs::read_to_string(workspace_root().join("docs/barriers.md")).unwrap();
    let rows = manual
        .lines()
        .filter_map(|line| line.strip_prefix("| ")?.split(" | ").next());
    let listed = BTreeSet::from_iter(
        rows.filter(|&name| name != "Ordering")
            .map(str::to_lowercase),
    );
    assert_eq!(
        listed,
        orderings()
            .iter()
            .map(|(name, _)| name.to_lowercase())
            .collect()
    );
}

#[test]
#[ignore = "long: it installs herd7"]
fn each_ordering_holds_on_arms_model_and_fails_without_its_barrier() {
    let herd = Packages::new(Suite::Forky, Arch::HOST, ["herdtools7"])
        .runnable()
        .fetch()
        .unwrap();
    for (name, threads) in orderings() {
        assert!(!is_possible(&herd, &threads), "{name} does not hold");
        let mut removed = 0;
        for (thread, steps) in threads.iter().enumerate() {
            for (index, step) in steps.iter().enumerate() {
                let (mut weaker, Some(weak)) = (threads.clone(), weakened(step)) else {
                    continue;
                };
                weaker[thread][index] = weak;
                assert!(is_possible(&herd, &weaker), "{name} holds without `{step}`");
                removed += 1;
            }
        }
        assert_ne!(removed, 0, "{name} has no barrier");
    }
}
