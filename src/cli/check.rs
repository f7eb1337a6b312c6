//! `penstock check`.

use std::fmt::Write;

use bytesize::ByteSize;
use serde::Serialize;
use serde_json::json;

use super::{Report, Settings, print};
use crate::{
    algorithm::in_words,
    config::{Charging, Config, Listen, Location, Rule, warnings},
    request::AddressSet,
    store::Table,
};

#[derive(Serialize)]
struct Checked {
    ok: bool,
    routes: Vec<Described>,
    rules: Vec<CheckedRule>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Described {
    name: String,
    description: String,
}

#[derive(Serialize)]
struct CheckedRule {
    name: String,
    description: String,
    algorithm: Option<&'static str>,
    /// What one key can spend in any span of the period.
    most_per_period: Option<u64>,
    period_seconds: Option<f64>,
    max_memory_bytes: usize,
}

pub fn run(settings: &Settings, report: &Report) -> anyhow::Result<String> {
    let config = settings.load().inspect_err(|error| {
        if report.json {
            print(&format!("{:#}", json!({ "ok": false, "errors": error.mistakes })));
        }
    })?;
    let checked = Checked {
        ok: true,
        routes: config
            .routes
            .iter()
            .map(|route| Described { name: route.name().into(), description: route.to_string() })
            .collect(),
        rules: config.policy.rules.iter().map(|rule| check_rule(rule, &config)).collect(),
        warnings: warnings(&config.policy),
    };
    report.show(&checked, |checked| in_text(checked, &config))
}

fn check_rule(rule: &Rule, config: &Config) -> CheckedRule {
    let (budget, store) = (rule.budget(), &config.policy.store);
    let counted = budget.filter(|budget| budget.charging != Charging::AppTime);
    let memory = budget.into_iter().flat_map(|budget| {
        let keys = if rule.key.is_global() { 1 } else { store.max_keys };
        let marked = budget.ban_for.is_some() || matches!(store.location, Location::Redis(_));
        let all = budget.tiers.iter().filter_map(|tier| tier.allowance).chain([budget.allowance]);
        all.map(move |allowance| Table::bytes_for(keys, &allowance.meter, marked))
    });
    CheckedRule {
        name: rule.name.clone(),
        description: rule.to_string(),
        algorithm: budget.map(|budget| budget.algorithm.name()),
        most_per_period: counted.map(|budget| budget.most_in_a_period()),
        period_seconds: budget.map(|budget| budget.allowance.rate.period.as_secs_f64()),
        max_memory_bytes: memory.max().unwrap_or(0),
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
        if rule.max_memory_bytes > 0 {
            let _ =
                writeln!(text, "  It takes up to {} of memory.", ByteSize(rule.max_memory_bytes as u64).display().si());
        }
    }
    for warning in &checked.warnings {
        let _ = write!(text, "\nwarning: {warning}\n");
    }
    text + "\nThe configuration is valid."
}
