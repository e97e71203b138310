//! Times control verbs under the stock driver and under ours, in one guest.
//!
//! The drivers take turns, so that a busy host slows both alike. Each figure is a median.

use std::env;
use std::process::Command;
use std::time::{Duration, Instant};

use hns_verbs::{Access, Api, Buffer, Context, QpSpec, Rig, page_size};

const DRIVERS: [&str; 2] = ["hns_roce_hw_v2", "hns_roce_rs"];
const TURNS: usize = 5;

/// Each size of region, with its name and the repetitions in a turn.
const REGIONS: [(usize, &str, usize); 3] = [
    (4 << 10, "4 KiB", 40),
    (2 << 20, "2 MiB", 20),
    (256 << 20, "256 MiB", 3),
];
/// Each depth of both of a QP's queues, with the repetitions in a turn.
const QPS: [(u32, usize); 2] = [(64, 40), (4096, 10)];

/// The times of each verb, in the order of first measurement.
#[derive(Default)]
struct Samples(Vec<(String, Vec<Duration>)>);

impl Samples {
    fn time<T>(&mut self, name: String, verb: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = verb();
        let time = start.elapsed();
        match self.0.iter_mut().find(|(known, _)| *known == name) {
            Some((_, times)) => times.push(time),
            None => self.0.push((name, vec![time])),
        }
        result
    }

    fn medians(self) -> impl Iterator<Item = (String, f64)> {
        self.0.into_iter().map(|(name, mut times)| {
            times.sort_unstable();
            (name, times[times.len() / 2].as_secs_f64() * 1e6)
        })
    }
}

fn measure(memory: &Buffer, samples: &mut Samples) {
    let rig = Rig::new(Context::open(Api::CLASSIC).expect("an hns device"));
    // A program's other objects keep the first pages of the context tables in place.
    let resident = rig.end(&QpSpec::default());
    for (len, size, repetitions) in REGIONS {
        let buffer = memory.slice(0, len);
        for _ in 0..repetitions {
            let region = samples.time(format!("reg_mr, {size}"), || {
                rig.pd.register(&buffer, Access::ALL)
            });
            let region = region.expect("a region");
            samples.time(format!("dereg_mr, {size}"), || drop(region));
        }
    }
    for (depth, repetitions) in QPS {
        let spec = QpSpec {
            send_wr: depth,
            recv_wr: depth,
            ..Default::default()
        };
        for _ in 0..repetitions {
            let create = || {
                rig.pd
                    .create_qp(&spec, &resident.send_cq, &resident.recv_cq)
            };
            let qp = samples
                .time(format!("create_qp, {depth} deep"), create)
                .expect("a QP");
            samples.time(format!("destroy_qp, {depth} deep"), || drop(qp));
        }
    }
}

fn run(command: &mut Command) {
    let status = command.status().expect("one of the guest's programs");
    assert!(status.success(), "{command:?}: {status}");
}

fn main() {
    // Both drivers see the same pages, already faulted in.
    let memory = Buffer::new(REGIONS[REGIONS.len() - 1].0);
    (0..memory.size())
        .step_by(page_size())
        .for_each(|offset| memory.write(offset, &[1]));

    let mut loaded = env::var("HNS_DRIVER").expect("the guest names its driver");
    let mut samples = DRIVERS.map(|_| Samples::default());
    for _ in 0..TURNS {
        for (driver, samples) in DRIVERS.into_iter().zip(&mut samples) {
            run(Command::new("rmmod").arg(&loaded));
            run(Command::new("start-hns").env("HNS_DRIVER", driver));
            loaded = driver.into();
            measure(&memory, samples);
        }
    }

    println!("| Verb | Stock, us | Ours, us | Ours / stock |\n|---|--:|--:|--:|");
    let [stock, ours] = samples.map(Samples::medians);
    for ((name, stock), (_, ours)) in stock.zip(ours) {
        println!("| {name} | {stock:.0} | {ours:.0} | {:.2} |", ours / stock);
    }
}
