//! The control channel, with which a test steers the model and the driver: a line in, a line out.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{UnixCredentials, getsockopt};
use nix::unistd::{Pid, geteuid};

use super::server::{Adapter, Server};
use crate::linux::uverbs::Usage;
use crate::platform::Fault;
use crate::{log, port};

pub const SOCKET: &str = "control";
const LONGEST_LINE: u64 = 256;
const LINES: &str = "hold, step [N], release, link up|down, qp N fail|drop, resetting, fatal, fail KIND N or fail none; \
    or, with no card's name before it, idle, later SECONDS, clock stop|start, memlock BYTES, ring, files, counts, listeners, complaints or log";

type Values = Vec<(String, u64)>;

pub fn start(server: &Arc<Server>, directory: &Path) -> Result<()> {
    let path = directory.join(SOCKET);
    let listener = UnixListener::bind(&path)
        .with_context(|| format!("cannot listen at {}", path.display()))?;
    server.accept("control", listener, serve);
    Ok(())
}

fn serve(server: &Server, connection: OwnedFd) {
    let stream = UnixStream::from(connection);
    let is_own = |peer: UnixCredentials| [0, geteuid().as_raw()].contains(&peer.uid());
    if !getsockopt(&stream, PeerCredentials).is_ok_and(is_own) {
        return;
    }
    let mut reader = BufReader::new(&stream);
    loop {
        let mut line = Vec::new();
        let Ok(length @ 1..) = (&mut reader)
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut line)
        else {
            break;
        };
        let result = if length as u64 == LONGEST_LINE && !line.ends_with(b"\n") {
            _ = reader.skip_until(b'\n');
            Err(anyhow!("a line has at most {LONGEST_LINE} bytes"))
        } else {
            execute(server, &stream, &String::from_utf8_lossy(&line))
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
            break;
        }
    }
    server.attached.lock().remove(&stream.as_raw_fd());
    // The log may have a copy.
    _ = stream.shutdown(Shutdown::Both);
}

/// A number as programs print it, in decimal or in hexadecimal.
fn count(text: &str) -> Result<u64> {
    let number = match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    let number = number.ok().filter(|count| *count > 0);
    number.with_context(|| format!("expected a number from 1 up, not `{text}`"))
}

fn seconds(text: &str) -> Result<Duration> {
    let time = text
        .parse()
        .ok()
        .and_then(|number| Duration::try_from_secs_f64(number).ok());
    time.with_context(|| format!("expected seconds, such as 80 or 0.25, not `{text}`"))
}

fn one(name: &str, value: u64) -> Result<Values> {
    Ok(vec![(name.to_owned(), value)])
}

fn execute(server: &Server, client: &UnixStream, line: &str) -> Result<Values> {
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["later", text] => server.advance(seconds(text)?)?,
        ["clock", change @ ("stop" | "start")] => server.clock.set_stopped(change == "stop"),
        ["memlock", bytes] => {
            let pid = Pid::from_raw(getsockopt(client, PeerCredentials)?.pid());
            let program = server.programs.running(pid);
            program
                .context("this process has not opened the device")?
                .process
                .limit_locked_memory(count(bytes)?);
        }
        ["idle"] => server.run_until_idle(),
        ["ring"] => server.ring_plain_doorbells()?,
        ["files"] => {
            server.update_files();
            let files = |(adapter, card): (&Adapter, u8)| {
                adapter
                    .uverbs
                    .files()
                    .map(move |file| (port::device_name(card), file.0))
                    .collect::<Values>()
            };
            return Ok(server.adapters.iter().zip(0..).flat_map(files).collect());
        }
        ["counts"] => return Ok(counts(server)),
        ["listeners"] => return one("listeners", server.manager.listeners() as u64),
        ["complaints"] => return one("complaints", server.finish()),
        // Only `hns-sim --attach` sends this.
        ["attach"] => match getsockopt(client, PeerCredentials)?.pid() {
            0 => bail!(
                "the simulator cannot see this process, and so cannot reach its memory: run both in one PID namespace"
            ),
            pid => _ = server.attached.lock().insert(client.as_raw_fd(), pid),
        },
        ["log"] => log::add_listener(client.try_clone()?)?,
        [name, ref rest @ ..] if name.starts_with("hns_") => {
            let card =
                (0..server.adapters.len() as u8).find(|&card| port::device_name(card) == name);
            return execute_for_card(
                server,
                card.with_context(|| format!("there is no {name}"))?,
                rest,
            );
        }
        ref words => return execute_for_card(server, 0, words),
    }
    Ok(Vec::new())
}

fn execute_for_card(server: &Server, index: u8, words: &[&str]) -> Result<Values> {
    let Adapter {
        uverbs, scheduler, ..
    } = &server.adapters[usize::from(index)];
    let (card, accounting) = (&uverbs.machine.card, &uverbs.machine.accounting);
    let step = |most: u64| {
        let done = card.with(|model, bus| (0..most).take_while(|_| model.step(bus)).count());
        one("steps", done as u64)
    };
    match *words {
        ["hold"] => scheduler.hold(card, true),
        ["step"] => return step(1),
        ["step", most] => return step(count(most)?),
        ["release"] => scheduler.hold(card, false),
        ["link", state @ ("up" | "down")] => server.set_link(index, state == "up")?,
        ["qp", number, action @ ("fail" | "drop")] => {
            let qpn = count(number)?.try_into().unwrap_or(u32::MAX);
            let in_use = card.with(|model, bus| match action {
                "fail" => model.fail_qp(bus, qpn),
                _ => model.drop_next(bus, qpn),
            });
            ensure!(in_use, "QP {number} does not exist or is in RESET");
        }
        ["resetting"] => uverbs.announce_reset(),
        ["fatal"] => {
            server.manager.remove_card(index);
            uverbs.end_contexts();
        }
        ["fail", "none"] => {
            card.with(|model, _| model.set_faults(None));
            return one("fired", accounting.disarm().into());
        }
        ["fail", kind, nth] => {
            let kind = Fault::from_str(kind, true)
                .map_err(|_| anyhow!("what can fail is alloc, dma, pin, command or timeout"))?;
            accounting.fail(kind, count(nth)? - 1);
            card.with(|model, _| model.set_faults(Some(accounting.command_faults())));
        }
        _ => bail!("expected {LINES}"),
    }
    Ok(Vec::new())
}

fn counts(server: &Server) -> Values {
    server.update_files();
    let held = server.accounting().counts();
    let usages: Vec<_> = server
        .adapters
        .iter()
        .map(|adapter| adapter.uverbs.usage())
        .collect();
    let total = |part: fn(&Usage) -> u64| usages.iter().map(part).sum();
    let counts = [
        ("dma_bytes", held.dma_bytes),
        ("pinned_pages", held.pinned_pages),
        ("heap_bytes", held.heap_bytes),
        ("contexts", total(|usage| usage.files as u64)),
        ("objects", total(|usage| usage.objects as u64)),
        ("syscalls", total(|usage| usage.commands)),
        ("opens", server.opens.load(Relaxed)),
        ("posts", server.posts.load(Relaxed)),
        ("doorbells", server.doorbells.load(Relaxed)),
    ];
    counts.map(|(name, value)| (name.to_owned(), value)).into()
}
