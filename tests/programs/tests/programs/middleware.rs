//! UCX and Open MPI, which install their own SIGSEGV handlers and block signals in their threads.

use hns_test_support::{Provider, Sim};

use crate::stage::{Stage, every_hip09};

fn for_ucx(sim: &Sim, stage: Stage) -> Stage {
    // UCX reads a datagram's packet type from `wc.sl`, where libhns 44 does not put it.
    let check = if sim.provider == Provider::Rust {
        "y"
    } else {
        "n"
    };
    stage
        .env("UCX_IB_GID_INDEX", "3")
        .env("UCX_UD_VERBS_ETH_DGID_CHECK", check)
}

fn ucx_perftest(sim: &Sim, transport: &str, test: &str) {
    let arguments = format!("-d hns_0:1 -x {transport} -t {test} -n 20 -w 2");
    let output = for_ucx(sim, Stage::pair(sim, "ucx_perftest", &arguments)).run();
    assert!(output.stdout.contains("Final:"), "{output}");
}

#[test]
fn ucx_passes_over_rc_and_ud() {
    for sim in every_hip09() {
        ucx_perftest(&sim, "rc_verbs", "am_lat");
        ucx_perftest(&sim, "rc_verbs", "put_bw -D zcopy -s 65536");
        ucx_perftest(&sim, "ud_verbs", "am_lat");
    }
}

#[test]
fn two_mpi_ranks_exchange_checked_data_over_ucx() {
    for sim in every_hip09() {
        let directory = tempfile::tempdir().unwrap();
        let mut stage = for_ucx(&sim, Stage::new(&sim, "mpirun", 2))
            .with("--allow-run-as-root --oversubscribe -np 2 --mca oob_tcp_if_include lo --mca btl self")
            .with("--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any")
            // NetPIPE checks each byte, up to a size that UCX sends by RDMA read.
            .with("NPopenmpi -i -n 2 -u 300000")
            .env("UCX_TLS", "rc_verbs,ud_verbs,self")
            .env("UCX_NET_DEVICES", "hns_0:1");
        stage.command.current_dir(&directory);
        let output = stage.run();
        let text = format!("{}{}", output.stdout, output.stderr);
        assert!(
            text.matches("Integrity check passed").count() > 20,
            "{output}"
        );
        assert!(!text.contains("failed"), "{output}");
    }
}
