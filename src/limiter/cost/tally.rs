//! What an answer's events have stated so far.

use super::fields::{FieldTree, Numbers};

pub struct Tally {
    /// Each field's last value.
    latest: Numbers,
    events: u64,
    /// Those since the last that stated anything.
    silent_events: u64,
}

impl Tally {
    pub fn new(fields: &FieldTree) -> Self {
        Self { latest: fields.no_numbers(), events: 0, silent_events: 0 }
    }

    /// `numbers` has what the event states for each field.
    pub fn add_event(&mut self, numbers: &[Option<f64>]) {
        self.events += 1;
        self.silent_events += 1;
        for (latest, &number) in self.latest.iter_mut().zip(numbers) {
            if number.is_some() {
                *latest = number;
                self.silent_events = 0;
            }
        }
    }

    pub fn events(&self) -> u64 {
        self.events
    }

    /// Rounded up. `None` if no field has a value, or one has a negative one.
    pub fn sum(&self) -> Option<u64> {
        let numbers = || self.latest.iter().flatten();
        let is_valid = numbers().next().is_some() && numbers().all(|&number| number >= 0.0);
        is_valid.then(|| numbers().sum::<f64>().ceil() as u64)
    }

    /// The events that the sum does not cover. A single value is an ordinary answer, and no event.
    pub fn uncounted_events(&self) -> u64 {
        match self.sum() {
            _ if self.events == 1 => 0,
            Some(_) => self.silent_events,
            None => self.events,
        }
    }
}
