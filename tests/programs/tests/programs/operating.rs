//! What docs/operating.md tells an operator to do: `hnsctl run`, `inspect` and `metrics`, and tracing.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use debian_archive::{Arch, Packages, Suite};
use hns_test_support::{Chip, Output, Provider, Run, Sim, dist, reserve_port};

use crate::examples::{self, ITERATIONS};
use crate::stage::{Stage, compile, probed};

/// A machine on which programs get the C provider.
fn not_enabled() -> Sim {
    Sim::new(Chip::Hip09, Provider::System)
}

/// Runs `pingpong` as a server and a client, each under `wrapper` and `hnsctl run`, and sees that ours answered.
fn carries_traffic(wrapper: &[&str], pingpong: &Path) -> Output {
    let mut stage = Stage::pair(&not_enabled(), "env", "").expecting(Provider::Rust);
    stage.command.args(wrapper).arg(dist("bin/hnsctl"));
    stage.command.args(["run", "--dca", "--"]).arg(pingpong);
    let output = stage
        .with(&format!("-d hns_0 -g 3 -c -n {ITERATIONS}"))
        .env("VERBS_LOG_LEVEL", "1")
        .run();
    examples::check(&output);
    assert_eq!(output.stderr.matches("DCA counters").count(), 2, "{output}");
    output
}

#[test]
fn run_serves_a_conda_environment() {
    let prefix = xtask::conda::install("rdma-core=65.0").unwrap();
    let output = carries_traffic(&[], &prefix.join("bin/ibv_rc_pingpong"));
    assert!(
        probed(&output).all(|(_, verbs)| verbs.starts_with(&prefix)),
        "{output}"
    );
}

#[test]
fn run_serves_a_root_with_its_own_etc() {
    let hide = r#"mount -t tmpfs none /etc && exec "$@""#;
    let wrapper = [
        "unshare",
        "--mount",
        "--map-root-user",
        "sh",
        "-c",
        hide,
        "sh",
    ];
    carries_traffic(&wrapper, Path::new("ibv_rc_pingpong"));
}

/// The library is renamed as auditwheel does it for a Python wheel. The folder's name has a space.
#[test]
fn run_serves_a_renamed_libibverbs() {
    let prefix = xtask::conda::install("rdma-core=65.0").unwrap();
    let real = fs::canonicalize(prefix.join("lib/libibverbs.so.1")).unwrap();
    let name = real
        .file_name()
        .unwrap()
        .to_str()
        .unwrap()
        .replace("libibverbs", "libibverbs-1de1263b");
    let wheel = tempfile::TempDir::with_prefix("a wheel").unwrap();
    let (library, program) = (wheel.path().join(&name), wheel.path().join("pingpong"));
    fs::copy(real, &library).unwrap();
    fs::copy(prefix.join("bin/ibv_rc_pingpong"), &program).unwrap();
    let patch = |file: &Path, edit: &[&str]| {
        Command::new("patchelf")
            .args(edit)
            .arg(file)
            .run()
            .success()
    };
    patch(&library, &["--set-soname", &name]);
    patch(
        &library,
        &["--set-rpath", prefix.join("lib").to_str().unwrap()],
    );
    patch(&program, &["--replace-needed", "libibverbs.so.1", &name]);
    patch(&program, &["--set-rpath", "$ORIGIN"]);
    let output = carries_traffic(&[], &program);
    assert!(
        probed(&output).all(|(_, verbs)| verbs.ends_with(&name)),
        "{output}"
    );
}

#[test]
fn run_gets_past_a_run_path_to_the_c_libhns() {
    let libraries = xtask::conda::install("rdma-core=65.0").unwrap().join("lib");
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("pingpong");
    fs::copy(libraries.join("../bin/ibv_rc_pingpong"), &program).unwrap();
    for edit in [
        &["--add-needed", "libhns.so.1"][..],
        &["--force-rpath", "--set-rpath", libraries.to_str().unwrap()],
    ] {
        Command::new("patchelf")
            .args(edit)
            .arg(&program)
            .run()
            .success();
    }
    carries_traffic(&[], &program);
}

#[test]
fn run_refuses_to_start_a_program_that_would_not_get_what_was_asked_for() {
    let folder = tempfile::tempdir().unwrap();
    let prefix = xtask::conda::install("rdma-core=65.0").unwrap();
    let unknown = folder.path().join("libibverbs.so.1.99.99.0");
    fs::copy(prefix.join("lib/libibverbs.so.1"), &unknown).unwrap();
    symlink(unknown, folder.path().join("libibverbs.so.1")).unwrap();
    let mut newer = not_enabled().command(dist("bin/hnsctl"));
    newer.env("LD_LIBRARY_PATH", folder.path());
    let [source, theirs, needy] =
        ["empty.c", "libhns.so.1", "needy"].map(|name| folder.path().join(name));
    fs::write(
        &source,
        "int main(void) { return 0; } void hnsdv_create_cq_ex(void) {}",
    )
    .unwrap();
    let cc = || Command::new("cc");
    cc().args(["-shared", "-Wl,-soname,libhns.so.1", "-o"])
        .args([&theirs, &source])
        .run()
        .success();
    fs::write(
        &source,
        "void hnsdv_create_cq_ex(void); int main(void) { hnsdv_create_cq_ex(); }",
    )
    .unwrap();
    cc().arg("-o")
        .args([&needy, &source, &theirs])
        .run()
        .success();
    let hip09 = || not_enabled().command(dist("bin/hnsctl"));
    let hip08 = Sim::new(Chip::Hip08, Provider::System).command(dist("bin/hnsctl"));
    for (mut hnsctl, program, cause) in [
        (newer, "echo", "rdma-core 99 is outside"),
        (hip08, "echo", "hns_0 has no DCA: it needs HIP09"),
        (hip09(), "no-such-program", "there is no program"),
        (
            hip09(),
            needy.to_str().unwrap(),
            "it needs hnsdv_create_cq_ex",
        ),
    ] {
        let output = hnsctl.args(["run", "--dca", program, "started"]).run();
        assert_eq!(
            (output.status.code(), &*output.stdout),
            (Some(1), ""),
            "{output}"
        );
        assert!(output.stderr.contains(cause), "{output}");
    }
}

#[test]
fn env_prints_what_run_sets_and_run_keeps_the_exit_status() {
    let script = r#"
        export LD_LIBRARY_PATH="/a b/it's \$(date)"
        show='env | grep -E "^(HNS_PROVIDER|HNS_DCA|RDMAV_DRIVERS|LD_LIBRARY_PATH)=" | sort'
        "$0" run --dca sh -c "$show; exit 7"; echo "status $?"
        set -a; eval "$("$0" env --dca)"; sh -c "$show"
    "#;
    let output = not_enabled()
        .command("sh")
        .args(["-c", script])
        .arg(dist("bin/hnsctl"))
        .run()
        .success();
    let (run, env) = output.stdout.split_once("status 7\n").unwrap();
    assert!(
        run == env && run.lines().count() == 4 && run.contains("/lib:/a b/it's $(date)\n"),
        "{output}"
    );
}

#[test]
fn run_keeps_the_signals_that_are_ignored() {
    let show = ["grep", "SigIgn", "/proc/self/status"];
    for option in ["--ignore-signal=PIPE,CHLD", "--default-signal"] {
        let [direct, through] = [&[][..], &[dist("bin/hnsctl"), "run".into()]].map(|wrapper| {
            let mut env = not_enabled().command("env");
            env.arg(option).args(wrapper).args(show).run().success()
        });
        assert_eq!(direct.stdout, through.stdout);
    }
}

/// Runs `script` with `$hnsctl`, and with `$pid` the id of a server that has 16 QPs and a name that needs escaping.
fn beside_a_server(setting: &str, script: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("a\"b\\c\n\x1b[2J");
    symlink("/usr/bin/ibv_srq_pingpong", &program).unwrap();
    let start = r#"hnsctl=$0; exec {server}< <(exec env $3 stdbuf -oL "$1" -g 3 -p $2); pid=$!; read -r -u $server"#;
    let mut bash = Sim::new(Chip::Hip09, Provider::Rust).command("bash");
    bash.args(["-c", &format!("{start}\n{script}")])
        .args([dist("bin/hnsctl"), program]);
    bash.args([&reserve_port().to_string(), setting]).run()
}

#[test]
fn promtool_accepts_the_metrics() {
    let output = beside_a_server("HNS_DCA=1", r#"echo $pid >&2; "$hnsctl" metrics"#).success();
    let labels = format!(
        r#"pid="{}",command="a\"b\\c\n\\u{{1b}}[2J""#,
        output.stderr.lines().last().unwrap()
    );
    for line in [
        format!("hns_rs_objects{{{labels},kind=\"qp\"}} 16\n"),
        format!("hns_rs_memory_bytes{{{labels},kind=\"send_rings\"}} 4096\n"),
        format!("hns_rs_dca_attaches_total{{{labels}}} 0\n"),
    ] {
        assert!(output.stdout.contains(&line), "{line}{output}");
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, &output.stdout).unwrap();
    let promtool = Packages::new(Suite::Trixie, Arch::HOST, ["promtool"])
        .runnable()
        .fetch()
        .unwrap();
    let mut check = promtool.command("usr/bin/promtool");
    let checked = check
        .args(["check", "metrics"])
        .stdin(file.reopen().unwrap())
        .output()
        .unwrap();
    assert!(checked.status.success(), "{checked:?}");
}

#[test]
fn a_watch_escapes_the_name_sees_a_stop_and_ends_with_the_process() {
    let script = r#"
        kill -STOP $pid
        exec {watch}< <("$hnsctl" inspect --watch $pid; echo "status $?")
        for report in 1 2; do
            until read -r -u $watch line && echo "$line" && [[ $line = CQ* ]]; do :; done
        done
        kill -KILL $pid; cat <&$watch
    "#;
    let output = beside_a_server("HNS_DCA=0", script).success();
    assert!(
        output.stdout.matches(r#"(a\"b\\c\n\u{1b}[2J)"#).count() >= 2,
        "{output}"
    );
    assert!(
        !output.stdout.contains('\x1b') && output.stderr.contains("has ended"),
        "{output}"
    );
    assert!(
        output.stdout.contains("has stopped it") && output.stdout.ends_with("status 0\n"),
        "{output}"
    );
}

#[test]
fn inspect_says_why_it_cannot_look() {
    let c = beside_a_server("HNS_PROVIDER=system", r#""$hnsctl" inspect $pid"#);
    assert!(
        c.stderr
            .contains("has opened no device through the Rust provider"),
        "{c}"
    );
    // A process of another version, and one whose marker names memory that it does not have.
    let marked = compile("marked.c", &[]);
    for (marker, cause) in [
        ("hns-rs-1:hns_0", "another version"),
        ("hns-rs-2 registry=10", "another program"),
    ] {
        let output = Command::new(&marked)
            .arg(marker)
            .arg(dist("bin/hnsctl"))
            .run();
        assert!(
            output.status.code() == Some(1) && output.stderr.contains(cause),
            "{output}"
        );
    }
}

#[test]
fn another_user_cannot_look() {
    // A new user namespace has no right to trace a process outside it.
    let output = beside_a_server(
        "HNS_DCA=0",
        r#"unshare --user env -i "$hnsctl" inspect $pid"#,
    );
    assert!(
        output.stdout.is_empty() && output.stderr.contains("only by root"),
        "{output}"
    );
}

/// Has gdb print these probes' names and arguments.
fn gdb_commands() -> String {
    let mut commands =
        String::from("handle SIGSEGV nostop noprint pass\nset breakpoint pending on\n");
    for (name, count) in [
        ("post_send", 10),
        ("post_recv", 5),
        ("poll_cq", 10),
        ("dca_attach", 3),
    ] {
        let formats = " %lu".repeat(count - 1);
        let arguments = String::from_iter((1..count).map(|at| format!(", $_probe_arg{at}")));
        commands += &format!("break -probe-stap rdma_core_hns:{name}\ncommands\nsilent\n");
        commands += &format!("printf \"{name} %s{formats}\\n\", $_probe_arg0{arguments}\n");
        commands += "continue\nend\n";
    }
    commands + "run\n"
}

#[test]
fn gdb_sees_the_probes_with_their_arguments() {
    // Each end has a log of its own, since gdb writes a line in pieces.
    let gdb = r#"exec gdb -q -nx -batch -x commands --args ibv_rc_pingpong "$@" > "log.$#""#;
    for options in ["", "-N"] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("commands"), gdb_commands()).unwrap();
        let mut stage = Stage::pair(&Sim::new(Chip::Hip09, Provider::Rust), "sh", "");
        stage.command.current_dir(&folder).args(["-c", gdb, "sh"]);
        let arguments = format!("-d hns_0 -g 3 -n 3 -r 5 -s 100 {options}");
        stage.env("HNS_DCA", "1").with(&arguments).run();
        let read = |file: std::io::Result<fs::DirEntry>| fs::read_to_string(file?.path());
        let logs = String::from_iter(fs::read_dir(&folder).unwrap().flat_map(read));
        // The example's ids are 2 for a send and 1 for a receive.
        for (start, end, count) in [
            ("post_send hns_0 2 1 ", " 4294967295 2 100 2 0 255", 6),
            ("post_recv hns_0 1 1 ", " 0", 10),
            ("poll_cq hns_0 1 0 128 ", " 100", 6),
            ("dca_attach hns_0 ", " 4096", 2),
        ] {
            let lines = logs
                .lines()
                .filter(|it| it.starts_with(start) && it.ends_with(end));
            assert_eq!(lines.count(), count, "{start}\n{logs}");
        }
    }
}
