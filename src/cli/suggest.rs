//! `penstock suggest`: it surveys a log, writes rules, and replays the log through them.

use std::{fmt::Write, io};

use serde_json::json;

use super::{
    Settings,
    replay::{Args, with_progress},
    settings::{quoted, quoted_list},
};
use crate::{
    ConfigError,
    config::{Config, Origin},
    replay::{Advice, Summary, open_log, replay, survey},
};

pub fn run(settings: &Settings, args: &Args) -> anyhow::Result<String> {
    // The logs are read twice, which a pipe does not allow.
    let (mut logs, mut copies) = (args.logs.clone(), Vec::new());
    for log in logs
        .iter_mut()
        .filter(|log| log.as_os_str() == "-" || log.metadata().is_ok_and(|log| !log.is_file() && !log.is_dir()))
    {
        let mut copy = tempfile::NamedTempFile::new()?;
        io::copy(&mut open_log(log)?, &mut copy)?;
        *log = copy.path().into();
        copies.push(copy);
    }
    let head = head(settings)?;
    let client = load(&format!("{head}\n[rule.any]\nlimit = '1/s'"))?.policy.client;
    let advice = with_progress(&logs, |inputs| survey(&client, inputs))?;
    let config = load(&write_file(&head, &advice, None))?;
    let summary = with_progress(&logs, |inputs| replay(config.policy, inputs))?;
    let file = write_file(&head, &advice, Some(&summary));
    args.report.show(&json!({ "config": file, "thin": advice.thin, "replay": summary }), |_| file.clone())
}

/// Only a flag can be at fault here, and its line in our text would mean nothing to the user.
fn load(text: &str) -> Result<Config, ConfigError> {
    let messages =
        |error: ConfigError| error.mistakes.into_iter().map(|mistake| mistake.message).collect::<Vec<_>>().join("; ");
    Origin::Text(text.into()).load(&[]).map_err(|error| ConfigError::unreadable(messages(error)))
}

fn head(settings: &Settings) -> Result<String, ConfigError> {
    let mut head = match &settings.upstream {
        Some(url) => format!("upstream = {}\n", quoted(url)),
        None => "upstream = \"http://localhost:3000\"   # change this to your app\n".into(),
    };
    let mut listen: Vec<_> = settings.listen()?.iter().map(ToString::to_string).collect();
    // The app may be on the port that Penstock takes by default.
    listen.extend((listen.is_empty() && head.contains(":8080")).then(|| ":8081".into()));
    head.extend((!listen.is_empty()).then(|| format!("listen = {}\n", quoted_list(&listen))));
    if !settings.trusted_proxies.is_empty() {
        let _ = write!(head, "\n[client]\ntrusted_proxies = {}\n", quoted_list(&settings.trusted_proxies));
    }
    Ok(head)
}

fn write_file(head: &str, advice: &Advice, summary: Option<&Summary>) -> String {
    let mut file = String::new();
    if let Some(summary) = summary {
        comment(
            &mut file,
            &format!("Suggested from {} lines, of which {} were skipped.", summary.lines, summary.skipped),
        );
        advice.thin.iter().chain(&summary.notes).for_each(|note| comment(&mut file, &format!("NOTE: {note}")));
        comment(&mut file, "Run it with `dry_run = true` in each rule for a while before you enforce it.");
    }
    let _ = write!(file, "\n{head}");
    for rule in &advice.rules {
        file.push('\n');
        comment(&mut file, &rule.evidence);
        if let Some(result) = summary.and_then(|summary| summary.rules.get(&rule.name)) {
            let [refused, matched, of_clients, clients] =
                [result.refused, result.matched, result.clients_refused, result.clients].map(Option::unwrap_or_default);
            comment(
                &mut file,
                &format!(
                    "Over the whole log, it would have refused {refused} of {matched} requests, from {of_clients} of {clients} clients."
                ),
            );
        }
        let _ = writeln!(file, "[rule.{}]", rule.name);
        if let Some((method, path)) = &rule.endpoint {
            let _ = writeln!(file, "match = {{ path = {}, method = {} }}", quoted(&format!("{path}$")), quoted(method));
        }
        let _ = writeln!(file, "limit = \"{}\"", rule.limit);
    }
    file
}

/// Appends `text` as comment lines that fit a screen.
fn comment(file: &mut String, text: &str) {
    let mut line = String::from("#");
    for word in text.split_whitespace() {
        if line.len() + word.len() >= 100 {
            let _ = writeln!(file, "{}", std::mem::replace(&mut line, "#".into()));
        }
        line.extend([" ", word]);
    }
    let _ = writeln!(file, "{line}");
}
