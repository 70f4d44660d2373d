//! Tarantool's wire formats: bytes in, bytes out. No sockets, files or clocks.

pub mod auth;
mod batch;
mod call_16;
pub mod comparison;
mod consensus;
mod datetime;
mod decimal;
mod dml;
mod effects;
mod error;
pub mod files;
pub mod frame;
mod gossip;
mod greeting;
mod holes;
mod ids;
mod inspect;
mod key;
mod loose;
mod meta;
mod method;
pub mod msgpack;
mod peer;
pub mod replication;
pub mod reply;
mod request;
mod row;
mod rows;
mod select;
mod stamp;
pub mod status;
mod vclock;
pub mod vshard;

pub use batch::Batch;
pub use call_16::Calls16;
pub use consensus::{Announcement, Decision, RaftRole, SynchroOp, Vote, Wait};
pub use datetime::Datetime;
pub use decimal::{Decimal, Precision};
pub use dml::{Dml, Operations, Write};
pub use effects::{EffectsWriter, Recorded, TupleEffect, has_room_for_effects};
pub use error::{Code, Detail, Error, Result};
pub use gossip::{Gossip, Report};
pub use greeting::{Greeting, Salt, Version};
pub use holes::{Hole, Holes};
pub use ids::{
    IndexId, InstanceUuid, Lsn, ReplicaId, ReplicasetUuid, Round, RunId, SequenceId, SpaceId, Term,
    UserId,
};
pub use inspect::check_values;
#[cfg(feature = "cli")]
pub use inspect::check_values_of;
pub use loose::loosely;
pub use meta::{
    CausalContext, HybridTime, Lead, MemberSet, RowMeta, RowRole, attach_versions, versions_in,
};
pub use peer::{AUTHENTICATE_PEER, PeerProof, PeerToken, TokenDigest};
#[cfg(feature = "cli")]
pub use request::encode_eval;
pub use request::{
    Command, Login, Names, Request, Watch, decode_event, encode_call, encode_call_for_writable,
    encode_linearizable, encode_watch,
};
pub use row::{Header, Kind, Row, StreamId, SyncId, Timestamp};
pub use rows::{MAX_TRANSACTION_SIZE, RowRef, Rows, Statement};
pub use select::{After, Query, Select, Shape};
pub use stamp::{ForkPoint, Stamp, Stamps};
pub use vclock::Vclock;
