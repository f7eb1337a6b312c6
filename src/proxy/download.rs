//! An app's answer from its head to its end, with the places and charges that last as long.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{
    access::AccessEntry,
    upstream::{LeasedBody, Place},
};
use crate::{
    algorithm::Timestamp,
    limiter::{Direction, Pacer, Ticket, Transfer},
    store::Clock,
};

/// An abandoned answer is watched twice, each time until a part comes after this long.
const WATCH_FOR: Duration = Duration::from_millis(500);

/// It is read no further than this, which is more than the kernel's buffers can hold.
const MAX_DRAINED: usize = 12_000_000;

pub struct Download {
    body: LeasedBody,
    pacer: Option<Box<Pacer>>,
    held: Held,
    /// The app has given all of the body, or has failed to.
    is_over: bool,
}

/// What an exchange holds while the app works. Dropping it makes the last charges, and then frees the places.
struct Held {
    ticket: Ticket,
    place: Option<Box<Place>>,
    entry: AccessEntry,
    clock: Clock,
}

type Polled = Poll<Option<Result<Frame<Bytes>, hyper::Error>>>;

impl Download {
    pub fn new(body: LeasedBody, ticket: Ticket, place: Option<Box<Place>>, entry: AccessEntry, clock: Clock) -> Self {
        let pacer = ticket.pacer(Direction::ToClient, Transfer::Body);
        let mut download = Self { body, pacer, held: Held { ticket, place, entry, clock }, is_over: false };
        // Hyper never polls an empty body.
        if download.body.is_end_stream() {
            download.on_body_end();
        }
        download
    }

    /// Whether a place or a charge is waiting for the app to finish. If that no longer holds, the place is freed.
    pub fn check_work(&mut self, now: Timestamp) -> bool {
        let is_working = self.held.ticket.check_work(now);
        if !is_working {
            self.held.place = None;
        }
        is_working && !self.is_over
    }

    pub fn is_app_working(&mut self) -> bool {
        !self.is_over && self.check_work(self.held.clock.now())
    }

    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
        let polled = self.poll_paced(cx);
        if let Poll::Ready(Some(Ok(frame))) = &polled {
            self.held.entry.add_body_bytes(frame.data_ref().map_or(0, Bytes::len));
        }
        polled
    }

    fn poll_paced(&mut self, cx: &mut Context<'_>) -> Polled {
        loop {
            if let Some(pacer) = self.pacer.as_mut().filter(|pacer| !pacer.is_empty()) {
                return pacer.poll_part(cx).map(|part| Some(Ok(Frame::data(part))));
            }
            match (ready!(self.poll_app(cx)), &mut self.pacer) {
                (Some(Ok(frame)), Some(pacer)) if frame.is_data() => pacer.put(frame.into_data().unwrap_or_default()),
                (next, _) => return Poll::Ready(next),
            }
        }
    }

    fn poll_app(&mut self, cx: &mut Context<'_>) -> Polled {
        self.held.ticket.on_poll();
        let next = ready!(Pin::new(&mut self.body).poll_frame(cx));
        match &next {
            Some(Ok(frame)) => {
                if let Some(data) = frame.data_ref() {
                    self.held.ticket.on_data(data);
                }
                if self.body.is_end_stream() {
                    self.on_body_end();
                }
            }
            Some(Err(_)) => self.is_over = true,
            None => self.on_body_end(),
        }
        Poll::Ready(next)
    }

    fn on_body_end(&mut self) {
        self.is_over = true;
        let Held { ticket, place, clock, .. } = &mut self.held;
        if !ticket.needs_body() {
            return;
        }
        let client_wait = ticket.client_wait();
        ticket.on_body_end(clock.now());
        if let Some((place, client_wait)) = place.take().zip(client_wait) {
            place.end(client_wait);
        }
    }

    pub fn is_end_stream(&self) -> bool {
        self.unsent() == 0 && self.body.is_end_stream()
    }

    pub fn size_hint(&self) -> SizeHint {
        let exact = self.body.size_hint().exact();
        exact.map_or_else(SizeHint::new, |rest| SizeHint::with_exact(rest + self.unsent()))
    }

    fn unsent(&self) -> u64 {
        self.pacer.as_ref().map_or(0, |pacer| pacer.len() as u64)
    }

    /// Keeps the places of an answer whose client has left until the app has stopped, or for at most `timeout`.
    ///
    /// Otherwise a client could start one job after another by hanging up after each head. Most servers stop
    /// when their connection is closed for sending. A worker that only writes stops when a write fails, which
    /// is the second after a full close. So it is given the time that two writes have been seen to take, and a margin.
    pub async fn follow(mut self, timeout: Duration) {
        self.pacer = None;
        self.held.ticket.on_client_left();
        self.body.close_sending();
        let mut last_part_at = Instant::now();
        let deadline = last_part_at + timeout;
        let mut longest_gap = Duration::ZERO;
        let mut drained = 0;
        // The client chose when the first gap began. Only the second watch starts at a part, and sees a whole one.
        for _ in 0..2 {
            let until = last_part_at + WATCH_FOR;
            while last_part_at < until && drained < MAX_DRAINED {
                match timeout_at(deadline, poll_fn(|cx| self.poll_app(cx))).await {
                    Ok(Some(Ok(frame))) if !self.is_over => drained += frame.data_ref().map_or(0, Bytes::len),
                    _ => return,
                }
                longest_gap = longest_gap.max(last_part_at.elapsed());
                last_part_at = Instant::now();
            }
        }
        drop(self.body);
        sleep_until(deadline.min(last_part_at + longest_gap * 5 / 2)).await;
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.ticket.needs_body() {
            self.ticket.settle_body(self.clock.now());
            self.entry.on_settled(&self.ticket);
        }
    }
}
