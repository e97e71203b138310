//! The machines, and the checks that each runs in one boot.
//!
//! Together they have each pair of driver, provider, chip and kernel, but not every combination.

use hns_test_support::Chip::{self, Hip08, Hip09};
use hns_test_support::Provider::{self, Rust as Ours, System};

use crate::guest::Driver::{self, Rust as Module, Stock};
use crate::guest::{Guest, Machine};
use crate::module::{iser, loading, memory, operating, sockets, storage};
use crate::{device, programs, pyverbs};

pub type Check = (&'static str, fn(&mut Guest));

const PROBE: &[Check] = functions![
    device::the_drivers_probe_without_an_error,
    device::the_port_is_active,
    device::our_code_is_held_to_every_rule,
];

// Under our provider these two remove the C one, so that no later program can fall back on it.
const DATA: &[Check] = functions![programs::the_chosen_provider_moves_data_intact];
const PYVERBS: &[Check] = functions![pyverbs::we_pass_what_the_c_provider_passes];

const FALL_BACK: &[Check] = functions![programs::the_c_provider_moves_data_when_ours_stands_aside];
const SUITE: &[Check] = functions![programs::the_verbs_suite_passes];
const SELF_TEST: &[Check] = functions![programs::the_self_test_passes];
const INSPECTION: &[Check] = functions![programs::hnsctl_names_what_is_wrong];
const MANAGER: &[Check] = functions![programs::the_connection_manager_gives_the_known_events];
const SEQUENCES: &[Check] = functions![programs::the_simulator_answers_random_calls_as_linux_does];
const DAEMON: &[Check] = functions![programs::a_daemon_drops_root_and_recovers_from_a_reset];
const NAMESPACES: &[Check] = functions![programs::the_device_works_after_a_move_between_namespaces];
const TWO_CARDS: &[Check] = functions![programs::traffic_passes_between_two_cards];
const DCA: &[Check] = functions![programs::dca_serves_real_workloads];
const RDS: &[Check] = functions![sockets::rds_carries_checked_messages];
const ECC: &[Check] = functions![device::corrected_errors_are_repaired];
const RELOAD: &[Check] = functions![device::the_drivers_unload_and_load_again];
const DMA_BUF: &[Check] = functions![memory::a_dma_buf_carries_checked_traffic];

const PROGRAMS: &[Check] = functions![
    device::the_neighbour_answers_ping,
    programs::pingpongs_pass,
    programs::perftest_passes,
    programs::the_connection_manager_connects,
];

const APPLICATIONS: &[Check] = functions![
    programs::perftest_passes_at_every_size,
    programs::perftest_passes_with_each_option,
    programs::libfabric_moves_checked_data,
    programs::qperf_passes,
];

const FLUSH: &[Check] = functions![
    device::every_request_completes_once_across_a_reset,
    device::every_request_completes_once_across_an_unload,
];

/// With two cards this comes last: once a card has been removed and found again, the next load
/// swaps the cards' names.
const FAULTS: &[Check] = functions![
    device::traffic_outlasts_a_short_loss_of_the_link,
    device::a_long_loss_of_the_link_fails_each_request_once,
    device::a_function_reset_gives_the_fatal_event,
    device::removing_the_device_gives_the_fatal_event,
];

const INJECTED: &[Check] = functions![
    device::slow_commands_succeed,
    device::traffic_outlasts_storms_of_events,
    device::a_global_reset_gives_the_fatal_event,
];

const RESETS: &[Check] = functions![
    device::a_restart_of_the_firmware_gives_the_fatal_event,
    device::an_overflow_of_events_resets_the_function,
    device::the_driver_unloads_after_a_reset_that_was_given_up,
    device::a_reset_outlasts_a_second_one,
    device::an_unload_outlasts_a_reset,
    device::a_load_outlasts_a_reset,
];

// The rest are for our module alone.

const LOADING: &[Check] = functions![
    loading::neither_driver_loads_beside_the_other,
    loading::memory_windows_come_only_with_their_parameter,
    loading::a_change_of_the_link_is_one_event,
    loading::unloading_under_traffic_gives_the_fatal_event,
];

const OPERATING: &[Check] = functions![
    operating::resources_can_be_listed_while_they_come_and_go,
    operating::events_commands_and_failures_are_counted,
    operating::a_congestion_parameter_changes_alone_and_within_its_range,
    operating::tracepoints_record_requests_and_commands,
    operating::the_level_of_qp_1_changes_only_while_the_link_is_down,
    loading::the_reset_page_changes_for_a_reset_and_for_an_unload,
    memory::a_qps_memory_counts_against_its_cgroup,
    memory::new_rights_never_move_a_key_to_other_pages,
];

const CONSUMERS: &[Check] = functions![
    sockets::rds_loses_no_message_in_a_reset,
    sockets::rds_writes_to_regions_before_and_after_a_reset,
    sockets::smc_carries_a_checked_stream_before_and_after_a_reset,
    iser::iser_reads_back_what_it_wrote_through_a_reset,
];

const ATTRIBUTES: &[Check] =
    functions![loading::programs_are_told_what_the_stock_driver_tells_them];
const STATISTICS: &[Check] =
    functions![operating::an_operator_is_shown_what_the_stock_driver_shows];
const STORAGE: &[Check] =
    functions![storage::nvme_moves_data_and_lets_the_driver_unload_through_a_reset];
const STACK: &[Check] = functions![loading::half_of_the_stack_stays_free];
const RELOADS: &[Check] = functions![loading::twenty_loads_work];
/// This leaves the module unloaded.
const LEAKS: &[Check] = functions![loading::a_hundred_loads_leave_no_memory_behind];

/// The end of the test's name, the machine, more options of `cargo xtask vm`, and the checks.
type Row = (
    &'static str,
    Driver,
    Provider,
    Chip,
    &'static [&'static str],
    &'static [&'static [Check]],
);

// Without an IOMMU, memory is scattered and tables are deep. With one, the model sees any address
// that the driver has let go of.
const IOMMU: &str = "--iommu";
const DEBIAN_11: &str = "--kernel=5.10 --suite=bullseye";
const DEBIAN_12: &str = "--kernel=6.1 --suite=bookworm";
const DEBUG: &str = "--kernel=debug --cards=2";
const WITH_PYVERBS: &str = "--package=python3-pyverbs";
const WITH_APPLICATIONS: &str = "--package=libfabric-bin,qperf";
const WITH_CONSUMERS: &str = "--package=open-iscsi \
    --module=rds_rdma,smc,ib_iser,ib_isert,target_core_file,sd_mod,crc32c_generic";
/// Linux 6.1 and older use it without saying so.
const RQ_INLINE: &str = "--enable=rq-inline";
const EVERY_CAPABILITY: &str = "--enable=rq-inline,cqe-inline,owner-mode,srq-record \
    --hops=context=2,buffer=2,sq=3,sge=2,rq=1";

#[rustfmt::skip]
pub const DEFAULT: &[Row] = &[
    ("short", Stock, Ours, Hip09, &["--module=rds_rdma"], &[FALL_BACK, PROBE, DATA, PROGRAMS, MANAGER, SELF_TEST, DCA, RDS, ECC, FLUSH, RELOAD]),
    ("short", Module, Ours, Hip09, &["--module=rds_rdma"], &[FALL_BACK, PROBE, DATA, PROGRAMS, MANAGER, SELF_TEST, DCA, RDS, ECC, FLUSH, RELOAD]),
];

/// Linux 5.10's driver does not know HIP09, and our module needs 6.1.
#[rustfmt::skip]
pub const FULL: &[Row] = &[
    ("debian_11", Stock, Ours, Hip08, &[DEBIAN_11, RQ_INLINE, WITH_PYVERBS], &[PROBE, PYVERBS, PROGRAMS, SELF_TEST, SUITE, FLUSH, RELOAD]),
    ("debian_11", Stock, System, Hip08, &[DEBIAN_11], &[PROBE, PROGRAMS]),
    ("debian_12", Stock, Ours, Hip08, &[DEBIAN_12], &[PROBE, DATA, PROGRAMS, SELF_TEST, SUITE, FLUSH]),
    ("debian_12", Stock, Ours, Hip09, &[DEBIAN_12, RQ_INLINE, WITH_PYVERBS], &[PROBE, PYVERBS, SELF_TEST, SUITE, FLUSH, RELOAD]),
    ("applications", Stock, System, Hip08, &[WITH_APPLICATIONS], &[PROBE, DATA, PROGRAMS, APPLICATIONS, ECC, INJECTED, RELOAD, FAULTS]),
    ("resets", Stock, System, Hip09, &[IOMMU], &[PROBE, DATA, PROGRAMS, SEQUENCES, NAMESPACES, ECC, INJECTED, RESETS, FAULTS]),
    ("every_capability", Stock, Ours, Hip09, &[EVERY_CAPABILITY, "--page-size=16k --cards=2"], &[PROBE, DATA, PROGRAMS, TWO_CARDS, MANAGER, DMA_BUF, SUITE, DAEMON]),

    ("debian_12", Module, System, Hip08, &[DEBIAN_12], &[PROBE, PROGRAMS, FAULTS]),
    ("debian_12", Module, Ours, Hip09, &[DEBIAN_12, storage::MODULES], &[PROBE, DATA, PROGRAMS, SELF_TEST, DCA, OPERATING, STORAGE, ECC, INJECTED, RELOAD, FAULTS, SUITE]),
    ("loading", Module, System, Hip09, &[IOMMU], &[PROBE, DATA, PROGRAMS, LOADING, ATTRIBUTES, STATISTICS, STACK, LEAKS]),
    ("pyverbs", Module, Ours, Hip08, &[IOMMU, WITH_PYVERBS], &[PROBE, ATTRIBUTES, PYVERBS, SUITE, FLUSH, INJECTED, STACK]),
    ("every_capability", Module, Ours, Hip09, &[EVERY_CAPABILITY, IOMMU, WITH_PYVERBS], &[PROBE, SELF_TEST, DCA, DMA_BUF, PYVERBS, SUITE, RESETS]),
    ("applications", Module, Ours, Hip09, &[WITH_APPLICATIONS, "--page-size=16k"], &[PROBE, DATA, PROGRAMS, APPLICATIONS, DCA, INSPECTION]),
    ("consumers", Module, Ours, Hip09, &[IOMMU, WITH_CONSUMERS], &[CONSUMERS, RELOAD]),
    ("debug_suite", Module, Ours, Hip09, &[DEBUG], &[PROBE, DATA, SUITE, TWO_CARDS]),
    ("debug_life", Module, Ours, Hip09, &[DEBUG, IOMMU, storage::MODULES], &[PROBE, DATA, DCA, OPERATING, DMA_BUF, STORAGE, ECC, INJECTED, RELOADS, FAULTS]),
    ("debug_resets", Module, Ours, Hip08, &[DEBUG], &[PROBE, DATA, RESETS]),
];

const NEWEST: &str = "--kernel=latest --suite=unstable";

/// The suite runs on the C provider only here, since it knows the faults of release 65 alone.
#[rustfmt::skip]
pub const UPCOMING: &[Row] = &[
    ("upcoming", Stock, System, Hip08, &[NEWEST, IOMMU], &[PROBE, DATA, SUITE, RELOAD, FAULTS]),
    ("upcoming", Stock, Ours, Hip09, &[NEWEST, EVERY_CAPABILITY], &[PROBE, DATA, PROGRAMS, SUITE, RELOAD, FAULTS]),
    ("upcoming", Module, Ours, Hip08, &[NEWEST], &[PROBE, DATA, PROGRAMS, RELOAD, FAULTS]),
    ("upcoming", Module, System, Hip09, &[NEWEST, IOMMU], &[PROBE, DATA, SUITE, LOADING, ATTRIBUTES, FAULTS]),
];

pub fn machines(rows: &[Row]) -> impl Iterator<Item = (Machine, Vec<Check>)> {
    rows.iter()
        .map(|&(variant, driver, provider, chip, options, checks)| {
            let machine = Machine {
                driver,
                chip,
                provider,
                variant,
                options,
            };
            (machine, checks.concat())
        })
}

pub fn has_each_pair() {
    let of_machine = |(machine, _): (Machine, _)| {
        let kernel = machine
            .options()
            .find_map(|option| option.strip_prefix("--kernel="));
        let (provider, chip) = (machine.provider.name(), machine.chip.name());
        [
            machine.driver.name(),
            provider,
            chip,
            kernel.unwrap_or("6.12"),
        ]
    };
    let run = Vec::from_iter(machines(DEFAULT).chain(machines(FULL)).map(of_machine));
    let factors: [&[&str]; 4] = [
        &["stock", "rust"],
        &["system", "rust"],
        &["hip08", "hip09"],
        &["5.10", "6.1", "6.12"],
    ];
    let values =
        (0..4).flat_map(|factor| factors[factor].iter().map(move |&value| (factor, value)));
    let mut missing = Vec::new();
    for (i, first) in values.clone() {
        for (j, second) in values.clone().filter(|&(j, _)| j > i) {
            if !run
                .iter()
                .any(|machine| (machine[i], machine[j]) == (first, second))
            {
                missing.push((first, second));
            }
        }
    }
    assert_eq!(missing, [("rust", "5.10"), ("hip09", "5.10")]);
}
