//! Each provider's message rate and latency, from a device to itself.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::Provider;
use crate::devices::{self, Options, Subject};
use crate::status::{self, Host};
use crate::switch::Switch;
use crate::verbs::{self, Api, Loopback, Operation, Outcome, Request, Shape, Side, Span};

/// How long each figure is measured, after a tenth of that to warm up.
const DURATION: Duration = Duration::from_millis(500);
const MESSAGE: [Span; 1] = [Span::new(0, 8)];
const DESTINATION: Span = Span::new(2048, 8);
/// The writes to one completion.
const BURST: usize = 16;

type Measure = fn(&Loopback<'_>) -> Result<f64>;

/// Each figure's key in JSON, its line in the table, and how it is taken.
const FIGURES: [(&str, &str, Api, Measure); 4] = [
    ("writes_per_second", "writes a second", Api::Classic, rate),
    (
        "wr_writes_per_second",
        "the same by ibv_wr",
        Api::Extended,
        rate,
    ),
    ("latency_ns", "latency, ns", Api::Classic, latency),
    (
        "wr_latency_ns",
        "the same by ibv_wr",
        Api::Extended,
        latency,
    ),
];

pub fn run(options: &Options, switch: &Switch, out: &mut impl Write) -> Result<()> {
    let mut quiet = options.clone();
    quiet.json = true;
    // The C provider has direct WQE only on arm64, so elsewhere ours is measured without it too.
    if !cfg!(target_arch = "aarch64") {
        verbs::turn_off_direct_wqe();
    }
    let report = match options.provider {
        Some(_) => devices::each(&quiet, switch, out, measure)?,
        None => side_by_side(options)?,
    };
    ensure!(!devices::of(&report).is_empty(), "there is no hns device");
    if options.json {
        writeln!(out, "{report:#}")?;
    } else {
        write!(out, "{}", Host::gather(switch)?)?;
        devices::of(&report)
            .iter()
            .try_for_each(|device| print(device, out))?;
    }
    let failed = devices::of(&report)
        .iter()
        .filter(|device| device["error"].is_string());
    ensure!(failed.count() == 0, "not every figure could be measured");
    Ok(())
}

/// Ours, with the C provider's figures added.
fn side_by_side(options: &Options) -> Result<Value> {
    let mut report = devices::ask("bench", options, Provider::Rust)?;
    let theirs = devices::ask("bench", options, Provider::System);
    let devices = report["devices"].as_array_mut().into_iter().flatten();
    for (index, device) in devices.enumerate() {
        let other = match &theirs {
            Ok(theirs) => theirs["devices"][index].clone(),
            Err(error) => json!({ "error": format!("{error:#}") }),
        };
        for key in [Provider::System.name(), "error"]
            .into_iter()
            .filter(|key| !other[key].is_null())
        {
            status::add(device, json!({ key: other[key] }));
        }
        device
            .as_object_mut()
            .map(|device| device.remove("provider"));
    }
    Ok(report)
}

fn print(device: &Value, out: &mut impl Write) -> Result<()> {
    let text = |key: &str| device[key].as_str().unwrap_or("unknown");
    writeln!(
        out,
        "\n{}: {}, firmware {}",
        text("name"),
        text("chip"),
        text("firmware")
    )?;
    let providers = [Provider::System, Provider::Rust].map(Provider::name);
    writeln!(out, "  {:20}{:>12}{:>12}", "", providers[0], providers[1])?;
    for (key, label, ..) in FIGURES {
        let [theirs, ours] = providers.map(|provider| {
            device[provider][key]
                .as_u64()
                .map_or("-".into(), |figure| figure.to_string())
        });
        writeln!(out, "  {label:20}{theirs:>12}{ours:>12}")?;
    }
    if device["kernel_driver"] == "hns-sim" {
        writeln!(
            out,
            "  These rates are the model's, and say nothing of a card or of either provider."
        )?;
    }
    if let Some(error) = device["error"].as_str() {
        writeln!(out, "  FAILED: {error}")?;
    }
    Ok(())
}

fn measure(subject: &Subject<'_>, _: &mut dyn Write) -> Result<Value> {
    let mut figures = json!({});
    for (key, _, api, measure) in FIGURES {
        let shape = Shape {
            api,
            both_ways: true,
            ..Shape::RC
        };
        figures[key] = match Loopback::connect(subject.context, subject.route, shape, 4096) {
            Err(error) if api == Api::Extended && verbs::is_not_offered(&error) => Value::Null,
            pair => (measure(&pair?)?.round() as u64).into(),
        };
    }
    Ok(json!({ subject.card.provider.name(): figures }))
}

/// The mean seconds of one `step`.
fn time(mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut run = |duration| {
        let (start, mut steps) = (Instant::now(), 0u32);
        while steps == 0 || start.elapsed() < duration {
            (0..BURST).try_for_each(|_| step())?;
            steps += BURST as u32;
        }
        Ok(start.elapsed().as_secs_f64() / f64::from(steps))
    };
    run(DURATION / 10).and_then(|_: f64| run(DURATION))
}

fn request(operation: Operation, signalled: bool) -> [Request<'static>; 1] {
    [Request {
        id: 0,
        operation,
        local: &MESSAGE,
        remote: DESTINATION,
        signalled,
    }]
}

/// Writes of 8 bytes, each posted by itself, with the send queue kept nearly full.
fn rate(pair: &Loopback<'_>) -> Result<f64> {
    let requests = [false, true].map(|signalled| request(Operation::Write, signalled));
    let [mut silent, mut signalled] = requests.each_ref().map(|request| pair.list(request));
    let mut burst = || {
        (1..BURST).try_for_each(|_| pair.post_list(Side::Requester, &mut silent))?;
        pair.post_list(Side::Requester, &mut signalled)
    };
    let wait = || {
        pair.complete(Side::Requester, 0, Outcome::SUCCESS)
            .map(drop)
    };
    let ahead = Shape::DEPTH / BURST - 1;
    (0..ahead).try_for_each(|_| burst())?;
    let seconds = time(|| burst().and_then(|()| wait()))?;
    (0..ahead).try_for_each(|_| wait())?;
    Ok(BURST as f64 / seconds)
}

/// Half the round trip of an inline send of 8 bytes.
fn latency(pair: &Loopback<'_>) -> Result<f64> {
    let requests = [false, true].map(|signalled| request(Operation::InlineSend, signalled));
    let mut lists = requests.each_ref().map(|request| pair.list(request));
    let ways = [
        (Side::Requester, Side::Responder),
        (Side::Responder, Side::Requester),
    ];
    let mut trips = 0;
    let seconds = time(|| {
        // Now and then a send is signalled, to free the queue.
        trips += 1;
        let signalled = usize::from(trips % BURST == 0);
        for (from, to) in ways {
            pair.post_recv(to, 0, &[DESTINATION])?;
            pair.post_list(from, &mut lists[signalled])?;
            pair.complete(to, 0, Outcome::SUCCESS)?;
            (0..signalled).try_for_each(|_| pair.complete(from, 0, Outcome::SUCCESS).map(drop))?;
        }
        Ok(())
    })?;
    Ok(seconds / 2.0 * 1e9)
}
