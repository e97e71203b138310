//! Whether the self-test allows our provider to be enabled.

use anyhow::{Result, bail};
use serde_json::Value;

use super::{FAILED, PASSED, checks};
use crate::Provider;
use crate::devices::{self, Options};

/// Tests every active device. Fails if ours fails where the C provider does not. Returns a line for
/// each other failure, which is no reason to keep the C one.
pub fn allows_enabling() -> Result<Vec<String>> {
    judge(|provider| devices::ask("self-test", &Options::default(), provider))
}

fn judge(test: impl Fn(Provider) -> Result<Value>) -> Result<Vec<String>> {
    let ours = test(Provider::Rust)?;
    let active = devices::of(&ours)
        .iter()
        .enumerate()
        .filter(|(_, device)| device["port"] != "down");
    let failures: Vec<_> = active
        .flat_map(|(index, device)| failures(device).map(move |failure| (index, device, failure)))
        .collect();
    if failures.is_empty() {
        return Ok(Vec::new());
    }
    // If the C provider gives no answer, nothing speaks for ours.
    let theirs = test(Provider::System).unwrap_or_default();
    let (mut refusals, mut notes) = (String::new(), Vec::new());
    for (index, device, (name, cause)) in failures {
        let line = format!(
            "{}: {}: {cause}",
            text(&device["name"]),
            name.unwrap_or("the device")
        );
        let excused = devices::of(&theirs)
            .get(index)
            .is_some_and(|other| fails_too(other, name));
        match name {
            // A program has DCA only if it asks.
            Some(name) if name.starts_with("DCA") => notes.push(format!("{line}; do not use DCA")),
            _ if excused => notes.push(format!("{line}; the C provider fails too")),
            _ => refusals += &format!("\n  {line}"),
        }
    }
    if !refusals.is_empty() {
        bail!("the self-test fails with the Rust provider, but not with the C one:{refusals}");
    }
    Ok(notes)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Each failed check with its cause. A failure that is the whole device's has no name.
fn failures(device: &Value) -> impl Iterator<Item = (Option<&str>, &str)> {
    let failed = checks(device).filter(|check| check["result"] == FAILED);
    let whole = device["error"].as_str().map(|cause| (None, cause));
    whole
        .into_iter()
        .chain(failed.map(|check| (check["name"].as_str(), text(&check["cause"]))))
}

fn fails_too(device: &Value, name: Option<&str>) -> bool {
    !checks(device).any(|check| check["result"] == PASSED)
        || name.is_some() && failures(device).any(|(other, _)| other == name)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn device(results: [&str; 3]) -> Value {
        let names = ["send", "send (ibv_wr)", "DCA ring"];
        let check = |(name, result)| json!({ "name": name, "result": result, "cause": "why" });
        let checks: Vec<_> = names.into_iter().zip(results).map(check).collect();
        json!({ "name": "hns_0", "port": "up", "checks": checks })
    }

    fn verdict(ours: Value, theirs: Option<Value>) -> Result<usize, String> {
        let test = |provider| match (provider, &theirs) {
            (Provider::Rust, _) => Ok(json!({ "devices": [ours] })),
            (Provider::System, Some(theirs)) => Ok(json!({ "devices": [theirs] })),
            (Provider::System, None) => bail!("it crashed"),
        };
        judge(test)
            .map(|notes| notes.len())
            .map_err(|error| error.to_string())
    }

    #[test]
    fn only_a_failure_that_is_ours_alone_is_a_refusal() {
        let (good, old) = (["ok"; 3], ["ok", "not offered", "not offered"]);
        let (classic, extended) = (["failed", "ok", "ok"], ["ok", "failed", "ok"]);
        let closed = json!({ "name": "hns_0", "error": "cannot open" });
        assert_eq!(verdict(device(good), None), Ok(0));
        assert_eq!(
            verdict(json!({ "port": "down", "error": "the port is down" }), None),
            Ok(0)
        );
        assert_eq!(verdict(device(classic), Some(device(classic))), Ok(1));
        assert_eq!(
            verdict(device(["ok", "ok", "failed"]), Some(device(good))),
            Ok(1)
        );
        assert_eq!(verdict(closed.clone(), Some(closed.clone())), Ok(1));
        for (ours, theirs, named) in [
            (device(classic), Some(device(good)), "hns_0: send: why"),
            (device(classic), None, "hns_0: send: why"),
            (
                device(extended),
                Some(device(old)),
                "hns_0: send (ibv_wr): why",
            ),
            (
                closed,
                Some(device(classic)),
                "hns_0: the device: cannot open",
            ),
        ] {
            assert!(verdict(ours, theirs).unwrap_err().ends_with(named));
        }
    }
}
