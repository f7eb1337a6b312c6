//! What one connection holds, as its own thread counts it.

use std::{
    cell::Cell,
    future::poll_fn,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    thread,
    time::Duration,
};

use ipnet::IpNet;
use tokio::{
    task::yield_now,
    time::{Instant, sleep},
};

use super::{
    holder::{Holder, Standing},
    monitor::release_free_memory,
    ranking::{Claimant, Room},
    resource::Resource,
    totals::Capacity,
};

/// A thread tells the others of its memory only once that has changed by so much. Most requests
/// then write to nothing that threads share.
const REPORT_STEP: usize = 256 * 1024;

/// Memory is measured, if that is due, after so many turns of a thread's connections.
const MEASURE_EVERY: u32 = 8;

/// Buffers are enlarged only while less than one part in so many of the memory is in use.
const PLENTY_PART: usize = 3;

/// The last part in so many of each resource is kept for connections that hold little...
const RESERVED_PART: usize = 4;

/// ...which are those with at most this many connections to apps. A browser's HTTP/1 has six.
const FEW_APP_CONNECTIONS: usize = 8;

/// How often a request looks for room. It waits 1 ms after the first time, and then twice as long each time.
const ATTEMPTS: u32 = 10;

/// One thread's way to the [`Capacity`].
pub struct ThreadCapacity {
    pub shared: Arc<Capacity>,
    unreported_memory: Cell<isize>,
    /// Since memory was last measured, or found not to be due.
    turns: Cell<u32>,
    /// This thread's connections that have been evicted, and have not closed.
    evicted: Arc<AtomicUsize>,
}

pub struct Account {
    thread: Rc<ThreadCapacity>,
    holder: Arc<Holder>,
}

/// An amount of a resource on an account. Dropping it gives that back.
pub struct Allocation {
    account: Rc<Account>,
    resource: Resource,
    amount: usize,
}

/// While this lives the account can be evicted, and the task that made it must then close what it holds.
pub struct Registration {
    account: Rc<Account>,
    id: usize,
}

#[derive(Debug)]
pub struct NoRoom;

/// What a connection's task may do, now that it has been woken.
#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    Full,
    /// It is evicted, and the others are paused. It may end well, but not read what has come meanwhile:
    /// that would take more memory than closing it frees.
    WithoutReading,
    /// It must let others run first.
    Paused,
}

impl ThreadCapacity {
    pub fn new(shared: Arc<Capacity>) -> Rc<Self> {
        Rc::new(Self { shared, unreported_memory: Cell::new(0), turns: Cell::new(0), evicted: Arc::default() })
    }

    /// `client` is `None` for a peer whose connections are not to be added up.
    pub fn open_account(self: &Rc<Self>, client: Option<IpNet>) -> Rc<Account> {
        Rc::new(Account { thread: self.clone(), holder: Holder::new(client, self.evicted.clone()).into() })
    }

    /// Brings the shared count up to date, and the limit on it.
    pub fn report(&self) {
        self.shared.add(Resource::Memory, self.unreported_memory.take());
        if self.shared.is_lowered() {
            release_free_memory();
        }
        let _ = self.shared.measure();
    }

    fn add(&self, resource: Resource, change: isize) {
        if resource != Resource::Memory {
            return self.shared.add(resource, change);
        }
        self.unreported_memory.update(|unreported| unreported + change);
        if self.unreported_memory.get().unsigned_abs() >= REPORT_STEP {
            self.shared.add(resource, self.unreported_memory.take());
        }
    }

    /// Waits while the thread is paused.
    pub async fn resumed(&self) {
        while self.is_paused() {
            yield_now().await;
        }
    }

    /// Whether nothing may take more memory until some connections have closed.
    pub fn is_paused(&self) -> bool {
        let is_paused = self.waits_for_room();
        if is_paused && self.evicted.load(Relaxed) == 0 {
            // It is waiting for another thread, which may need the core.
            thread::yield_now();
        }
        is_paused
    }

    /// Whether connections are closing, and memory is over its limit or due to be measured.
    fn waits_for_room(&self) -> bool {
        self.turns.update(|turns| turns.saturating_add(1));
        if self.turns.get() >= MEASURE_EVERY {
            if self.shared.measure().is_err() {
                return true;
            }
            self.turns.set(0);
        }
        let limit = self.shared.limit(Resource::Memory);
        self.shared.used(Resource::Memory) > limit
            && self.shared.make_room(Resource::Memory, limit, Claimant::Essential) == Room::Coming
    }
}

impl Account {
    /// Counts memory that is in use, whether or not there is room for it.
    pub fn memory(self: &Rc<Self>, bytes: usize) -> Allocation {
        let mut allocation = Allocation { account: self.clone(), resource: Resource::Memory, amount: 0 };
        allocation.resize(bytes);
        allocation
    }

    /// One descriptor or connection, unless that would leave more than `bound` in use.
    pub fn try_take_one(self: &Rc<Self>, resource: Resource, bound: usize) -> Option<Allocation> {
        if !self.thread.shared.try_take_one(resource, bound) {
            return None;
        }
        self.hold(resource, 1);
        Some(Allocation { account: self.clone(), resource, amount: 1 })
    }

    /// The descriptor for a new connection to an app, once there is room for that connection.
    pub async fn room_for_app_connection(self: &Rc<Self>) -> Result<Allocation, NoRoom> {
        for attempt in 0..ATTEMPTS {
            self.thread.resumed().await;
            match self.try_room_for_app_connection() {
                Ok(descriptor) => return Ok(descriptor),
                Err(Room::Coming) => sleep(Duration::from_millis(1 << attempt)).await,
                Err(Room::Unavailable | Room::Denied) => break,
            }
        }
        self.thread.shared.requests_turned_away.fetch_add(1, Relaxed);
        Err(NoRoom)
    }

    fn try_room_for_app_connection(self: &Rc<Self>) -> Result<Allocation, Room> {
        let capacity = &self.thread.shared;
        let unreserved = |resource| capacity.limit(resource) - capacity.limit(resource) / RESERVED_PART;
        // One of its descriptors is the client's own.
        let (bound, claimant) = if self.holder.held[Resource::Descriptors].load(Relaxed) <= FEW_APP_CONNECTIONS {
            (capacity.limit(Resource::Descriptors), Claimant::Essential)
        } else if capacity.used(Resource::Memory) >= unreserved(Resource::Memory) {
            return Err(capacity.make_room(Resource::Memory, unreserved(Resource::Memory), Claimant::Optional));
        } else {
            (unreserved(Resource::Descriptors), Claimant::Optional)
        };
        self.try_take_one(Resource::Descriptors, bound)
            .ok_or_else(|| capacity.make_room(Resource::Descriptors, bound, claimant))
    }

    /// Lets the account be evicted, which wakes the task that calls this.
    pub async fn register(self: &Rc<Self>) -> Registration {
        self.holder.set_task(poll_fn(|cx| Poll::Ready(cx.waker().clone())).await);
        Registration { account: self.clone(), id: self.thread.shared.register(self.holder.clone()) }
    }

    pub fn sockets_are_tight(&self) -> bool {
        self.thread.shared.sockets_are_tight()
    }

    pub fn on_first_request(&self) {
        self.holder.change(|summary| summary.has_made_request = true);
    }

    pub fn set_client(&self, client: Option<IpNet>) {
        self.holder.change(|summary| summary.client = client);
    }

    /// Each of the connection's tasks asks this before it runs. Unless the turn is full, it is woken again.
    pub fn turn(&self, cx: &Context<'_>) -> Turn {
        if !self.thread.is_paused() {
            return Turn::Full;
        }
        cx.waker().wake_by_ref();
        if self.holder.is_evicted() { Turn::WithoutReading } else { Turn::Paused }
    }

    fn hold(&self, resource: Resource, change: isize) {
        let held = &self.holder.held[resource];
        held.store(held.load(Relaxed).wrapping_add_signed(change), Relaxed);
    }
}

impl Allocation {
    pub fn amount(&self) -> usize {
        self.amount
    }

    pub fn resize(&mut self, amount: usize) {
        let change = amount.wrapping_sub(self.amount).cast_signed();
        self.amount = amount;
        self.account.hold(self.resource, change);
        self.account.thread.add(self.resource, change);
    }

    /// For a buffer that keeps the largest size that it has had.
    pub fn raise_to(&mut self, amount: usize) {
        if amount > self.amount {
            self.resize(amount);
        }
    }

    /// Whether there is so much memory that some can be spent on speed.
    pub fn is_plentiful(&self) -> bool {
        let capacity = &self.account.thread.shared;
        capacity.used(Resource::Memory) < capacity.limit(Resource::Memory) / PLENTY_PART
    }

    /// Leaves this one empty, and gives one with all that it had.
    pub fn split_off(&mut self) -> Self {
        Self { account: self.account.clone(), resource: self.resource, amount: std::mem::take(&mut self.amount) }
    }

    /// Moves it to another account of the same thread.
    pub fn move_to(&mut self, account: &Rc<Account>) {
        self.account.hold(self.resource, -self.amount.cast_signed());
        account.hold(self.resource, self.amount.cast_signed());
        self.account = account.clone();
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

impl Registration {
    pub fn set_standing(&self, standing: Standing, since: Instant) {
        self.account.holder.change(|summary| {
            summary.standing = standing;
            summary.since = since;
        });
    }

    pub fn is_evicted(&self) -> bool {
        self.account.holder.is_evicted()
    }

    /// Waits until the account is evicted, and gives the standing for which it was.
    pub async fn evicted(&self) -> Standing {
        // An eviction wakes the task, so there is no waker to leave here.
        poll_fn(|_| match self.is_evicted() {
            true => self.account.holder.evicted_as().map_or(Poll::Pending, Poll::Ready),
            false => Poll::Pending,
        })
        .await
    }

    /// Ends an eviction without closing, because the connection is no longer what it was evicted as.
    pub fn spare(&self) {
        if self.account.holder.take_eviction().is_some() {
            self.account.thread.shared.end_eviction(None);
        }
    }

    /// Ends an eviction, if there is one: what the account held has been given back.
    pub fn on_closed(&self) {
        if let Some(standing) = self.account.holder.take_eviction() {
            let thread = &self.account.thread;
            thread.shared.add(Resource::Memory, thread.unreported_memory.take());
            thread.shared.end_eviction(Some(standing));
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // In this order, so that no eviction can come after the last is ended.
        self.account.thread.shared.unregister(self.id);
        self.on_closed();
    }
}
