//! Connections over pipes in memory, on a clock that is paused. No test here sleeps, and each can
//! say how late a timeout may be as well as how early.

mod room;
mod support;
mod timeouts;
