//! Swapping in a new configuration.

use std::{
    collections::{BTreeMap, HashSet},
    io,
    sync::{
        Arc,
        atomic::Ordering::Relaxed,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use crate::{
    config::{Config, Listen, Origin, Rule, Stamps},
    log,
    proxy::{Generation, Shared},
};

const LOOK_EVERY: Duration = Duration::from_millis(250);

/// How long a change must stand, so that a file is not read while it is being written.
const SETTLE: Duration = Duration::from_secs(1);

pub struct Reloader {
    origin: Origin,
    listen: Vec<Listen>,
    /// What the process started with, and keeps until it restarts.
    first: Config,
    loaded: Stamps,
    /// A change, and when it was first seen.
    changed: Option<(Stamps, Instant)>,
}

#[derive(PartialEq)]
enum Cause {
    Signal,
    /// A file has changed, and may not be finished.
    Change,
}

impl Reloader {
    /// `first` and `loaded` are what `origin` gave, with `listen` as the override.
    pub fn new(origin: Origin, listen: Vec<Listen>, first: Config, loaded: Stamps) -> Self {
        Self { origin, listen, first, loaded, changed: None }
    }

    /// Watches the files on a thread of its own, so that neither a slow reload nor a slow save holds
    /// up the other. A message stands for SIGHUP, and dropping the sender ends the thread.
    pub(super) fn start(mut self, shared: Arc<Shared>) -> io::Result<mpsc::Sender<()>> {
        let (hangups, inbox) = mpsc::channel();
        thread::Builder::new().name("reload".into()).spawn(move || {
            loop {
                match inbox.recv_timeout(LOOK_EVERY) {
                    Ok(()) => {
                        if let Err(error) = shared.generation.load().reopen_log() {
                            tracing::error!("{error}");
                        }
                        self.reload(&shared, Cause::Signal);
                    }
                    Err(RecvTimeoutError::Timeout) if self.change_has_stood() => self.reload(&shared, Cause::Change),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        })?;
        Ok(hangups)
    }

    fn change_has_stood(&mut self) -> bool {
        let now = self.loaded.again();
        match &self.changed {
            _ if now == self.loaded => self.changed = None,
            Some((seen, since)) if *seen == now => return since.elapsed() >= SETTLE,
            _ => self.changed = Some((now, Instant::now())),
        }
        false
    }

    fn reload(&mut self, shared: &Shared, cause: Cause) {
        let (mut config, stamps) = self.origin.load_stamped(&self.listen);
        (self.loaded, self.changed) = (stamps, None);
        let old = shared.generation.load_full();
        if let Ok(config) = &mut config
            && cause == Cause::Change
        {
            for note in config.policy.keep_emptied_lists(&old.config.policy) {
                tracing::warn!("{note}");
            }
        }
        let build = |config| old.next(self.keep_what_needs_a_restart(config)).map_err(|error| error.to_string());
        let generation = config.map_err(|error| error.to_string()).and_then(build);
        shared.reload_ok.store(generation.is_ok(), Relaxed);
        match generation {
            Ok(generation) => {
                let generation = Arc::new(generation);
                shared.set_generation(generation.clone());
                log::configure(&generation.config.log);
                report(&old, &generation);
            }
            Err(error) => tracing::error!("the new configuration is not used, and the old one stays:\n{error}"),
        }
    }

    fn keep_what_needs_a_restart(&self, mut config: Config) -> Config {
        let tls = |config: &Config| config.tls.as_ref().map(|tls| tls.listen.clone());
        let admin = |config: &Config| config.ports.admin.as_ref().map(|admin| admin.listen);
        for (changed, what) in [
            (config.ports.listen != self.first.ports.listen, "`listen`"),
            (tls(&config) != tls(&self.first), "the TLS port"),
            (admin(&config) != admin(&self.first), "the admin port"),
            (config.threads != self.first.threads, "`threads`"),
            (
                config.policy.store.location != self.first.policy.store.location,
                "the store's location or Redis settings",
            ),
        ] {
            if changed {
                tracing::warn!("the change to {what} needs a restart");
            }
        }
        // A TLS port stays open and needs certificates. One that is not open must not be redirected to.
        if config.tls.is_some() != self.first.tls.is_some() {
            config.tls.clone_from(&self.first.tls);
        }
        config
    }
}

fn report(before: &Generation, after: &Generation) {
    let mut removed: BTreeMap<&str, &Rule> =
        before.config.policy.rules.iter().map(|rule| (rule.name.as_str(), rule)).collect();
    for rule in &after.config.policy.rules {
        match removed.remove(rule.name.as_str()) {
            None => tracing::info!("rule {} added: {rule}", rule.name),
            Some(old) if old != rule => tracing::info!("rule {} changed: {rule}", rule.name),
            Some(_) => {}
        }
    }
    for name in removed.keys() {
        tracing::info!("rule {name} removed");
    }
    let lists: HashSet<String> = before.config.policy.lists.iter().map(ToString::to_string).collect();
    for list in after.config.policy.lists.iter().map(ToString::to_string).filter(|list| !lists.contains(list)) {
        tracing::info!("list: {list}");
    }
    let memory = after.memory.to_string();
    if memory != before.memory.to_string() {
        tracing::info!("memory: {memory}");
    }
    let known = HashSet::<String>::from_iter(before.warnings());
    for warning in after.warnings().iter().filter(|warning| !known.contains(*warning)) {
        tracing::warn!("{warning}");
    }
    tracing::info!("reloaded");
}
