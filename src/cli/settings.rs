//! Where the configuration comes from: a file, or flags and their variables.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use crate::{
    ConfigError,
    config::{Config, Listen, Origin, Ports, Stamps},
    request::KEY_KINDS,
};

const DEFAULT_FILE: &str = "penstock.toml";

#[derive(clap::Args)]
pub struct Settings {
    /// The configuration file [default: ./penstock.toml]
    #[arg(short, long, env = "PENSTOCK_CONFIG", value_name = "FILE", global = true, help_heading = "Settings")]
    config: Option<OsString>,
    /// Addresses to listen on, overriding the file [default: :8080]
    #[arg(
        long,
        env = "PENSTOCK_LISTEN",
        value_name = "ADDRESS",
        value_delimiter = ',',
        global = true,
        help_heading = "Settings"
    )]
    listen: Vec<String>,
    /// The app, such as http://localhost:3000
    #[arg(long, env = "PENSTOCK_UPSTREAM", value_name = "URL", global = true, help_heading = "Instead of a file")]
    pub upstream: Option<String>,
    /// What each client may send, such as 100/min
    #[arg(long, env = "PENSTOCK_LIMIT", value_name = "RATE", global = true, help_heading = "Instead of a file")]
    limit: Option<String>,
    #[arg(
        long,
        env = "PENSTOCK_KEY",
        help = format!("What to count by: {KEY_KINDS} [default: ip]"),
        value_delimiter = ',',
        global = true,
        help_heading = "Instead of a file"
    )]
    key: Vec<String>,
    /// How many may come at once [default: the limit's count]
    #[arg(long, env = "PENSTOCK_BURST", value_name = "COUNT", global = true, help_heading = "Instead of a file")]
    burst: Option<String>,
    /// token-bucket, leaky-bucket, fixed-window or sliding-window
    #[arg(long, env = "PENSTOCK_ALGORITHM", value_name = "NAME", global = true, help_heading = "Instead of a file")]
    algorithm: Option<String>,
    /// Proxies whose X-Forwarded-For is believed, such as 10.0.0.0/8 or private
    #[arg(
        long,
        env = "PENSTOCK_TRUSTED_PROXIES",
        value_name = "RANGES",
        value_delimiter = ',',
        global = true,
        help_heading = "Instead of a file"
    )]
    pub trusted_proxies: Vec<String>,
}

/// A TOML string, in which `${` means itself. JSON's escapes are TOML's too.
pub fn quoted(text: &str) -> String {
    serde_json::Value::from(text.replace("${", "$${")).to_string()
}

pub fn quoted_list(items: &[String]) -> String {
    format!("[{}]", items.iter().map(|item| quoted(item)).collect::<Vec<_>>().join(", "))
}

impl Settings {
    /// The flags that stand for a file, each with its line of TOML. An empty variable is not set.
    fn lines(&self) -> Vec<(&'static str, String)> {
        let one = |value: &Option<String>| value.as_deref().filter(|value| !value.is_empty()).map(quoted);
        let many = |values: &[String]| values.iter().any(|value| !value.is_empty()).then(|| quoted_list(values));
        let all = [
            ("upstream", "", one(&self.upstream)),
            ("limit", "rule.default.", one(&self.limit)),
            ("key", "rule.default.", many(&self.key)),
            ("burst", "rule.default.", one(&self.burst)),
            ("algorithm", "rule.default.", one(&self.algorithm)),
            ("trusted-proxies", "client.", many(&self.trusted_proxies)),
        ];
        all.into_iter()
            .filter_map(|(flag, table, value)| {
                Some((flag, format!("{table}{} = {}\n", flag.replace('-', "_"), value?)))
            })
            .collect()
    }

    pub fn listen(&self) -> Result<Vec<Listen>, ConfigError> {
        let each = self.listen.iter().filter(|address| !address.is_empty()).map(|address| address.parse());
        each.collect::<Result<_, _>>().map_err(|mistake| ConfigError::unreadable(format!("--listen: {mistake}")))
    }

    /// The ports alone, which need no upstream and no limit.
    pub fn load_ports(&self) -> Result<Ports, ConfigError> {
        let origin = if self.file().is_some() { self.origin()? } else { Origin::Text(String::new()) };
        origin.load_ports(&self.listen()?)
    }

    /// The file, if one is named or the default one exists.
    fn file(&self) -> Option<PathBuf> {
        self.config
            .clone()
            .filter(|path| !path.is_empty())
            .map(PathBuf::from)
            .or_else(|| Path::new(DEFAULT_FILE).exists().then(|| DEFAULT_FILE.into()))
    }

    pub fn origin(&self) -> Result<Origin, ConfigError> {
        let lines = self.lines();
        let has = |name| lines.iter().any(|(flag, _)| *flag == name);
        Err(ConfigError::unreadable(match (self.file(), lines.first()) {
            (Some(file), None) => return Ok(Origin::File(file)),
            (Some(file), Some((flag, _))) => format!(
                "--{flag} (or PENSTOCK_{}) cannot be used together with {}: put the setting in the file, or do without the file",
                flag.to_uppercase().replace('-', "_"),
                file.display()
            ),
            (None, _) if has("upstream") && has("limit") => {
                return Ok(Origin::Text(lines.into_iter().map(|(_, line)| line).collect()));
            }
            (None, _) => format!(
                "set both --upstream and --limit (or PENSTOCK_UPSTREAM and PENSTOCK_LIMIT), or give a file with -c FILE; there is no {}",
                std::path::absolute(DEFAULT_FILE).unwrap_or(DEFAULT_FILE.into()).display()
            ),
        }))
    }

    pub fn load(&self) -> Result<Config, ConfigError> {
        self.load_stamped().map(|(config, _)| config)
    }

    pub fn load_stamped(&self) -> Result<(Config, Stamps), ConfigError> {
        let origin = self.origin()?;
        match origin.load_stamped(&self.listen()?) {
            (Ok(config), stamps) => Ok((config, stamps)),
            (Err(error), _) if origin.path().is_some() => Err(error),
            // The user wrote flags, so a mistake is put down to its flag and not to our TOML.
            (Err(error), _) => {
                let lines = self.lines();
                let flag = |line: Option<usize>| lines.get(line.unwrap_or(1) - 1).map_or("", |(flag, _)| flag);
                let each: Vec<_> = error
                    .mistakes
                    .iter()
                    .map(|mistake| format!("--{}: {}", flag(mistake.line), mistake.message))
                    .collect();
                Err(ConfigError::unreadable(each.join("; ")))
            }
        }
    }
}
