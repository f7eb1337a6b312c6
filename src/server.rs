//! The running process: threads, signals, reloads and shutdown.

mod descriptors;
mod listeners;
mod reload;
mod workers;

use std::{
    io,
    net::SocketAddr,
    path::Path,
    sync::{Arc, mpsc},
    time::Duration,
};

use tokio::{
    runtime::{self, Runtime},
    signal::unix::{Signal, SignalKind, signal},
    sync::oneshot,
    task::JoinSet,
    time::{sleep, timeout},
};

pub use listeners::Inherited;
pub use reload::Reloader;

use self::{descriptors::Descriptors, workers::Workers};
use crate::{
    admin,
    algorithm::Span,
    config::{Config, Location},
    limiter::Maintenance,
    proxy::{Generation, Listener, Shared},
    store::StateFile,
};

/// The part of the shutdown time that is kept for requests to finish in. Held ones must go before it.
const LAST_PART: u32 = 4;

pub struct Server {
    /// Where plain HTTP is served.
    pub address: SocketAddr,
    pub admin_address: Option<SocketAddr>,
    shared: Arc<Shared>,
    workers: Workers,
    maintenance: Maintenance,
    /// Takes each SIGHUP to the thread that reloads, if there is one.
    hangups: Option<mpsc::Sender<()>>,
    admin: AdminPort,
    /// For signals and the admin port, which so answer while every worker is busy.
    control: Runtime,
    signals: [Signal; 3],
}

/// Dropping it closes the port.
#[derive(Default)]
struct AdminPort {
    listeners: Vec<Listener>,
    tasks: JoinSet<()>,
}

impl Server {
    /// Binds every port, restores the state and starts serving.
    pub fn start(config: Config, mut inherited: Inherited, reloader: Option<Reloader>) -> io::Result<Self> {
        let control = runtime::Builder::new_current_thread().enable_all().build()?;
        let _context = control.enter();
        let signals =
            [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?];

        // Clients can connect from here on, and wait while the state is taken over and read.
        let listeners = inherited.take_listeners(&config)?;
        let address = listeners[0].address;
        let admin_listen = config.ports.admin.as_ref().map(|admin| admin.listen);
        let threads = config.thread_count();
        let descriptors = Descriptors::divide(threads, listeners.len());
        let generation = Generation::first(config)?;
        let state_file = open_state_file(&generation, address.port())?;
        let shared = Arc::new(Shared::new(generation, descriptors.traffic));

        let mut admin = AdminPort::default();
        if let Some(listen) = admin_listen {
            admin.listeners = inherited.take_admin(listen)?;
        }
        for listener in &admin.listeners {
            let socket = tokio::net::TcpListener::from_std(listener.try_clone()?.socket)?;
            admin.tasks.spawn(admin::serve(socket, shared.clone(), descriptors.admin / admin.listeners.len()));
        }
        let admin_address = admin.listeners.first().map(|listener| listener.address);

        let workers = Workers::start(&shared, threads, &listeners)?;
        control.spawn(shared.clone().watch_upstreams());
        announce(&shared, threads, admin_address, &listeners);
        let maintained = shared.clone();
        let maintenance = Maintenance::start(state_file, move || maintained.generation.load().limiter.clone())?;
        let hangups = reloader.map(|reloader| reloader.start(shared.clone())).transpose()?;
        Ok(Self { address, admin_address, shared, workers, maintenance, hangups, admin, control, signals })
    }

    /// Serves until `work` ends or SIGTERM or SIGINT comes, then drains and saves.
    pub fn run_while(mut self, work: impl Future<Output = ()>) {
        let [terminate, interrupt, hangup] = &mut self.signals;
        self.control.block_on(async {
            let hangups = self.hangups;
            let reload_on_hangup = async move {
                while hangup.recv().await.is_some() {
                    if let Some(hangups) = &hangups {
                        let _ = hangups.send(());
                    }
                }
            };
            tokio::select! {
                () = work => {}
                () = reload_on_hangup => {}
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            self.workers.stop_accepting();
            make_way(&self.maintenance, self.admin);
            // A second Ctrl-C means now.
            tokio::select! {
                () = drain(&self.shared) => {}
                _ = interrupt.recv() => {}
            }
        });
        // Requests that are cut off are settled as they are dropped, so the save comes after.
        self.workers.stop();
        drop(self.maintenance);
        self.shared.generation.load().flush_log();
        tracing::info!("stopped");
    }
}

/// Lets a process that starts during the drain have the state file and the admin port.
fn make_way(maintenance: &Maintenance, admin: AdminPort) {
    for listener in &admin.listeners {
        let _ = listener.make_way();
    }
    let (handed_over, handover) = oneshot::channel();
    maintenance.offer_state(move || {
        let _ = handed_over.send(());
    });
    tokio::spawn(async move {
        // Once the new process has the counts, it alone should answer for them.
        let _admin = admin;
        if handover.await.is_err() {
            std::future::pending::<()>().await;
        }
    });
}

async fn drain(shared: &Shared) {
    let generation = shared.generation.load_full();
    let allowed = generation.config.timeouts.shutdown;
    tracing::info!("shutting down: finishing {} connections, for up to {allowed:?}", shared.connections.open());
    shared.connections.drain();
    generation.limiter.begin_shutdown(generation.limiter.now() + Span::from(allowed - allowed / LAST_PART));
    let emptied = async {
        while shared.connections.open() > 0 {
            sleep(Duration::from_millis(10)).await;
        }
    };
    if timeout(allowed, emptied).await.is_err() {
        tracing::warn!("closing {} connections that have not finished", shared.connections.open());
    }
}

/// A file that the user named must work. The default one need not.
fn open_state_file(generation: &Generation, port: u16) -> io::Result<Option<StateFile>> {
    let open = |path: &Path| {
        let file = generation.limiter.open_state_file(path).map_err(io::Error::other)?;
        tracing::info!("keeping counts in {}", path.display());
        Ok(Some(file))
    };
    match &generation.config.policy.store.location {
        Location::File(path) => open(path),
        Location::Default => {
            let path = StateFile::default_path(port)
                .ok_or_else(|| io::Error::other("there is no home folder to keep state in"));
            path.and_then(|path| open(&path)).or_else(|error| {
                tracing::warn!(
                    "{error}. Counts will not outlive a restart; set `file` in [store] to a path, or to false"
                );
                Ok(None)
            })
        }
        #[cfg(feature = "redis")]
        Location::Redis(redis) => {
            tracing::info!("the store is {redis:?}");
            Ok(None)
        }
        Location::Nowhere => Ok(None),
    }
}

fn announce(shared: &Shared, threads: usize, admin: Option<SocketAddr>, listeners: &[Listener]) {
    let generation = shared.generation.load();
    let config = &generation.config;
    let lowered =
        if shared.connections.limit() < config.max_connections { " (as the descriptor limit allows)" } else { "" };
    tracing::info!(
        "Penstock {}, threads: {threads}, connections: up to {}{lowered}",
        env!("CARGO_PKG_VERSION"),
        shared.connections.limit()
    );
    tracing::info!("memory: {}", generation.memory);
    config.routes.iter().for_each(|route| tracing::info!("route {}: {route}", route.name()));
    config.policy.rules.iter().for_each(|rule| tracing::info!("rule {}: {rule}", rule.name));
    config.policy.lists.iter().for_each(|list| tracing::info!("list: {list}"));
    generation.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    if let Some(address) = admin {
        tracing::info!("admin port on http://{address}");
    }
    for listener in listeners.iter().rev() {
        tracing::info!("listening on {}://{}", if listener.secure { "https" } else { "http" }, listener.address);
    }
}
