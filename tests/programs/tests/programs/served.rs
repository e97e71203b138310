//! A simulator that is kept running, with programs that attach to it as from several terminals.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::process::Child;
use std::{fs, thread};

use hns_test_support::{Chip, Output, Provider, Run, Sim, free_port};
use hns_verbs::eventually;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::stage::{Stage, take_turn};

pub struct Served {
    server: Child,
    directory: TempDir,
    pub sim: Sim,
}

impl Served {
    pub fn start(sim: &Sim) -> Self {
        let directory = TempDir::with_prefix("it's served: here ").unwrap();
        Self {
            server: sim.server(directory.path()).spawn().unwrap(),
            sim: sim.attached(directory.path()),
            directory,
        }
    }

    /// Sends a line on the control channel, and returns the answer.
    pub fn control(&self, line: &str) -> String {
        let socket = self.directory.path().join("hns-sim/control");
        let mut stream = eventually("the server", || UnixStream::connect(&socket).ok());
        writeln!(stream, "{line}").unwrap();
        BufReader::new(stream).lines().next().unwrap().unwrap()
    }

    pub fn doorbells(&self) -> u64 {
        self.control("counts")
            .rsplit('=')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }

    /// Runs two command lines, the second once the first listens. Both must ring the device's doorbells.
    /// `PORT` in them stands for a free one.
    pub fn pair(&self, server: &str, client: &str) -> [Output; 2] {
        let (_turn, port, before) = (take_turn(), free_port(), self.doorbells());
        let run = |line: &str| {
            let line = line.replace("PORT", &port.to_string());
            let (program, arguments) = line.split_once(' ').unwrap();
            Stage::new(&self.sim, program, 1)
                .with(arguments)
                .run_in_turn()
        };
        let by_tcp = |table| {
            fs::read_to_string(table).is_ok_and(|table| {
                table.lines().any(|line| {
                    line.contains(&format!(":{port:04X} ")) && line.contains(":0000 0A ")
                })
            })
        };
        let attempt = || {
            thread::scope(|scope| {
                let server = scope.spawn(|| run(server));
                eventually("a listener", || {
                    let listens = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().any(by_tcp);
                    (listens
                        || server.is_finished()
                        || self.control("listeners") != "ok listeners=0")
                        .then_some(())
                });
                let client = run(client);
                [
                    server.join().unwrap_or_else(|why| resume_unwind(why)),
                    client,
                ]
            })
        };
        // As rping exits it closes its channel under the thread that reads events, which may then fail.
        let is_rpings_race = |why: &String| {
            client.starts_with("rping ") && why.contains("rdma_get_cm_event: Bad file descriptor")
        };
        let mut retries = 0..5;
        let outputs = loop {
            match catch_unwind(AssertUnwindSafe(attempt)) {
                Ok(outputs) => break outputs,
                Err(why)
                    if why.downcast_ref().is_some_and(is_rpings_race)
                        && retries.next().is_some() =>
                {
                    eprintln!("rping lost its race at exit, and is run again");
                }
                Err(why) => resume_unwind(why),
            }
        };
        assert!(self.doorbells() >= before + 5, "{}", outputs[1]);
        outputs
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.server.id() as i32), signal).unwrap();
    }

    /// Fails if the model has complained, or if anything is left.
    pub fn stop(mut self) {
        self.signal(Signal::SIGTERM);
        assert!(self.server.wait().unwrap().success());
        assert_eq!(fs::read_dir(&self.directory).unwrap().count(), 0);
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        _ = self.server.kill();
        _ = self.server.wait();
    }
}

#[test]
fn a_directory_has_one_server_and_its_death_is_reported() {
    let sim = Sim::new(Chip::Hip08, Provider::Rust);
    let mut served = Served::start(&sim);
    served.control("counts");
    let second = sim.server(served.directory.path()).run();
    assert!(
        second.status.code() == Some(125) && second.stderr.contains("another hns-sim"),
        "{second}"
    );

    let mut victim = served.sim.command("ibv_rc_pingpong");
    victim.args(["-g", "3", "-p", &free_port().to_string()]);
    let output = thread::scope(|scope| {
        let victim = scope.spawn(|| victim.run());
        eventually("a context", || {
            served
                .control("counts")
                .contains("contexts=1")
                .then_some(())
        });
        served.signal(Signal::SIGKILL);
        victim.join().unwrap()
    });
    assert!(
        output.status.code() == Some(125) && output.stderr.contains("the simulator has gone"),
        "{output}"
    );

    served.server.wait().unwrap();
    served.server = sim.server(served.directory.path()).spawn().unwrap();
    Stage::new(&served.sim, "ibv_devinfo", 1).run();
    served.stop();
}

#[test]
fn an_attached_program_gets_its_reasons_where_it_runs() {
    let served = Served::start(&Sim::new(Chip::Hip08, Provider::Rust));
    let mut rping = served.sim.command("rping");
    let output = rping
        .args(["-c", "-a", "127.0.0.1", "-p", "7"])
        .env("VERBS_LOG_LEVEL", "1")
        .run();
    assert!(
        output.stderr.contains("nobody listens at 127.0.0.1:7"),
        "{output}"
    );
    served.stop();
}
