//! Runs and times the steps of a test run, and records those that pass, for a later run to skip.
//!
//! The record is the sources' fingerprint on one line, then a line `SECONDS NAME` for each step.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;
use std::{fmt, fs, thread};

use anyhow::{Context, Result, ensure};

use super::sources;

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Passed,
    PassedEarlier,
    Failed,
}

struct Step {
    name: String,
    seconds: u64,
    outcome: Outcome,
}

/// One run. It prints as a table of its steps.
pub(super) struct Progress {
    sources: PathBuf,
    fingerprint: String,
    record: PathBuf,
    done: Mutex<Done>,
}

struct Done {
    /// The seconds that each recorded step took.
    passed: BTreeMap<String, u64>,
    steps: Vec<Step>,
}

impl Progress {
    /// Starts `record` afresh, unless it is to be resumed and is about the same `sources`.
    pub(super) fn start(sources: &Path, record: &Path, resume: bool) -> Result<Self> {
        let fingerprint = sources::fingerprint(sources)?;
        let text = fs::read_to_string(record).unwrap_or_default();
        let mut lines = text.lines();
        let mut passed = BTreeMap::new();
        if resume && lines.next() == Some(&fingerprint) {
            passed.extend(lines.filter_map(|line| {
                let (seconds, name) = line.split_once(' ')?;
                Some((name.to_owned(), seconds.parse().ok()?))
            }));
        } else if resume {
            eprintln!("Nothing has passed with these sources, so the run starts at the beginning");
        }
        let progress = Self {
            sources: sources.to_owned(),
            fingerprint,
            record: record.to_owned(),
            done: Mutex::new(Done {
                passed,
                steps: Vec::new(),
            }),
        };
        progress.save(&progress.done().passed)?;
        Ok(progress)
    }

    /// A step whose result the later ones use. It is never skipped.
    pub(super) fn prepare<T>(&self, name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.time(name, work).0
    }

    /// A check without which there is no point in going on.
    pub(super) fn require(&self, name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let earlier = self.done().passed.get(name).copied();
        if let Some(seconds) = earlier {
            eprintln!("==> {name}: passed earlier");
            self.add(name, seconds, Outcome::PassedEarlier);
            return Ok(());
        }
        let (result, seconds) = self.time(name, work);
        result?;
        if let Err(error) = self.record(name, seconds) {
            eprintln!("==> {name}: not recorded for --resume: {error:#}");
        }
        Ok(())
    }

    /// A check whose failure shows only in the [verdict](Self::verdict).
    pub(super) fn attempt(&self, name: &str, work: impl FnOnce() -> Result<()>) {
        if let Err(error) = self.require(name, work) {
            eprintln!("xtask: {error:#}");
        }
    }

    /// Starts each of `checks` in turn, as soon as fewer than `jobs` are running.
    pub(super) fn attempt_each<W: FnOnce() -> Result<()>>(
        &self,
        jobs: NonZeroUsize,
        checks: impl Iterator<Item = (String, W)> + Send,
    ) {
        let checks = Mutex::new(checks);
        let next = || checks.lock().expect("no holder panics").next();
        thread::scope(|scope| {
            for _ in 0..jobs.get() {
                scope.spawn(|| {
                    while let Some((name, work)) = next() {
                        self.attempt(&name, work);
                    }
                });
            }
        });
    }

    /// Fails if a step has.
    pub(super) fn verdict(&self) -> Result<()> {
        let done = self.done();
        let failed = done.steps.iter().filter(|s| s.outcome == Outcome::Failed);
        let failed: Vec<_> = failed.map(|step| step.name.as_str()).collect();
        ensure!(
            failed.is_empty(),
            "these steps have failed, and --resume runs them again:\n  {}",
            failed.join("\n  ")
        );
        Ok(())
    }

    fn done(&self) -> MutexGuard<'_, Done> {
        self.done.lock().expect("no holder panics")
    }

    fn time<T>(&self, name: &str, work: impl FnOnce() -> Result<T>) -> (Result<T>, u64) {
        eprintln!("==> {name}");
        let start = Instant::now();
        let result = work();
        let seconds = start.elapsed().as_secs();
        let (outcome, word) = match result {
            Ok(_) => (Outcome::Passed, "done in"),
            Err(_) => (Outcome::Failed, "failed after"),
        };
        eprintln!("==> {name}: {word} {seconds} s");
        self.add(name, seconds, outcome);
        (result, seconds)
    }

    fn add(&self, name: &str, seconds: u64, outcome: Outcome) {
        self.done().steps.push(Step {
            name: name.to_owned(),
            seconds,
            outcome,
        });
    }

    fn record(&self, name: &str, seconds: u64) -> Result<()> {
        ensure!(
            sources::fingerprint(&self.sources)? == self.fingerprint,
            "the sources have changed during the run"
        );
        let mut done = self.done();
        done.passed.insert(name.to_owned(), seconds);
        self.save(&done.passed)
    }

    /// By renaming, since half a line could name another step.
    fn save(&self, passed: &BTreeMap<String, u64>) -> Result<()> {
        let lines = passed.iter();
        let lines = lines.map(|(name, seconds)| format!("{seconds} {name}\n"));
        let text = format!("{}\n{}", self.fingerprint, lines.collect::<String>());
        let staged = self.record.with_extension("new");
        let write = || {
            fs::create_dir_all(self.record.parent().unwrap_or(&self.record))?;
            fs::write(&staged, text)?;
            fs::rename(&staged, &self.record)
        };
        write().with_context(|| format!("cannot write {}", self.record.display()))
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |seconds: u64, outcome: &str, name: &str| {
            let (hours, minutes, seconds) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
            writeln!(
                f,
                "{hours:2}:{minutes:02}:{seconds:02}  {outcome:14}  {name}"
            )
        };
        let steps = &self.done().steps;
        for step in steps {
            let outcome = match step.outcome {
                Outcome::Passed => "passed",
                Outcome::PassedEarlier => "passed earlier",
                Outcome::Failed => "FAILED",
            };
            row(step.seconds, outcome, &step.name)?;
        }
        row(steps.iter().map(|s| s.seconds).sum(), "", "added up")
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;
    use tempfile::TempDir;

    use super::*;

    struct Tree(TempDir);

    impl Tree {
        fn new() -> Self {
            Self(tempfile::tempdir().unwrap())
        }

        fn edit(&self, text: &str) {
            fs::write(self.0.path().join("source"), text).unwrap();
        }

        fn record(&self) -> PathBuf {
            self.0.path().join("target/record")
        }

        fn start(&self, resume: bool) -> Progress {
            Progress::start(self.0.path(), &self.record(), resume).unwrap()
        }

        /// Returns the steps that ran, and whether the run passed.
        fn run(&self, resume: bool, failing: &str) -> (Vec<&'static str>, bool) {
            let (progress, mut ran) = (self.start(resume), Vec::new());
            let mut work = |name| {
                ran.push(name);
                ensure!(name != failing, "as planned");
                Ok(())
            };
            progress.prepare("build", || work("build")).unwrap();
            for name in ["one", "one more", "two"] {
                progress.attempt(name, || work(name));
            }
            (ran, progress.verdict().is_ok())
        }
    }

    const ALL: [&str; 4] = ["build", "one", "one more", "two"];

    #[test]
    fn resuming_repeats_only_the_preparations_and_what_has_not_passed() {
        let tree = Tree::new();
        assert_eq!(tree.run(true, "one"), (ALL.into(), false));
        assert_eq!(tree.run(true, "one"), (vec!["build", "one"], false));
        assert_eq!(tree.run(true, ""), (vec!["build", "one"], true));
        assert_eq!(tree.run(true, ""), (vec!["build"], true));
    }

    #[test]
    fn a_fresh_run_forgets_what_had_passed() {
        let tree = Tree::new();
        tree.run(false, "");
        assert_eq!(tree.run(false, "two"), (ALL.into(), false));
        assert_eq!(tree.run(true, ""), (vec!["build", "two"], true));
    }

    #[test]
    fn nothing_is_skipped_after_an_edit() {
        let tree = Tree::new();
        tree.run(false, "");
        tree.edit("new");
        assert_eq!(tree.run(true, ""), (ALL.into(), true));
    }

    #[test]
    fn a_step_that_passes_on_edited_sources_does_not_count_for_the_old_ones() {
        let tree = Tree::new();
        tree.edit("old");
        let progress = tree.start(false);
        progress.attempt("one", || Ok(()));
        tree.edit("new");
        progress.attempt("two", || Ok(()));
        tree.edit("old");
        assert_eq!(tree.run(true, "").0, ["build", "one more", "two"]);
    }

    #[test]
    fn checks_run_side_by_side_and_each_has_its_own_outcome() {
        let tree = Tree::new();
        let progress = tree.start(false);
        type Work = dyn FnOnce() -> Result<()> + Send;
        // Neither of the first two can end unless the other has started.
        let (sender, receiver) = std::sync::mpsc::sync_channel(0);
        let checks: [(&str, Box<Work>); 3] = [
            ("one", Box::new(move || Ok(sender.send(())?))),
            (
                "one more",
                Box::new(move || receiver.recv().map(|()| bail!("as planned"))?),
            ),
            ("two", Box::new(|| Ok(()))),
        ];
        let checks = checks.into_iter().map(|(name, work)| (name.into(), work));
        progress.attempt_each(2.try_into().unwrap(), checks);
        assert!(progress.verdict().is_err());
        assert_eq!(tree.run(true, "").0, ["build", "one more"]);
    }

    #[test]
    fn the_summary_has_the_times_of_earlier_runs() {
        let tree = Tree::new();
        let fingerprint = tree.start(false).fingerprint;
        fs::write(tree.record(), format!("{fingerprint}\n3725 a long one\n")).unwrap();
        let progress = tree.start(true);
        progress.attempt("a long one", || bail!("it is skipped"));
        assert_eq!(
            progress.to_string(),
            " 1:02:05  passed earlier  a long one\n 1:02:05                  added up\n"
        );
    }
}
