//! `penstock replay`.

use std::{fmt::Write, path::PathBuf};

use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;

use super::{Report, Settings, table};
use crate::{
    algorithm::{SECOND, in_words},
    replay::{Inputs, Summary, replay},
};

/// The characters in the longest bar.
const BAR: u64 = 40;

#[derive(clap::Args)]
pub struct Args {
    /// Access logs, plain or gzipped, in any order; - is standard input
    #[arg(value_name = "LOG", required = true)]
    pub(super) logs: Vec<PathBuf>,
    #[command(flatten)]
    pub(super) report: Report,
}

pub fn run(settings: &Settings, args: &Args) -> anyhow::Result<String> {
    let config = settings.load()?;
    let summary = with_progress(&args.logs, |inputs| replay(config.policy, inputs))?;
    args.report.show(&summary, in_text)
}

/// Gives `work` the logs, with a bar that follows how far they are read, if this is a terminal.
pub fn with_progress<T>(logs: &[PathBuf], work: impl FnOnce(Inputs) -> std::io::Result<T>) -> anyhow::Result<T> {
    let total = logs.iter().filter_map(|log| log.metadata().ok()).map(|log| log.len()).sum();
    let style = if total > 0 { "{wide_bar} {bytes} of {total_bytes}, {eta} left" } else { "{spinner} {bytes}" };
    let bar = ProgressBar::new(total).with_style(ProgressStyle::with_template(style)?);
    let result = Inputs::open(logs, |log| Box::new(bar.wrap_read(log))).and_then(work);
    bar.finish_and_clear();
    Ok(result?)
}

fn bar(count: u64, most: u64, block: &str) -> String {
    block.repeat((count * BAR).div_ceil(most.max(1)) as usize)
}

fn in_text(summary: &Summary) -> String {
    let mut text = format!(
        "{} lines, {} skipped. {} requests would be refused.\n\n",
        summary.lines, summary.skipped, summary.refused
    );
    let rules = summary.rules.iter().map(|(name, rule)| {
        let counts = [rule.matched, rule.held, rule.refused, rule.clients, rule.clients_held, rule.clients_refused];
        let [matched, held, refused, clients, clients_held, clients_refused] =
            counts.map(|count| count.map_or("?".into(), |count| count.to_string()));
        [name.clone(), matched, held, refused, clients, clients_held, clients_refused]
    });
    text += &table(["RULE", "MATCHED", "HELD", "REFUSED", "CLIENTS", "OF THEM HELD", "OF THEM REFUSED"], rules);
    text.push('\n');
    for (name, rule) in &summary.rules {
        let extent =
            if rule.matched.is_some() { format!(" for {} lines", rule.undecided_lines) } else { String::new() };
        text.extend(rule.undecided.iter().map(|why| format!("\nThe log cannot decide {name}{extent}: {why}.")));
    }
    text.extend(summary.notes.iter().map(|note| format!("\nNote: {note}")));

    if !summary.most_refused.is_empty() {
        text += "\n\nRefused most\n";
    }
    for client in &summary.most_refused {
        let _ = writeln!(text, "  {}: {} of {} requests", client.client, client.refused, client.requests);
        text.extend(client.paths.iter().chain(&client.user_agents).map(|line| format!("      {line}\n")));
    }

    let _ = writeln!(
        text,
        "\nRequests in each {}, in UTC: ░ passed, █ refused",
        in_words(summary.timeline_seconds * SECOND).trim_start_matches("1 ")
    );
    let most = summary.timeline.iter().map(|interval| interval.requests).max().unwrap_or(0);
    for interval in &summary.timeline {
        let time = Timestamp::from_second(interval.start as i64).unwrap_or_default().strftime("%Y-%m-%d %H:%M");
        let bars = bar(interval.requests - interval.refused, most, "░") + &bar(interval.refused, most, "█");
        let _ = writeln!(text, "  {time}  {bars:42} {} ({} refused)", interval.requests, interval.refused);
    }

    for (name, rule) in summary.rules.iter().filter(|(_, rule)| rule.nearness.iter().any(|&count| count > 0)) {
        let _ = writeln!(text, "\nHow near the other clients came to the limit of {name}, at their peak");
        let most = rule.nearness.iter().copied().max().unwrap_or(0);
        for (fifth, &count) in rule.nearness.iter().enumerate() {
            let _ = writeln!(text, "  up to {:3}%  {:41} {count}", 20 * (fifth + 1), bar(count, most, "░"));
        }
    }
    text
}
