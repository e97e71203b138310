//! `hnsctl run` and `hnsctl env`: giving one program the Rust provider through its environment.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{getegid, geteuid};
use serde_json::Value;

use crate::exports::Exports;
use crate::installation::{Installation, LIBRARY};
use crate::paths::real_path;
use crate::{Provider, devices, verbs};

#[derive(clap::Args)]
pub struct Settings {
    /// Turn DCA on.
    #[arg(long)]
    dca: bool,
}

type Variables = BTreeMap<&'static str, OsString>;

/// Puts `path` at the front of a list, such as a variable's value, unless it is there already.
fn prepend(path: &Path, list: Option<OsString>) -> OsString {
    let list = list.unwrap_or_default();
    let others = env::split_paths(&list).filter(|other| other != path && !list.is_empty());
    let all = Vec::from_iter(
        [path.to_owned()]
            .into_iter()
            .chain(others)
            .map(OsString::from),
    );
    all.join(OsStr::new(":"))
}

fn variables(settings: &Settings, installation: &Installation) -> Result<Variables> {
    let directory = installation.directory();
    ensure!(
        !directory
            .as_os_str()
            .as_bytes()
            .iter()
            .any(|byte| b":;\n".contains(byte)),
        "{directory:?} has a `:`, a `;` or a line break in it, which libibverbs or the loader would misread"
    );
    // libibverbs ignores IBV_DRIVERS once RDMAV_DRIVERS is set.
    let drivers = env::var_os("RDMAV_DRIVERS").or_else(|| env::var_os("IBV_DRIVERS"));
    let mut variables = Variables::from([
        ("RDMAV_DRIVERS", prepend(&directory.join("libhns"), drivers)),
        // A program that is linked with -lhns gets whichever library the loader finds.
        (
            "LD_LIBRARY_PATH",
            prepend(directory, env::var_os("LD_LIBRARY_PATH")),
        ),
        ("HNS_PROVIDER", Provider::Rust.name().into()),
    ]);
    variables.extend(settings.dca.then(|| ("HNS_DCA", "1".into())));
    Ok(variables)
}

pub fn print(settings: &Settings, out: &mut impl Write) -> Result<()> {
    for (name, value) in variables(settings, &Installation::find()?)? {
        let value = shlex::bytes::try_quote(value.as_bytes())?;
        out.write_all(&[name.as_bytes(), b"=", &value, b"\n"].concat())?;
    }
    Ok(())
}

/// Finds a program as `execvp` does.
fn find_program(name: &OsStr) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    which::which_in(name, Some(path), ".")
        .or_else(|_| bail!("there is no program {name:?} that may be run"))
}

/// The interpreter that a script's first line names.
fn interpreter(program: &Path) -> Option<OsString> {
    let mut lines = BufReader::new(File::open(program).ok()?.take(256)).split(b'\n');
    let line = lines.next()?.ok()?;
    let words = line
        .strip_prefix(b"#!")?
        .split(|byte| b" \t".contains(byte));
    let mut words = words.filter(|word| !word.is_empty());
    let name = match words.next()? {
        b"/usr/bin/env" => words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='))?,
        name => name,
    };
    Some(OsStr::from_bytes(name).into())
}

/// The loader and libibverbs ignore the environment of a program that gains privileges when it starts.
fn check_gains_no_privilege(executable: &Path) -> Result<()> {
    let file = executable.metadata()?;
    let gains = file.mode() & libc::S_ISUID != 0 && file.uid() != geteuid().as_raw()
        || file.mode() & libc::S_ISGID != 0 && file.gid() != getegid().as_raw()
        || !verbs::is_root() && File::open(executable).is_ok_and(|it| verbs::has_capabilities(&it));
    ensure!(
        !gains,
        "{} is set-uid, set-gid or has capabilities, so only `hnsctl enable` can change its provider",
        executable.display()
    );
    Ok(())
}

/// The libraries that the loader finds for `executable`, and last the libibverbs that it would find for a later
/// `dlopen`. A static program has none.
fn libraries(executable: &Path, variables: &Variables) -> Result<Vec<PathBuf>> {
    const LIBIBVERBS: &str = "libibverbs.so.1";
    let mut loader = Command::new(verbs::dynamic_loader());
    loader
        .args(["--preload", LIBIBVERBS, "--list"])
        .arg(executable);
    let listing = loader.envs(variables).stdin(Stdio::null()).output();
    let listing = listing.context("cannot run the dynamic loader")?.stdout;
    // A line is `NAME => FILE (ADDRESS)`, or has only the file if the program names a path.
    let file = |line: &str| {
        let (names, _) = line.trim().rsplit_once(" (")?;
        names.splitn(2, " => ").last().map(PathBuf::from)
    };
    let mut files = Vec::from_iter(String::from_utf8_lossy(&listing).lines().filter_map(file));
    files.sort_by_key(|file| file.ends_with(LIBIBVERBS));
    Ok(files)
}

/// Has another hnsctl, with these `variables` and the program's `libibverbs`, open each device.
fn check_answers(
    settings: &Settings,
    variables: &Variables,
    libibverbs: Option<&Path>,
) -> Result<()> {
    let mut trial = Command::new(Installation::find()?.program());
    trial.args(["status", "--json"]).envs(variables);
    // LD_PRELOAD ends a path at a space, so it gets only the file's name.
    if let Some((folder, file)) = libibverbs.and_then(|path| path.parent().zip(path.file_name())) {
        let folders = variables.get("LD_LIBRARY_PATH").cloned();
        trial.env("LD_LIBRARY_PATH", prepend(folder, folders));
        trial.env(
            "LD_PRELOAD",
            prepend(file.as_ref(), env::var_os("LD_PRELOAD")),
        );
    }
    let output = trial
        .stdin(Stdio::null())
        .output()
        .context("cannot run hnsctl")?;
    let said = String::from_utf8_lossy(&output.stderr);
    let said = String::from_iter(said.lines().map(|line| format!("\n  {line}")));
    let status: Value = serde_json::from_slice(&output.stdout)
        .or_else(|_| bail!("`hnsctl status` has failed:{said}"))?;
    ensure!(
        !devices::of(&status).is_empty(),
        "there is no hns device{said}"
    );
    for device in devices::of(&status) {
        let name = device["name"].as_str().unwrap_or_default();
        match (device["error"].as_str(), device["dca"]["reason"].as_str()) {
            (Some(error), _) => bail!("{name}: {error}{said}"),
            _ if device["provider"] != Provider::Rust.name() => {
                bail!("the C provider would take {name}{said}")
            }
            (_, Some(reason)) if settings.dca => bail!("{name} has no DCA: {reason}"),
            _ => {}
        }
    }
    Ok(())
}

/// The variables with which `program` gets our provider. Fails if it would not.
fn prepare(settings: &Settings, program: &Path) -> Result<Variables> {
    let executable = match interpreter(program) {
        Some(name) => find_program(&name).context("cannot find its interpreter")?,
        None => program.to_owned(),
    };
    let executable = real_path(&executable);
    check_gains_no_privilege(&executable)?;
    let installation = Installation::find()?;
    let mut variables = variables(settings, &installation)?;
    let libraries = libraries(&executable, &variables)?;
    let find = |prefix: &str| {
        let is_named = |name: &OsStr| name.as_bytes().starts_with(prefix.as_bytes());
        let mut files = libraries.iter().map(PathBuf::as_path);
        files.find(|file| file.file_name().is_some_and(is_named))
    };
    let find_other = |prefix| find(prefix).filter(|file| real_path(file) != installation.library());
    if let Some(file) = find_other("libhns-rdmav") {
        bail!(
            "it is linked with {}, which would take the devices",
            file.display()
        );
    }
    if find(LIBRARY).is_some() {
        let ours = Exports::of(&installation.library())?;
        let mut files = libraries.iter().chain([&executable]);
        if let Some(symbol) = files.find_map(|file| ours.lacks_for(file)) {
            bail!("it needs {symbol}, which the Rust provider lacks");
        }
    }
    check_answers(settings, &variables, find("libibverbs"))?;
    if libraries.is_empty() {
        eprintln!(
            "hnsctl: {executable:?} is linked statically, so only programs that it starts get the Rust provider"
        );
    }
    // A run path in the program, as conda's have, comes before LD_LIBRARY_PATH.
    if find_other(LIBRARY).is_some() {
        ensure!(
            !installation.directory().to_string_lossy().contains(' '),
            "LD_PRELOAD cannot name a path with a space in it"
        );
        let preloads = prepend(&installation.library(), env::var_os("LD_PRELOAD"));
        variables.insert("LD_PRELOAD", preloads);
    }
    Ok(variables)
}

/// Becomes the program, so that it keeps this process's id, signals and exit status.
pub fn run(settings: &Settings, command: &[OsString]) -> Result<Infallible> {
    let (name, arguments) = command.split_first().context("no command")?;
    let program = find_program(name)?;
    let variables = prepare(settings, &program).with_context(|| format!("not running {name:?}"))?;
    let error = verbs::exec(
        Command::new(program)
            .arg0(name)
            .args(arguments)
            .envs(variables),
    );
    Err(error).with_context(|| format!("cannot run {name:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_goes_to_the_front_once_and_adds_no_empty_entry() {
        let front = |list: Option<&str>| prepend(Path::new("/ours"), list.map(OsString::from));
        assert_eq!([None, Some(""), Some("/ours")].map(front), ["/ours"; 3]);
        assert_eq!(front(Some("/a b:/ours:c")), "/ours:/a b:c");
    }
}
