//! The data in memory and the files that keep it. No actors or sockets.

pub mod buckets;
mod budget;
mod catalog;
mod collation;
mod committed;
mod compaction;
mod database;
mod ddl;
pub mod disk;
mod dml;
pub mod expiry;
pub mod export;
mod field;
pub mod files;
mod foreign_keys;
mod format;
mod index;
mod journal;
mod key;
pub mod limbo;
mod loader;
mod mirror;
mod path;
mod pending;
mod persistent;
mod portability;
pub mod prefetch;
pub mod progress;
mod read_view;
mod registry;
mod retained;
pub mod schema;
mod select;
pub mod serial;
mod shape;
mod space;
mod special;
mod tree;
mod tuple;
mod update;
pub mod versions;
mod warm;
mod workers;

pub use budget::{Budget, Compacting, Pressure};
pub use catalog::Selection;
pub use committed::Committed;
pub use compaction::Compaction;
pub use database::Observer;
pub use database::{
    Answer, Arrival, Atomic, Backlog, Before, Conflict, ConflictKind, Database, Doubts,
    FunctionCall, Incident, Keys, MAX_ROWS_AT_ONCE, Mark, OnConflict, Override, Progress, Reach,
    Replacement, Resolution, Resolver, RowChange, Savepoint, Sender, Touched, Transaction,
    TransactionMemory, TriggerTerms, Triggers, Undone, Verdict, Visibility, Watch,
};
pub use ddl::BuildClock;
pub use dml::{Quota, Writer};
pub use expiry::ExpiryCursor;
pub use field::FieldType;
pub use index::{Index, Span};
pub use key::{KeyDef, Part};
pub use loader::Loader;
pub use pending::Change;
pub use read_view::{Lease, ReadView, ViewCursor};
pub use select::{Comparison, Effort, Filter};
pub use shape::{Shape, Shapes};
pub use space::{Build, Requester, Space};
pub use tree::{Direction, Epoch, copied_on_write};
pub use tuple::{Evacuation, Fragmentation, Tuple, flush_free_lists, slab_memory};
pub use update::{Author, Dialect, OnFailure};
pub use warm::{Touch, WARM_BATCH};
#[cfg(feature = "lua")]
pub use {
    database::Ending, dml::updated, format::Format, special::KeyFunction, special::set_evaluator,
};
