//! The one budget for memory, descriptors and connections, and the one rule for who makes room.
//!
//! Each client connection has an [`Account`]. Whatever it causes Penstock to hold, from a buffer to
//! a connection to the app, is an [`Allocation`] on that account, which is given back when dropped.
//! All accounts together draw on one [`Capacity`].
//!
//! - What has already arrived, such as a request's head, is counted without asking. If that takes
//!   memory over its limit, connections are closed, and nothing is read or opened until they have gone.
//! - A new connection, from a client or to an app, asks first.
//! - A larger buffer only makes a transfer cheaper, so it is granted only while there is plenty.
//!
//! [`ranking`] decides which connections are closed. The sizes that are counted are estimates, so
//! the [`monitor`] lowers the limit whenever the memory that is really in use says that it must.

mod account;
mod holder;
mod machine;
mod monitor;
mod plan;
mod ranking;
mod resource;
pub mod sizes;
mod totals;

pub use account::{Account, Allocation, NoRoom, Registration, ThreadCapacity, Turn};
pub use holder::Standing;
pub use machine::{Machine, resident_memory};
pub use plan::MemoryPlan;
pub use ranking::{Claimant, Room};
pub use resource::Resource;
pub use totals::Capacity;
