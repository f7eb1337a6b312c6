//! The command line. Each command has a file, and returns what it prints.

mod admin;
mod check;
mod client;
mod demo;
mod explain;
mod replay;
mod serve;
mod settings;
mod status;
mod suggest;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, error::ErrorKind, parser::ValueSource};
use comfy_table::Table;

use self::settings::Settings;
use crate::{ConfigError, config, log};

const EXAMPLES: &str = "\
Examples:
  penstock demo
  penstock --upstream http://localhost:3000 --limit 100/min
  penstock check -c penstock.toml
  penstock -c penstock.toml";

/// A rate-limiting reverse proxy. With no command, it serves.
#[derive(Parser)]
#[command(name = "penstock", version, override_usage = "penstock [COMMAND] [-c FILE] [OPTIONS]", after_help = EXAMPLES)]
struct Cli {
    #[command(flatten)]
    settings: Settings,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Show the four algorithms on one burst, with a built-in app, then keep serving
    Demo(demo::Args),
    /// Validate the file, and say each rule back in plain words
    Check(Report),
    /// Show one request's client, route, rules and keys
    Explain(explain::Args),
    /// Try the rules on an access log
    Replay(replay::Args),
    /// Propose a file from an access log
    Suggest(replay::Args),
    #[command(flatten)]
    Admin(admin::Command),
    /// Print the file's JSON Schema
    Schema,
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(clap::Args)]
struct Report {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Report {
    /// `value` as JSON if that was asked for, or else as `text` puts it.
    fn show<T: serde::Serialize>(&self, value: &T, text: impl FnOnce(&T) -> String) -> anyhow::Result<String> {
        Ok(if self.json { serde_json::to_string_pretty(value)? } else { text(value) })
    }
}

/// Runs the command line. The status is 2 for a mistake in the settings, and 1 for any other failure.
pub fn main() -> ExitCode {
    let Cli { settings, command } = parse();
    // Redis's client takes no provider as an argument, so it needs a default.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let result = match command {
        None => serve::run(&settings),
        Some(Command::Demo(args)) => demo::run(&args),
        Some(Command::Check(report)) => check::run(&settings, &report),
        Some(Command::Explain(args)) => explain::run(&settings, &args),
        Some(Command::Replay(args)) => replay::run(&settings, &args),
        Some(Command::Suggest(args)) => suggest::run(&settings, &args),
        Some(Command::Admin(command)) => admin::run(&settings, &command),
        Some(Command::Schema) => Ok(format!("{:#}", config::schema())),
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "penstock", &mut script);
            String::from_utf8(script).map_err(Into::into)
        }
    };
    log::flush();
    match result {
        Ok(output) => {
            print(&output);
            ExitCode::SUCCESS
        }
        Err(error) => {
            let (message, status) = error
                .downcast_ref::<ConfigError>()
                .map_or((format!("error: {error:#}"), 1), |error| (error.to_string(), 2));
            let _ = writeln!(io::stderr(), "{message}");
            ExitCode::from(status)
        }
    }
}

/// Exits with a message if a flag is typed that its command would ignore.
fn parse() -> Cli {
    const SETTINGS: [&str; 8] =
        ["config", "limit", "key", "burst", "algorithm", "listen", "upstream", "trusted_proxies"];
    let matches = Cli::command().get_matches();
    let unused = match matches.subcommand_name() {
        Some("demo" | "schema" | "completions") => &SETTINGS[..],
        Some("suggest") => &SETTINGS[..5],
        _ => &[],
    };
    if let Some(flag) = unused.iter().find(|flag| matches.value_source(flag) == Some(ValueSource::CommandLine)) {
        let message = format!("this command does not use --{}", flag.replace('_', "-"));
        Cli::command().error(ErrorKind::ArgumentConflict, message).exit();
    }
    Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

/// Prints lines. A reader that has gone, such as `head`, is no error.
fn print(text: &str) {
    if !text.is_empty() {
        let _ = writeln!(io::stdout(), "{}", text.trim_end());
    }
}

/// Rows in aligned columns under a header.
fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header).add_rows(rows);
    table.trim_fmt()
}

fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
