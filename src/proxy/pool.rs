//! One thread's kept connections to one upstream.

use std::{
    cell::{Cell, RefCell},
    io,
    net::IpAddr,
    rc::{Rc, Weak},
    time::Duration,
};

use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::{
    task::{AbortHandle, spawn_local},
    time::sleep,
};

use super::{
    Backend, Local, Site,
    connection::Connection,
    head::MAX_FIELDS,
    socket::MAX_BUFFER,
    upload::{Progress, Upload},
};
use crate::algorithm::{Micros, SECOND};

/// The most idle connections that a thread keeps to one member.
const MAX_IDLE: usize = 256;

const KEPT_FOR: Micros = 30 * SECOND;

/// Even a busy connection is replaced after this long, so that a change in DNS is followed.
const MAX_AGE: Micros = 300 * SECOND;

/// A request that cannot be sent twice takes only a connection used this recently. Apps close idle
/// ones after two seconds or more, and a request that meets the close is lost.
const SURELY_OPEN: Micros = SECOND;

/// A connection to a member.
pub struct Link {
    pub sender: SendRequest<Upload>,
    pub member: usize,
    /// The client that has logged this connection in. It serves nobody else.
    pub owner: Option<IpAddr>,
    idle_since: Micros,
    opened: Micros,
    driver: AbortHandle,
}

/// Left alone, hyper would wait for ever to write to an app that has stopped reading.
impl Drop for Link {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

pub struct Pool {
    /// For each member, the most recently used last.
    idle: RefCell<Vec<Vec<Link>>>,
    /// The member whose turn it is.
    turn: Cell<usize>,
}

impl Pool {
    pub fn new(members: usize) -> Self {
        Self { idle: RefCell::new((0..members).map(|_| Vec::new()).collect()), turn: Cell::new(0) }
    }

    /// Moves on to the next member that is up, and gives a kept connection to it if there is one.
    pub fn take(&self, backend: &Backend, repeatable: bool, now: Micros) -> Option<Link> {
        let mut idle = self.idle.borrow_mut();
        let mut after = (1..=idle.len()).map(|step| (self.turn.get() + step) % idle.len());
        let member = after.find(|&member| backend.is_up(member, now)).unwrap_or(0);
        self.turn.set(member);
        let usable = |link: &mut Link| repeatable || now < link.idle_since + SURELY_OPEN;
        std::iter::from_fn(|| idle[member].pop_if(usable)).find(|link| link.sender.is_ready())
    }

    /// Connects to the member whose turn it is or, failing that, to the others.
    pub async fn connect(&self, backend: &Backend, site: &Site) -> io::Result<Link> {
        let (members, clock) = (backend.route.upstream.members.len(), site.limiter.shared.clock);
        let mut order: Vec<usize> = (0..members).map(|step| (self.turn.get() + step) % members).collect();
        order.sort_by_key(|&member| !backend.is_up(member, clock.now()));
        let mut failure = io::ErrorKind::NotFound.into();
        for member in order {
            match backend.dial(member, site.config.timeouts.connect, clock).await {
                Ok(stream) => {
                    let mut builder = Builder::new();
                    builder.title_case_headers(true).writev(false).max_headers(MAX_FIELDS).max_buf_size(MAX_BUFFER);
                    let (sender, driver) = builder.handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
                    let driver = spawn_local(driver.with_upgrades()).abort_handle();
                    return Ok(Link { sender, member, owner: None, idle_since: 0, opened: clock.now(), driver });
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    pub fn expire(&self, now: Micros) {
        for links in self.idle.borrow_mut().iter_mut() {
            links.retain(|link| now < link.idle_since + KEPT_FOR && !link.sender.is_closed());
        }
    }
}

/// A link that is carrying an answer, and where it goes afterwards. Dropping it closes the link.
pub struct Lease {
    pub link: Link,
    pub local: Rc<Local>,
    pub route: usize,
    pub connection: Rc<Connection>,
    /// Alive while the request's body is still being sent.
    pub upload: Weak<Progress>,
}

impl Lease {
    /// Keeps the link, now that the answer has ended. `since` is no later than that end.
    pub fn give_back(mut self, since: Micros) {
        self.link.idle_since = since;
        if self.upload.strong_count() > 0 {
            spawn_local(finish_upload(self.link, self.upload, self.local.site.config.timeouts.stall));
        } else if self.link.owner.is_some() {
            self.connection.keep_own_link(self.link, &self.local, self.route);
        } else {
            let idle = &mut self.local.pools[self.route].idle.borrow_mut()[self.link.member];
            idle.extend((idle.len() < MAX_IDLE && since < self.link.opened + MAX_AGE).then_some(self.link));
        }
    }
}

/// Keeps a link whose app answered early, for as long as the app goes on reading the request.
async fn finish_upload(_link: Link, upload: Weak<Progress>, stall: Duration) {
    const LOOK_EVERY: Duration = Duration::from_millis(250);
    while upload.upgrade().is_some_and(|progress| progress.apps_turn_since().elapsed() < stall) {
        sleep(LOOK_EVERY).await;
    }
    // For what hyper has taken and not yet written.
    sleep(LOOK_EVERY).await;
}
