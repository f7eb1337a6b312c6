//! `penstock`, with no command.

use super::Settings;
use crate::{
    log,
    server::{Inherited, Reloader, Server},
};

pub fn run(settings: &Settings) -> anyhow::Result<String> {
    let inherited = Inherited::from_env()?;
    let (config, stamps) = settings.load_stamped()?;
    log::configure(&config.log);
    let reloader = Reloader::new(settings.origin()?, settings.listen()?, config.clone(), stamps);
    Server::start(config, inherited, Some(reloader))?.run_while(std::future::pending());
    Ok(String::new())
}
