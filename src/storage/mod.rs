//! The data in memory and the files that keep it. No actors, sockets or clocks.

mod catalog;
mod database;
mod ddl;
pub mod disk;
mod dml;
pub mod export;
mod field;
pub mod files;
mod format;
mod index;
mod journal;
mod key;
mod loader;
mod path;
mod pending;
mod prefetch;
pub mod schema;
mod select;
mod space;
mod tree;
mod tuple;
mod update;
mod warm;
mod workers;

pub use catalog::ReadView;
pub use database::{
    Backlog, Database, Mark, OnConflict, Transaction, TransactionMemory, Undecided, Visibility,
};
pub use dml::{Quota, Writer};
pub use loader::Loader;
pub use tuple::slab_memory;
pub use update::Dialect;
pub use warm::{Touch, WARM_BATCH};
