//! Every configuration in the docs and the examples.

use std::{fs, path::PathBuf};

use crate::support::*;

fn files(folder: &str, ending: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(source(folder)).unwrap().flatten().map(|file| file.path());
    all.filter(|path| path.extension().is_some_and(|found| found == ending)).collect()
}

/// Each sample as a whole file. One that shows only a part is given an upstream or a rule.
fn samples() -> Vec<String> {
    let read = |path: &PathBuf| fs::read_to_string(path).unwrap();
    let mut samples: Vec<_> = ["config", "docker/sidecar", "docker/shared-limits"]
        .iter()
        .flat_map(|folder| files(folder, "toml"))
        .map(|path| read(&path))
        .collect();
    for page in [files(".", "md"), files("docs", "md")].concat().iter().map(read) {
        samples.extend(page.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()));
    }
    let manifest = read(&source("docker/kubernetes.yaml"));
    samples.push(manifest.split_once("penstock.toml: |\n").unwrap().1.split("---").next().unwrap().into());
    samples.retain(|sample| !sample.contains("[dependencies]"));
    for sample in &mut samples {
        if !sample.lines().any(|line| line.trim_start_matches([' ', '[']).starts_with("upstream")) {
            sample.insert_str(0, "upstream = 'app:80'\n");
        }
        if !sample.contains("[rule.") && !sample.contains("concurrency") {
            sample.push_str("\n[rule.any]\nlimit = '1/s'\n");
        }
    }
    assert!(samples.len() > 10);
    samples
}

#[test]
fn every_sample_passes_check() {
    let (folder, certificate) = (tempfile::TempDir::new().unwrap(), Certificate::new("localhost"));
    for sample in samples() {
        // The files that a sample names are made for it.
        for name in sample
            .split('"')
            .map(|text| text.trim_start_matches("file:"))
            .filter(|name| !name.contains(['/', ' ', '\n', '*']))
        {
            match name.rsplit('.').next().unwrap() {
                ending @ ("pem" | "key") if name.contains('.') => {
                    fs::write(folder.path().join(name), fs::read(certificate.file(ending)).unwrap()).unwrap()
                }
                "txt" | "html" => fs::write(folder.path().join(name), "192.0.2.1").unwrap(),
                "json" => {
                    fs::write(folder.path().join(name), r#"{"prefixes": [{"ipv4Prefix": "192.0.2.0/24"}]}"#).unwrap()
                }
                _ => {}
            }
        }
        fs::write(folder.path().join("penstock.toml"), &sample).unwrap();
        let output = penstock(folder.path())
            .arg("check")
            .env("PENSTOCK_ADMIN_TOKEN", "t")
            .env("REDIS_PASSWORD", "p")
            .env("PASS_SECRET", "s")
            .env("API_KEY", "k")
            .output()
            .unwrap();
        assert!(output.status.success(), "{sample}\n{}", both_outputs(&output));
    }
}

#[test]
fn the_reference_names_every_key() {
    fn keys(schema: &serde_json::Value, found: &mut Vec<String>) {
        found.extend(schema["properties"].as_object().into_iter().flat_map(|properties| properties.keys().cloned()));
        let inner = schema
            .as_object()
            .into_iter()
            .flat_map(|object| object.values())
            .chain(schema.as_array().into_iter().flatten());
        inner.for_each(|value| keys(value, found));
    }
    let (mut found, reference) = (Vec::new(), fs::read_to_string(source("docs/configuration.md")).unwrap());
    keys(&serde_json::from_str(&run(penstock(&source(".")).arg("schema"))).unwrap(), &mut found);
    assert!(found.len() > 60);
    found.retain(|key| {
        ![format!("`{key}`"), format!("[{key}"), format!(".{key}.")].iter().any(|form| reference.contains(form))
    });
    assert_eq!(found, [""; 0]);
}

#[test]
#[ignore = "needs python3-jsonschema"]
fn every_sample_fits_the_schema_and_a_misspelling_does_not() {
    let schema = run(penstock(&source(".")).arg("schema"));
    let script = "import json, sys, tomllib, jsonschema\nfor text in sys.argv[2:]: jsonschema.validate(tomllib.loads(text), json.loads(sys.argv[1]))";
    run(command("/usr/bin/python3 -c").args([script, &schema]).args(samples()));
    let misspelt = command("/usr/bin/python3 -c").args([script, &schema, "rule.a.limt = '1/s'"]).output().unwrap();
    assert!(both_outputs(&misspelt).contains("'limt' was unexpected"));
}

#[test]
#[ignore = "needs systemd-analyze"]
fn systemd_accepts_the_units() {
    let folder = tempfile::TempDir::new().unwrap();
    let unit = fs::read_to_string(source("config/systemd/penstock.service"))
        .unwrap()
        .replace("/usr/local/bin/penstock", BINARY);
    fs::write(folder.path().join("penstock.service"), unit).unwrap();
    fs::copy(source("config/systemd/penstock.socket"), folder.path().join("penstock.socket")).unwrap();
    let units = ["penstock.service", "penstock.socket"].map(|name| folder.path().join(name));
    let output = command("systemd-analyze verify").args(units).output().unwrap();
    assert!(output.status.success(), "{}", both_outputs(&output));
    assert!(!both_outputs(&output).contains("penstock.s"), "{}", both_outputs(&output));
}

#[test]
#[ignore = "needs promtool"]
fn prometheus_accepts_the_metrics_and_the_alerts_name_real_ones() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("{ADMIN}; {NO_LIMIT}"));
    proxy.ask("GET /");
    let page = connect(proxy.admin_address()).ask("GET /metrics").text();
    fs::write(proxy.path("metrics"), &page).unwrap();
    run(command("promtool check metrics").stdin(fs::File::open(proxy.path("metrics")).unwrap()));
    let alerts = source("config/prometheus/alerts.yml");
    run(command("promtool check rules").arg(&alerts));
    let alerts = fs::read_to_string(alerts).unwrap();
    let mut names =
        alerts.split(|c: char| !c.is_ascii_lowercase() && c != '_').filter(|word| word.starts_with("penstock_"));
    assert!(names.all(|name| page.contains(&format!("# TYPE {name} "))));
}
