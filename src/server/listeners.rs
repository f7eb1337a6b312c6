//! The sockets that the process listens on: bound here, or inherited from systemd.

use std::{
    io,
    net::TcpListener,
    thread,
    time::{Duration, Instant},
};

use listenfd::ListenFd;

use crate::{
    config::{Config, Listen},
    proxy::Listener,
};

/// How long a port that is in use is tried again. A process that has just been told to stop still has it.
const WAIT_FOR_PORT: Duration = Duration::from_secs(1);
const RETRY_EVERY: Duration = Duration::from_millis(5);

/// Sockets from socket activation. Each takes the place of the addresses that have its port.
#[derive(Default)]
pub struct Inherited(Vec<TcpListener>);

impl Inherited {
    /// It removes variables from the environment, so it must be called before any thread starts.
    pub fn from_env() -> io::Result<Self> {
        let mut passed = ListenFd::from_env();
        let mut sockets = Vec::new();
        for index in 0..passed.len() {
            let socket = passed.take_tcp_listener(index).map_err(|error| {
                io::Error::new(error.kind(), format!("socket activation must pass listening TCP sockets: {error}"))
            })?;
            sockets.extend(socket);
        }
        Ok(Self(sockets))
    }

    /// The listeners for clients, the plain ones first. It leaves only the admin port's socket.
    pub(super) fn take_listeners(&mut self, config: &Config) -> io::Result<Vec<Listener>> {
        let secure = config.tls.as_ref().map_or(&[][..], |tls| &tls.listen);
        let admin = config.ports.admin.as_ref().map(|admin| admin.listen);
        self.check_addresses(&[&config.ports.listen, secure, admin.as_slice()].concat())?;
        let secure = self.take_or_bind(secure, true)?;
        let admin_port = admin.map(|admin| admin.port);
        let is_listed = |port| Some(port) == admin_port || config.ports.listen.iter().any(|listen| listen.port == port);
        // With a socket that the file does not name, it is the unit that says where to listen.
        let mut plain = if self.0.iter().all(|socket| is_listed(port_of(socket))) {
            self.take_or_bind(&config.ports.listen, false)?
        } else {
            self.take(|port| Some(port) != admin_port, false)?
        };
        plain.extend(secure);
        Ok(plain)
    }

    /// A process that is shutting down keeps its admin port, to say so. This one then listens beside it.
    pub(super) fn take_admin(&mut self, listen: Listen) -> io::Result<Vec<Listener>> {
        let inherited = self.take(|port| port == listen.port, false)?;
        if !inherited.is_empty() {
            return Ok(inherited);
        }
        let bind = || Listener::bind(listen, &[], false).or_else(|_| Listener::bind_beside(listen));
        Ok(vec![when_free(bind)?])
    }

    /// A port that the file keeps to one address, as it does the admin port, must not be opened to more.
    fn check_addresses(&self, listed: &[Listen]) -> io::Result<()> {
        for socket in &self.0 {
            let address = socket.local_addr()?;
            let allows = |listen: &Listen| listen.address.is_none_or(|own| own.is_unspecified() || own == address.ip());
            let same_port: Vec<Listen> =
                listed.iter().copied().filter(|listen| listen.port == address.port()).collect();
            if let Some(listen) = same_port.first()
                && !same_port.iter().any(allows)
            {
                return Err(io::Error::other(format!(
                    "the inherited socket listens on {address}, and the settings say {listen}: give both the same address"
                )));
            }
        }
        Ok(())
    }

    fn take_or_bind(&mut self, all: &[Listen], secure: bool) -> io::Result<Vec<Listener>> {
        let mut listeners = self.take(|port| all.iter().any(|listen| listen.port == port), secure)?;
        let inherited: Vec<u16> = listeners.iter().map(|listener| listener.address.port()).collect();
        for &listen in all.iter().filter(|listen| !inherited.contains(&listen.port)) {
            listeners.push(when_free(|| Listener::bind(listen, all, secure))?);
        }
        Ok(listeners)
    }

    fn take(&mut self, is_wanted: impl Fn(u16) -> bool, secure: bool) -> io::Result<Vec<Listener>> {
        let wanted = self.0.extract_if(.., |socket| is_wanted(port_of(socket)));
        wanted.map(|socket| Listener::adopt(socket, secure)).collect()
    }
}

fn port_of(socket: &TcpListener) -> u16 {
    socket.local_addr().map_or(0, |address| address.port())
}

fn when_free(bind: impl Fn() -> io::Result<Listener>) -> io::Result<Listener> {
    let started = Instant::now();
    loop {
        match bind() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && started.elapsed() < WAIT_FOR_PORT => {
                thread::sleep(RETRY_EVERY);
            }
            result => return result,
        }
    }
}
