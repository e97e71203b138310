//! Runs the system's tools, turning a failure into an error that quotes them.

use std::io;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

fn cannot_start(command: &Command) -> String {
    format!("cannot run {:?}; is it installed?", command.get_program())
}

/// Returns what `command` prints.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| cannot_start(command))?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{command:?} failed:\n{stdout}{stderr}"
    );
    Ok(stdout.into_owned())
}

/// Runs `command` with all its output on stderr, since stdout belongs to our caller.
pub fn show(command: &mut Command) -> Result<()> {
    let status = command.stdin(Stdio::null()).stdout(io::stderr()).status();
    let status = status.with_context(|| cannot_start(command))?;
    ensure!(
        status.success(),
        "{:?} failed ({status}), as it says above",
        command.get_program()
    );
    Ok(())
}

/// Feeds the output of `producer` to `consumer`.
pub fn pipe(mut producer: Command, mut consumer: Command) -> Result<()> {
    let child = producer.stdout(Stdio::piped()).spawn();
    let mut child = child.with_context(|| cannot_start(&producer))?;
    let consumed = output(consumer.stdin(child.stdout.take().context("no pipe")?));
    // It holds the pipe's read end, which would block the producer after a failure.
    drop(consumer);
    let status = child.wait()?;
    consumed?;
    ensure!(status.success(), "{producer:?} failed ({status})");
    Ok(())
}
