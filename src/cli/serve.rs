//! `penstock`, with no command.

use super::Settings;
use crate::{
    log,
    server::{Reloader, Server},
};

pub fn run(settings: &Settings) -> anyhow::Result<String> {
    let (config, stamps) = settings.load_stamped()?;
    log::configure(&config.log);
    let reloader = Reloader::new(settings.origin()?, settings.listen()?, config.clone(), stamps);
    Server::start(config, Some(reloader))?.run_while(std::future::pending());
    Ok(String::new())
}
