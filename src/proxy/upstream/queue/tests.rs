//! The queue and `auto` before simulated apps, on a simulated clock.

mod auto;
mod floods;
mod turns;
