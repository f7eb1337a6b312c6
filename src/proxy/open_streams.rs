//! One thread's transfers that may last: uploads, downloads and WebSockets.
//!
//! They are looked at a few times a second, all by one timer. Hyper does not poll a body whose client takes
//! nothing, so a timer inside the body would not do, and an idle WebSocket then needs none of its own.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use slab::Slab;

use crate::{
    algorithm::{Span, Timestamp},
    limiter::Limiter,
    request::Client,
};

pub const CHECK_STREAMS_EVERY: Duration = Duration::from_millis(250);

pub trait Stream {
    /// Its client is banned from the whole site for so much longer, so it must end.
    fn on_ban(&self, remaining: Span);

    fn on_check(&self, _now: Timestamp) {}
}

#[derive(Default)]
pub struct OpenStreams(RefCell<Slab<(Client, Rc<dyn Stream>)>>);

/// Keeps a stream among the open ones until it is dropped.
pub struct Listed {
    streams: Rc<OpenStreams>,
    index: usize,
}

/// Tells a transfer when its client is banned.
pub struct BanWatch {
    signal: Rc<BanSignal>,
    _listed: Listed,
}

#[derive(Default)]
struct BanSignal {
    remaining: Cell<Option<Span>>,
    task: Cell<Option<Waker>>,
}

impl OpenStreams {
    pub fn add(self: &Rc<Self>, client: Client, stream: Rc<dyn Stream>) -> Listed {
        Listed { streams: self.clone(), index: self.0.borrow_mut().insert((client, stream)) }
    }

    pub fn watch_for_ban(self: &Rc<Self>, client: Client) -> BanWatch {
        let signal = Rc::<BanSignal>::default();
        BanWatch { _listed: self.add(client, signal.clone()), signal }
    }

    pub fn check(&self, limiter: &Limiter) {
        let now = limiter.now();
        // A stream that ends can take others off the list.
        let streams: Vec<_> = self.0.borrow().iter().map(|(_, entry)| entry.clone()).collect();
        for (client, stream) in streams {
            match limiter.ban_on(client, now) {
                Some(ban) => stream.on_ban(ban.remaining),
                None => stream.on_check(now),
            }
        }
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        let stream = self.streams.0.borrow_mut().remove(self.index);
        // Only now that the list is free again.
        drop(stream);
    }
}

impl BanWatch {
    /// Ready with how much longer the ban lasts.
    pub fn poll(&self, cx: &Context<'_>) -> Poll<Span> {
        self.signal.task.set(Some(cx.waker().clone()));
        self.signal.remaining.get().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Stream for BanSignal {
    fn on_ban(&self, remaining: Span) {
        self.remaining.set(Some(remaining));
        if let Some(task) = self.task.take() {
            task.wake();
        }
    }
}
