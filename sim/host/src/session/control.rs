//! The control channel, with which a test steers the model and the driver: a line in, a line out.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow, bail};
use clap::ValueEnum;
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::unistd::Pid;

use super::DEVICE;
use super::server::Server;
use crate::platform::Fault;

const SOCKET: &str = "control";
const LONGEST_LINE: u64 = 256;

pub fn start(server: &Arc<Server>, directory: &Path) -> Result<()> {
    let path = directory.join(SOCKET);
    let listener = UnixListener::bind(&path)
        .with_context(|| format!("cannot listen at {}", path.display()))?;
    server.accept("control", listener, serve);
    Ok(())
}

fn serve(server: &Server, connection: OwnedFd) {
    let stream = UnixStream::from(connection);
    let mut reader = BufReader::new(&stream);
    loop {
        let mut line = Vec::new();
        let Ok(length @ 1..) = (&mut reader)
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut line)
        else {
            return;
        };
        let result = if length as u64 == LONGEST_LINE && !line.ends_with(b"\n") {
            _ = reader.skip_until(b'\n');
            Err(anyhow!("a line has at most {LONGEST_LINE} bytes"))
        } else {
            obey(server, &stream, &String::from_utf8_lossy(&line))
        };
        server.settle();
        let answer = match result {
            Ok(values) => values.iter().fold("ok".into(), |text, (name, value)| {
                format!("{text} {name}={value}")
            }),
            Err(error) => format!("error {error}"),
        };
        if (&stream)
            .write_all(format!("{answer}\n").as_bytes())
            .is_err()
        {
            return;
        }
    }
}

fn count(text: &str) -> Result<u64> {
    text.parse()
        .ok()
        .filter(|count| *count > 0)
        .with_context(|| format!("expected a number from 1 up, not `{text}`"))
}

fn obey(server: &Server, asker: &UnixStream, line: &str) -> Result<Vec<(&'static str, u64)>> {
    let machine = &server.uverbs.machine;
    let step = |most: u64| {
        let done = machine
            .card
            .with(|model, bus| (0..most).take_while(|_| model.step(bus)).count());
        vec![("steps", done as u64)]
    };
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["hold"] => machine.card.with(|model, _| model.hold()),
        ["step"] => return Ok(step(1)),
        ["step", most] => return Ok(step(count(most)?)),
        ["release"] => machine.card.with(|model, bus| model.release(bus)),
        ["link", "up"] => server.uverbs.set_link(true),
        ["link", "down"] => server.uverbs.set_link(false),
        ["fail", "none"] => {
            machine.card.with(|model, _| model.set_faults(None));
            return Ok(vec![("fired", machine.ledger.disarm().into())]);
        }
        ["fail", kind, nth] => {
            let kind = Fault::from_str(kind, true)
                .map_err(|_| anyhow!("what can fail is alloc, dma, pin, command or timeout"))?;
            machine.ledger.fail(kind, count(nth)? - 1);
            machine
                .card
                .with(|model, _| model.set_faults(Some(machine.ledger.command_faults())));
        }
        ["memlock", bytes] => {
            let pid = Pid::from_raw(getsockopt(asker, PeerCredentials)?.pid());
            let program = server
                .running_program(pid)
                .context("this process has not opened the device")?;
            program.limit_locked_memory(count(bytes)?);
        }
        ["ring"] => server.ring_plain_doorbells()?,
        ["files"] => {
            server.tend_files();
            return Ok(server.uverbs.files().map(|file| (DEVICE, file.0)).collect());
        }
        ["counts"] => return Ok(counts(server)),
        _ => bail!(
            "expected hold, step [N], release, link up|down, fail KIND N, fail none, memlock BYTES, ring, files or counts"
        ),
    }
    Ok(Vec::new())
}

fn counts(server: &Server) -> Vec<(&'static str, u64)> {
    server.tend_files();
    let (held, usage) = (server.uverbs.machine.ledger.counts(), server.uverbs.usage());
    vec![
        ("dma_bytes", held.dma_bytes),
        ("pinned_pages", held.pinned_pages),
        ("heap_bytes", held.heap_bytes),
        ("contexts", usage.files as u64),
        ("objects", usage.objects as u64),
        ("syscalls", usage.commands),
        ("doorbells", server.doorbells.load(Relaxed)),
    ]
}
