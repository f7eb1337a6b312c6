//! Who gets a place, and who is shed, one request at a time.

use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::{
    algorithm::{DAY, HOUR, MILLISECOND, Timestamp},
    config::Streams,
    proxy::upstream::queue::{
        Class::{self, *},
        Request,
        class_queue::RequestId,
        scheduler::{Places, Scheduler},
    },
    request::Key,
};

const START: Timestamp = Timestamp::after_epoch(DAY);

fn request(number: u64) -> RequestId {
    RequestId { has_alternative: false, number }
}

struct Queue {
    scheduler: Scheduler,
    now: Timestamp,
    /// By their numbers.
    requests: Vec<(Class, oneshot::Receiver<()>)>,
    /// The numbers of those that [`Self::shares`] has made, and that are still there.
    present: Vec<u64>,
}

impl Queue {
    fn new(places: usize, max_waiting: usize) -> Self {
        let mut scheduler = Scheduler::new(START);
        scheduler.set_max_waiting(max_waiting);
        scheduler.set_places(Places::all(places), START);
        Self { scheduler, now: START, requests: Vec::new(), present: Vec::new() }
    }

    fn enter(&mut self, class: Class, client: u64, is_uploading: bool) {
        let (grant, granted) = oneshot::channel();
        self.scheduler.enter(
            Request { client: Key(client), class, is_uploading, has_alternative: false },
            grant,
            self.now,
        );
        self.requests.push((class, granted));
    }

    /// A letter for each request: running, waiting or gone.
    fn states(&mut self) -> String {
        let state = |(id, (_, granted)): (u64, &mut (Class, oneshot::Receiver<()>))| match granted.try_recv() {
            _ if self.scheduler.is_running(request(id)) => 'R',
            Err(TryRecvError::Empty) => 'w',
            _ => '-',
        };
        (0..).zip(&mut self.requests).map(state).collect()
    }

    /// Keeps `classes` waiting for one place for `turns`, each with requests of its own length in
    /// milliseconds. Gives the percentage of the time that each had.
    fn shares<const N: usize>(&mut self, classes: [(Class, u64); N], turns: usize) -> [u64; N] {
        let mut times = [0; N];
        for _ in 0..turns {
            for (class, _) in classes {
                while self.scheduler.waiting(class) < 2 {
                    self.present.push(self.requests.len() as u64);
                    self.enter(class, self.requests.len() as u64, false);
                }
            }
            let running = self.present.iter().position(|&id| self.scheduler.is_running(request(id))).unwrap();
            let id = self.present.remove(running);
            let index = classes.iter().position(|(class, _)| *class == self.requests[id as usize].0).unwrap();
            times[index] += classes[index].1;
            self.now += classes[index].1 * MILLISECOND;
            self.scheduler.leave(request(id), self.now);
        }
        let total: u64 = times.iter().sum();
        times.map(|time| (100 * time + total / 2) / total)
    }
}

#[test]
fn waiting_classes_share_time_by_weight_whatever_their_requests_take() {
    let classes = [(RegularWithPass, 5), (Regular, 50), (Newcomer, 20), (Stranger, 200)];
    assert_eq!(Queue::new(1, 100).shares(classes, 10_000), [36, 36, 18, 9]);
}

#[test]
fn a_class_neither_saves_up_time_nor_owes_any_from_when_it_was_alone() {
    for alone in [Regular, Stranger] {
        let mut queue = Queue::new(1, 100);
        queue.shares([(alone, 1000)], 1000);
        assert_eq!(queue.shares([(Regular, 10), (Stranger, 10)], 500), [80, 20]);
    }
}

#[test]
fn a_full_queue_sheds_the_newest_of_the_client_with_most_in_the_class_with_most() {
    let mut queue = Queue::new(1, 5);
    for (class, client) in
        [(Stranger, 1), (Regular, 9), (Regular, 9), (Stranger, 1), (Stranger, 1), (Stranger, 2), (Regular, 8)]
    {
        queue.enter(class, client, false);
    }
    assert_eq!(queue.states(), "Rwww-ww");
    queue.enter(Regular, 8, false);
    assert_eq!(queue.states(), "Rwww-ww-");
}

#[test]
fn unfinished_uploads_of_all_who_are_not_regulars_hold_half_of_the_places() {
    let mut queue = Queue::new(8, 100);
    for (client, class) in (0..).zip([Stranger, Newcomer].repeat(3)) {
        queue.enter(class, client, true);
    }
    queue.enter(Stranger, 9, false);
    assert_eq!(queue.states(), "RRRRwwR");
    queue.scheduler.finish_upload(request(0), START);
    assert_eq!(queue.states(), "RRRRwRR");
}

#[test]
fn one_strangers_unfinished_uploads_leave_room_for_anothers() {
    let mut queue = Queue::new(8, 100);
    for client in [1, 1, 1, 2] {
        queue.enter(Stranger, client, true);
    }
    assert_eq!(queue.states(), "RRwR");
}

#[test]
fn one_regulars_unfinished_uploads_hold_half_and_all_leave_one_place() {
    let mut queue = Queue::new(4, 100);
    for client in [1, 1, 1, 2, 3] {
        queue.enter(Regular, client, true);
    }
    queue.now += HOUR;
    queue.enter(RegularWithPass, 4, false);
    assert_eq!(queue.states(), "RRwRwR");
}

#[test]
fn strangers_have_the_places_that_regulars_do_not_use() {
    for (regulars, expected) in [(1, "RRRR"), (2, "RRRRw"), (3, "RRRRww")] {
        let mut queue = Queue::new(4, 100);
        for (client, class) in (0..).zip([vec![Regular; regulars], vec![Stranger; 3]].concat()) {
            queue.enter(class, client, false);
        }
        assert_eq!(queue.states(), expected);
    }
}

#[test]
fn uploads_that_never_end_do_not_shut_strangers_out() {
    let mut queue = Queue::new(4, 100);
    for (class, client, is_uploading) in
        [(Regular, 1, true), (Regular, 1, true), (Stranger, 2, true), (Stranger, 3, false)]
    {
        queue.enter(class, client, is_uploading);
    }
    assert_eq!(queue.states(), "RRRR");
}

#[test]
fn no_place_is_kept_free_among_fewer_than_four() {
    for (places, expected) in [(3, "-RRRw"), (4, "-RRRw"), (5, "-RRRR")] {
        let mut queue = Queue::new(places, 100);
        queue.enter(Regular, 0, false);
        queue.scheduler.leave(request(0), START);
        for client in 1..=4 {
            queue.enter(Stranger, client, false);
        }
        assert_eq!(queue.states(), expected);
    }
}

#[test]
fn a_probe_holds_back_floods_and_nobody_else() {
    let mut queue = Queue::new(8, 100);
    queue.scheduler.set_places(Places { total: 8, for_floods: 2 }, START);
    for (client, class) in (0..).zip([Stranger, Stranger, Stranger, Regular, Newcomer]) {
        queue.enter(class, client, false);
    }
    assert_eq!(queue.states(), "RRwRR");
}

#[test]
fn with_held_streams_a_client_has_half_the_places_while_others_wait_and_else_all() {
    for (streams, expected) in [(Streams::Hold, "--RRwwRR"), (Streams::Release, "--RRRRww")] {
        let mut queue = Queue::new(4, 100);
        queue.scheduler.set_streams(streams);
        for (class, client) in [[(Regular, 1); 6].as_slice(), &[(Stranger, 2); 2]].concat() {
            queue.enter(class, client, false);
        }
        assert_eq!(queue.states(), "RRRRwwww");
        for number in 0..2 {
            queue.scheduler.leave(request(number), queue.now);
        }
        assert_eq!(queue.states(), expected);
    }
}
