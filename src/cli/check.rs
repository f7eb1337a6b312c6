//! `penstock check`.

use std::fmt::Write;

use bytesize::ByteSize;
use serde::Serialize;
use serde_json::json;

use super::{Report, Settings, print};
use crate::{
    algorithm::in_words,
    config::{Charging, Config, Kind, Listen, Rule, warnings},
    proxy::{Machine, MemoryPlan},
    request::AddressSet,
};

#[derive(Serialize)]
struct Checked {
    ok: bool,
    routes: Vec<Described>,
    rules: Vec<CheckedRule>,
    /// `None` if the file does not use the check page.
    passes: Option<String>,
    lists: Vec<CheckedList>,
    memory: Memory,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Memory {
    description: String,
    max_bytes: usize,
    key_bytes: usize,
    traffic_bytes: usize,
    program_bytes: usize,
    max_keys: usize,
}

#[derive(Serialize)]
struct Described {
    name: String,
    description: String,
}

#[derive(Serialize)]
struct CheckedList {
    description: String,
    entries: usize,
}

#[derive(Serialize)]
struct CheckedRule {
    name: String,
    description: String,
    algorithm: Option<&'static str>,
    /// What one key can spend in any span of the period.
    most_per_period: Option<u64>,
    period_seconds: Option<f64>,
    /// With `challenge`, how many budgets one address can have at once: for each key, if a pass does not replace that.
    budgets_per_address: Option<u64>,
    max_memory_bytes: usize,
}

pub fn run(settings: &Settings, report: &Report) -> anyhow::Result<String> {
    let config = settings.load().inspect_err(|error| {
        if report.json {
            print(&format!("{:#}", json!({ "ok": false, "errors": error.mistakes })));
        }
    })?;
    let plan = MemoryPlan::new(&config, Machine::read());
    let checked = Checked {
        ok: true,
        routes: config
            .routes
            .iter()
            .map(|route| Described { name: route.name().into(), description: route.to_string() })
            .collect(),
        rules: config.policy.rules.iter().map(|rule| check_rule(rule, plan.max_keys, &config)).collect(),
        passes: config.policy.challenge_in_use().map(ToString::to_string),
        lists: config
            .policy
            .lists
            .iter()
            .map(|list| CheckedList { description: list.to_string(), entries: list.entries })
            .collect(),
        memory: Memory {
            description: plan.to_string(),
            max_bytes: plan.max_memory,
            key_bytes: plan.keys,
            traffic_bytes: plan.traffic,
            program_bytes: plan.program,
            max_keys: plan.max_keys,
        },
        warnings: [warnings(&config.policy), plan.warnings()].concat(),
    };
    report.show(&checked, |checked| in_text(checked, &config))
}

fn check_rule(rule: &Rule, max_keys: usize, config: &Config) -> CheckedRule {
    let budget = rule.budget();
    let counted = budget.filter(|budget| budget.charging != Charging::AppTime);
    let challenge = config.policy.challenge_in_use().filter(|_| rule.challenge && rule.kind != Kind::Deny);
    let with_passes =
        challenge.map(|challenge| if rule.key.is_replaced_by_pass() { challenge.most_passes_at_once() } else { 1 });
    CheckedRule {
        name: rule.name.clone(),
        description: rule.to_string(),
        algorithm: budget.map(|budget| budget.algorithm.name()),
        most_per_period: counted.map(|budget| budget.most_in_a_period()),
        period_seconds: budget.map(|budget| budget.allowance.rate.period.as_secs_f64()),
        budgets_per_address: with_passes.map(|budgets| budgets.saturating_add(1)),
        max_memory_bytes: MemoryPlan::bytes_for(rule, max_keys, config),
    }
}

fn in_text(checked: &Checked, config: &Config) -> String {
    let all = |listen: &[Listen]| listen.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ");
    let mut text = format!("Listens on {}", all(&config.ports.listen));
    text.extend(config.tls.iter().map(|tls| format!(", with TLS on {}", all(&tls.listen))));
    text.extend(config.ports.admin.iter().map(|admin| format!(", with the admin port on {}", admin.listen)));
    let _ = match &config.policy.client {
        client if client.trusted_proxies == AddressSet::default() => {
            writeln!(text, ".\nEach peer is a client; no proxy is trusted.")
        }
        client => writeln!(text, ".\nTrusted proxies name the client in {}.", client.ip_header),
    };
    for route in &checked.routes {
        let _ = writeln!(text, "Route {} {}.", route.name, route.description);
    }
    for (rule, source) in checked.rules.iter().zip(&config.policy.rules) {
        let _ = writeln!(text, "\nRule {}: {}", rule.name, rule.description);
        if let Some((most, budget)) = rule.most_per_period.zip(source.budget()) {
            let _ = writeln!(
                text,
                "  A key gets at most {most} in any {}.",
                in_words(budget.allowance.rate.period).trim_start_matches("1 ")
            );
        }
        if let Some(budgets) = rule.budgets_per_address {
            let which = if source.key.is_replaced_by_pass() {
                ": the one without a pass, and one for each pass"
            } else {
                " for each key: the one without a pass, and its own with any pass"
            };
            let _ = writeln!(text, "  One address can get up to {budgets} budgets{which}.");
        }
        if rule.max_memory_bytes > 0 {
            let _ =
                writeln!(text, "  It takes up to {} of memory.", ByteSize(rule.max_memory_bytes as u64).display().si());
        }
    }
    if let Some(passes) = &checked.passes {
        let _ = writeln!(text, "\nPasses: {passes}");
    }
    if !checked.lists.is_empty() {
        text.push('\n');
    }
    for list in &checked.lists {
        let _ = writeln!(text, "List: {}.", list.description);
    }
    let _ = writeln!(text, "\nMemory: {}.", checked.memory.description);
    for warning in &checked.warnings {
        let _ = write!(text, "\nwarning: {warning}\n");
    }
    text + "\nThe configuration is valid."
}
