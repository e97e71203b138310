//! What the host-side tests share. Every function panics with the cause, as a test would.
//!
//! ```no_run
//! use hns_test_support::{Chip, Provider, Run, Sim};
//!
//! let sim = Sim::new(Chip::Hip09, Provider::Rust).enable("owner-bit");
//! let output = sim.command("ibv_devinfo").arg("-v").run().success();
//! assert!(output.stdout.contains("PORT_ACTIVE"));
//! ```

pub mod pyverbs;
mod run;
mod sim;

use std::collections::BTreeSet;
use std::env;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

pub use run::{DEFAULT_DEADLINE, Output, Run};
pub use sim::{Chip, Provider, Sim};

/// Whether the long tests were asked for, with `HNS_TEST_FULL=1`.
pub fn full() -> bool {
    env::var_os("HNS_TEST_FULL").is_some_and(|value| value == "1")
}

/// The top of the source tree.
pub fn workspace_root() -> &'static Path {
    let this_crate = Path::new(env!("CARGO_MANIFEST_DIR"));
    this_crate.ancestors().nth(2).expect("tests/support")
}

/// A file that `cargo xtask dist` has built, such as `dist("bin/hns-sim")`.
pub fn dist(file: &str) -> PathBuf {
    let path = workspace_root().join("target/dist").join(file);
    assert!(
        path.exists(),
        "{} is missing: run `cargo xtask dist` first",
        path.display()
    );
    path
}

/// A TCP port that is free now, and that this process has not been given before.
pub fn free_port() -> u16 {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    loop {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("bind to loopback");
        let port = listener.local_addr().expect("a bound socket").port();
        if GIVEN.lock().expect("no holder panics").insert(port) {
            return port;
        }
    }
}
