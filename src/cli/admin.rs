//! The commands that talk to a running proxy.

use std::{fmt::Write, net::TcpStream, time::Duration};

use anyhow::{Context, bail};
use http::{Request, Uri, header};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Report, Settings,
    client::fetch,
    runtime,
    status::{self, duration},
    table,
};
use crate::admin::messages::{Ban, BanRequest, Inspection, KeyRequest, Reset};

const TOKEN: &str = "PENSTOCK_ADMIN_TOKEN";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what is wrong now, each route's load, each rule's counts, and the keys refused most
    Status(Target),
    /// Show what a key has left under each rule
    Inspect(KeyArgs),
    /// Forget a key's counts and bans
    Reset(KeyArgs),
    /// Refuse every request from an address or range
    Ban {
        address: String,
        /// How long, such as 1h
        #[arg(long = "for", value_name = "SPAN")]
        span: String,
        #[command(flatten)]
        target: Target,
    },
    /// Lift a ban made with `ban`, or a rule's ban from the whole site
    Unban {
        address: String,
        #[command(flatten)]
        target: Target,
    },
    /// Exit 0 if the proxy is up, and 1 if not
    Health(Target),
}

#[derive(clap::Args)]
pub struct KeyArgs {
    /// An address, a value as the client sends it, or a fingerprint from a log
    #[arg(value_name = "KEY")]
    which: String,
    /// Only under this rule
    #[arg(long, value_name = "NAME")]
    rule: Option<String>,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
pub struct Target {
    /// The admin port, instead of the one in the file. The token is PENSTOCK_ADMIN_TOKEN
    #[arg(long, env = "PENSTOCK_ADMIN", value_name = "URL")]
    admin: Option<String>,
    #[command(flatten)]
    report: Report,
}

pub fn run(settings: &Settings, command: &Command) -> anyhow::Result<String> {
    let key = |args: &KeyArgs| KeyRequest { key: args.which.clone(), rule: args.rule.clone() };
    match command {
        Command::Status(target) => target.call(settings, "status", None::<()>, status::in_text),
        Command::Inspect(args) => args.target.call(settings, "inspect", Some(key(args)), inspection),
        Command::Reset(args) => args.target.call(settings, "reset", Some(key(args)), reset),
        Command::Ban { address, span, target } => {
            let request = BanRequest { address: address.clone(), span: Some(span.clone()) };
            target.call(settings, "ban", Some(request), |ban: &Ban| {
                format!("{} is banned for {}.", ban.address, duration(ban.seconds))
            })
        }
        Command::Unban { address, target } => {
            let request = BanRequest { address: address.clone(), span: None };
            target.call(settings, "unban", Some(request), |ban: &Ban| format!("{} is no longer banned.", ban.address))
        }
        // Docker reserves the status 2, so every failure here is a plain one.
        Command::Health(target) => match target.health(settings) {
            Ok(()) => target.report.show(&serde_json::json!({ "ok": true }), |_| "ok".into()),
            Err(error) => bail!("{}", format!("{error:#}").trim_start_matches("error: ")),
        },
    }
}

impl Target {
    /// The admin port as `host:port`, and the token from the file.
    fn find(&self, settings: &Settings) -> anyhow::Result<Option<(String, Option<String>)>> {
        let Some(url) = &self.admin else {
            return Ok(settings.load_ports()?.admin.map(|admin| (admin.listen.local().to_string(), admin.token)));
        };
        // A file that is there may still have the token.
        let token = settings
            .load_ports()
            .ok()
            .and_then(|ports| ports.admin?.token)
            .filter(|_| std::env::var_os(TOKEN).is_none());
        let uri = url
            .parse::<Uri>()
            .ok()
            .filter(|uri| uri.scheme_str().is_none_or(|scheme| scheme == "http") && !url.contains('@'));
        let server = uri.and_then(|uri| Some(format!("{}:{}", uri.host()?, uri.port_u16().unwrap_or(80))));
        Ok(Some((server.context("--admin is a URL such as http://127.0.0.1:9090")?, token)))
    }

    fn call<T: Serialize + DeserializeOwned>(
        &self,
        settings: &Settings,
        name: &str,
        body: Option<impl Serialize>,
        text: fn(&T) -> String,
    ) -> anyhow::Result<String> {
        let (server, token) = self
            .find(settings)?
            .context("no admin port is known: add [admin] with a `token` to the file and restart, or give -c FILE or --admin URL")?;
        let token = token.or_else(|| std::env::var(TOKEN).ok());
        let token = token.context(
            "no token is known: set PENSTOCK_ADMIN_TOKEN, or `token` in [admin] and any variable that it names",
        )?;
        let request =
            if body.is_some() { Request::post(format!("/api/{name}")) } else { Request::get(format!("/api/{name}")) };
        let request = request.header(header::AUTHORIZATION, format!("Bearer {}", token.trim()));
        let body = body.map(|body| serde_json::to_string(&body)).transpose()?.unwrap_or_default();
        let response = runtime()?.block_on(fetch(&server, request, body)).with_context(|| {
            format!("cannot reach the admin port at http://{server} (a new [admin] needs a restart)")
        })?;
        let foreign =
            || format!("http://{server} answered {}, and not as Penstock's admin port does", response.status());
        if !response.status().is_success() {
            let answer: serde_json::Value = serde_json::from_slice(response.body()).ok().with_context(foreign)?;
            bail!("{}", answer["error"].as_str().with_context(foreign)?);
        }
        self.report.show(&serde_json::from_slice(response.body()).ok().with_context(foreign)?, text)
    }

    fn health(&self, settings: &Settings) -> anyhow::Result<()> {
        let Some((server, _)) = self.find(settings)? else {
            let address = settings.load_ports()?.listen[0].local();
            return TcpStream::connect_timeout(&address, Duration::from_secs(3))
                .map(drop)
                .with_context(|| format!("nothing accepts at {address}"));
        };
        let response = runtime()?.block_on(fetch(&server, Request::get("/healthz"), String::new()));
        let status = response.with_context(|| format!("cannot reach the admin port at http://{server}"))?.status();
        if status.is_success() { Ok(()) } else { bail!("http://{server}/healthz answered {status}") }
    }
}

fn inspection(inspection: &Inspection) -> String {
    let rows = inspection.rules.iter().map(|key| {
        let left = format!("{} of {} {}", key.remaining, key.limit, key.unit);
        [
            key.rule.clone(),
            left,
            duration(key.more_in),
            duration(key.full_in),
            duration(key.banned_for),
            key.fingerprint.clone(),
        ]
    });
    let mut text = match inspection.rules.is_empty() {
        true => "No rule knows this key.".into(),
        false => table(["RULE", "LEFT", "MORE IN", "FULL IN", "BANNED FOR", "FINGERPRINT"], rows),
    };
    if inspection.banned_for > 0 {
        let who = inspection.banned_by.as_ref().map_or("An operator".into(), |rule| format!("Rule {rule}"));
        let _ = write!(text, "\n{who} has banned this address for {} more.", duration(inspection.banned_for));
    }
    text + if inspection.exempt { "\nThis address is exempt from all rules." } else { "" }
}

fn reset(reset: &Reset) -> String {
    let text = if reset.rules.is_empty() {
        "No rule had counts for this key.".into()
    } else {
        format!("Reset under: {}.", reset.rules.join(", "))
    };
    text + if reset.unbanned { " The ban on its address is lifted." } else { "" }
}
