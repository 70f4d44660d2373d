//! Tarantool's wire formats: bytes in, bytes out. No sockets, files or clocks.

pub mod auth;
mod dml;
mod error;
pub mod frame;
mod greeting;
mod ids;
mod key;
pub mod msgpack;
pub mod replication;
pub mod reply;
mod request;
mod row;
mod vclock;

pub use dml::{Dml, Operations, Write};
pub use error::{Code, Error, Result};
pub use greeting::{Greeting, Salt, Version};
pub use ids::{IndexId, InstanceUuid, Lsn, ReplicaId, ReplicasetUuid, SpaceId, UserId};
pub use request::{Command, Login, Request, Select, encode_call};
pub use row::{Header, Kind, Row, Statement, SyncId, Timestamp};
pub use vclock::Vclock;
