//! Traffic between two RC QPs of one device, with every byte checked.

use std::io::Write;

use anyhow::{Context as _, Result, bail, ensure};

use crate::Provider;
use crate::installation::Installation;
use crate::status::{self, Card, Host};
use crate::switch::Switch;
use crate::verbs::{self, Context, Device, DeviceList, Loopback, Operation, Route, Span};

/// On both sides of what fits a WQE, a page and a packet; the last needs a table of many pages.
const LENGTHS: [usize; 6] = [1, 32, 33, 4096, 4097, (1 << 20) + 3];
/// Sources lie in the first half of the buffer, and destinations in the second.
const HALF: usize = 2 << 20;
/// Odd, and not alike within a page, so that a wrong page or offset cannot pass.
const SOURCE: usize = 4001;
const DESTINATION: usize = HALF + 8191;
/// How much is checked on each side of a destination.
const MARGIN: usize = 64;

#[derive(clap::Args)]
pub struct Options {
    /// Test this device alone.
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// Use this GID. By default: RoCE v2 if there is one, over IPv4 if possible.
    #[arg(short, long, value_name = "N")]
    gid_index: Option<u8>,
    /// Use this provider, whether or not ours is enabled.
    #[arg(long, ignore_case = true)]
    provider: Option<Provider>,
}

type Check = fn(&mut Loopback<'_>) -> Result<()>;

const CHECKS: [(&str, Check); 8] = [
    ("send", |pair| each_length(pair, Operation::Send)),
    ("write", |pair| each_length(pair, Operation::Write)),
    ("read", |pair| each_length(pair, Operation::Read)),
    ("inline send", inline_send),
    ("gather", gather),
    ("atomics", atomics),
    ("ring wrap", ring_wrap),
    ("bad key", bad_key),
];

pub fn run(options: &Options, switch: &Switch, out: &mut impl Write) -> Result<()> {
    match options.provider {
        Some(Provider::Rust) => verbs::prefer(&Installation::find()?.library())?,
        Some(Provider::System) => verbs::prefer_system(),
        None => {}
    }
    write!(out, "{}", Host::gather(switch)?)?;

    let list = DeviceList::get()?;
    let is_wanted = |d: &Device<'_>| options.device.as_ref().is_none_or(|name| *name == d.name());
    let (mut tested, mut failed) = (0, 0);
    for device in list.devices().filter(is_wanted) {
        let outcome = match status::open_if_hns(device) {
            Ok(None) => continue,
            Ok(Some(context)) => test(device, &context, options, out),
            Err(error) => Err(error),
        };
        tested += 1;
        if let Err(error) = outcome {
            writeln!(out, "  {} FAILED: {error:#}", device.name())?;
            failed += 1;
        }
    }
    match (tested, &options.device) {
        (0, Some(name)) => bail!("there is no hns device `{name}`: see `hnsctl status`"),
        (0, None) => bail!("there is no hns device"),
        _ => ensure!(failed == 0, "{failed} of {tested} devices failed"),
    }
    Ok(writeln!(out, "\nThe self-test passed.")?)
}

fn test(
    device: Device<'_>,
    context: &Context,
    options: &Options,
    out: &mut impl Write,
) -> Result<()> {
    let card = Card::gather(device, context)?;
    write!(out, "{card}")?;
    ensure!(
        options.provider.is_none_or(|asked| asked == card.provider),
        "the {} provider has taken the device",
        card.provider.name()
    );
    let route = Route::choose(context, options.gid_index)?;
    writeln!(out, "  GID            {route}")?;

    let mut failed = 0;
    let mut report = |name: &str, outcome: Result<()>| match outcome {
        Ok(()) => writeln!(out, "  {name:14} ok"),
        Err(error) => {
            failed += 1;
            writeln!(out, "  {name:14} FAILED: {error:#}")
        }
    };
    // A pair each, since a failure leaves its QPs in the error state.
    for (name, check) in CHECKS {
        let pair = Loopback::connect(context, &route, 2 * HALF);
        report(name, pair.and_then(|mut pair| check(&mut pair)))?;
    }
    if card.dca_obstacle.is_none() {
        report("DCA ring", borrowed_ring(device, context, &route))?;
    }
    ensure!(failed == 0, "{failed} of its checks failed");
    Ok(())
}

/// Bytes that depend on their position, with no short period.
fn pattern(seed: usize, length: usize) -> Vec<u8> {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let byte = |position: usize| {
        let mixed = (position as u64 + 1 + ((seed as u64) << 32)).wrapping_mul(GOLDEN_RATIO);
        (mixed ^ mixed >> 32)
            .wrapping_mul(GOLDEN_RATIO)
            .to_be_bytes()[0]
    };
    (0..length).map(byte).collect()
}

fn compare(found: &[u8], expected: &[u8]) -> Result<()> {
    match found.iter().zip(expected).position(|(a, b)| a != b) {
        None => Ok(()),
        Some(at) => bail!(
            "byte {} is {:#04x}, not {:#04x}",
            at as isize - MARGIN as isize,
            found[at],
            expected[at]
        ),
    }
}

/// Moves `pieces` to [`DESTINATION`], and checks them there, and the margins around them.
fn transfer(
    pair: &mut Loopback<'_>,
    operation: Operation,
    pieces: &[Span],
    seed: usize,
) -> Result<()> {
    let length = pieces.iter().map(|piece| piece.length).sum();
    let mut expected = pattern(seed, length + 2 * MARGIN);
    let mut before = expected.clone();
    before[MARGIN..][..length].iter_mut().for_each(|b| *b = !*b);
    pair.store(DESTINATION - MARGIN, &before);
    let mut rest = &expected[MARGIN..];
    for piece in pieces {
        pair.store(piece.offset, &rest[..piece.length]);
        rest = &rest[piece.length..];
    }

    let destination = Span::new(DESTINATION, length);
    match operation {
        Operation::Read => pair.execute(operation, &[destination], pieces[0])?,
        _ => pair.execute(operation, pieces, destination)?,
    }
    if operation == Operation::WriteWithBadKey {
        expected = before;
    }
    compare(&pair.load(DESTINATION - MARGIN, expected.len()), &expected)
}

fn each_length(pair: &mut Loopback<'_>, operation: Operation) -> Result<()> {
    LENGTHS.into_iter().try_for_each(|length| {
        transfer(pair, operation, &[Span::new(SOURCE, length)], length)
            .with_context(|| format!("{length} bytes"))
    })
}

fn inline_send(pair: &mut Loopback<'_>) -> Result<()> {
    let piece = Span::new(SOURCE, Loopback::INLINE);
    transfer(pair, Operation::InlineSend, &[piece], 0)
}

/// More SGEs than a WQE holds, in falling order.
fn gather(pair: &mut Loopback<'_>) -> Result<()> {
    let piece = |index| Span::new(index * 2 * SOURCE, SOURCE + index);
    let pieces: Vec<_> = (0..Loopback::SGES).rev().map(piece).collect();
    transfer(pair, Operation::Write, &pieces, 0)
}

fn atomics(pair: &mut Loopback<'_>) -> Result<()> {
    const START: u64 = 0x0123_4567_ffff_ffff;
    const OTHER: u64 = 0xfedc_ba98_7654_3210;
    let (result, target) = (Span::new(0, 8), Span::new(HALF, 8));
    let swap = |compare, swap| Operation::CompareSwap { compare, swap };
    pair.store(target.offset, &START.to_ne_bytes());
    for (operation, old, new) in [
        (Operation::FetchAdd(1), START, START + 1),
        (swap(START, OTHER), START + 1, START + 1),
        (swap(START + 1, OTHER), START + 1, OTHER),
    ] {
        pair.execute(operation, &[result], target)?;
        for (span, expected) in [(result, old), (target, new)] {
            let found = pair.load(span.offset, span.length);
            let expected = expected.to_ne_bytes();
            ensure!(
                found == expected,
                "{operation:x?} left {found:02x?}, not {expected:02x?}"
            );
        }
    }
    Ok(())
}

/// Goes round every ring more than twice, so that each owner bit changes both ways.
fn ring_wrap(pair: &mut Loopback<'_>) -> Result<()> {
    (1..=2 * Loopback::DEPTH + 1).try_for_each(|number| {
        transfer(pair, Operation::Send, &[Span::new(SOURCE, number)], number)
            .with_context(|| format!("message {number}"))
    })
}

fn bad_key(pair: &mut Loopback<'_>) -> Result<()> {
    let piece = Span::new(SOURCE, MARGIN);
    transfer(pair, Operation::WriteWithBadKey, &[piece], 0)
}

fn borrowed_ring(device: Device<'_>, plain: &Context, route: &Route) -> Result<()> {
    let context = plain.reopen_with_dca(device)?;
    let mut pair = Loopback::connect(&context, route, 2 * HALF)?;
    ring_wrap(&mut pair)?;
    gather(&mut pair)?;
    ensure!(context.dca_attaches()? > 0, "no ring came from the pool");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_pages_in_the_wrong_order_are_noticed() {
        const PAGE: usize = 4096;
        let expected = pattern(0, MARGIN + 2 * PAGE);
        let mut found = expected.clone();
        compare(&found, &expected).unwrap();
        found[MARGIN..].rotate_left(PAGE);
        let error = compare(&found, &expected).unwrap_err().to_string();
        assert!(error.starts_with("byte 0 is"), "{error}");
    }
}
