//! Where the access log goes, and what it must not show.

use std::{
    borrow::Cow,
    fs::File,
    io::{self, Write},
    sync::Arc,
};

use crate::{
    config::{AccessLogTarget, Config},
    log::Sink,
    request::{Input, parameter},
};

/// Clones write to the same output.
#[derive(Clone)]
pub struct AccessLog {
    pub(super) is_json: bool,
    target: AccessLogTarget,
    sink: Arc<Sink>,
    /// Query parameters whose values are keys.
    secret_parameters: Vec<String>,
}

impl AccessLog {
    /// Lines keep their order over a reload, because the sink of the `previous` log is taken over.
    pub fn open(config: &Config, previous: Option<&Self>) -> io::Result<Option<Self>> {
        let Some(target) = config.log.access.clone() else { return Ok(None) };
        let output = open(&target)?;
        let sink = match previous {
            Some(previous) => {
                previous.sink.redirect(output);
                previous.sink.clone()
            }
            None => Sink::start(output),
        };
        let mut secret_parameters = Vec::new();
        for input in config.policy.key_inputs() {
            if let Input::Parameter(name) = input {
                secret_parameters.push(name);
            }
        }
        Ok(Some(Self { is_json: config.log.json, target, sink, secret_parameters }))
    }

    pub fn reopen(&self) -> io::Result<()> {
        self.sink.redirect(open(&self.target)?);
        Ok(())
    }

    pub fn flush(&self) {
        self.sink.finish();
    }

    pub(super) fn write(&self, line: &[u8]) {
        self.sink.push(line);
    }

    /// A target or URL, with the values of key parameters starred out.
    pub(super) fn mask<'a>(&self, url: Cow<'a, str>) -> Cow<'a, str> {
        if self.secret_parameters.is_empty() {
            return url;
        }
        let Some((path, query)) = url.split_once('?') else { return url };
        let pairs: Vec<_> = query.split('&').map(|pair| self.mask_pair(pair)).collect();
        format!("{path}?{}", pairs.join("&")).into()
    }

    fn mask_pair<'a>(&self, pair: &'a str) -> Cow<'a, str> {
        let is_secret = self.secret_parameters.iter().any(|name| parameter(pair, name).next().is_some());
        match pair.split_once('=') {
            Some((name, _)) if is_secret => format!("{name}=***").into(),
            _ => pair.into(),
        }
    }
}

fn open(target: &AccessLogTarget) -> io::Result<Box<dyn Write + Send>> {
    let AccessLogTarget::File(path) = target else { return Ok(Box::new(io::stdout())) };
    match File::options().create(true).append(true).open(path) {
        Ok(file) => Ok(Box::new(file)),
        Err(error) => {
            Err(io::Error::new(error.kind(), format!("cannot open the access log {}: {error}", path.display())))
        }
    }
}
