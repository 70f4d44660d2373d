//! `undone.jsonl`: a line for each unconfirmed change that a new leader lacked.

use std::io::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use super::notes::put_tuples;
use crate::proto::Term;
use crate::storage::Undone;

pub const NAME: &str = "undone.jsonl";

/// `term` is the one in which it is undone.
pub fn put_line(change: &Undone, term: Term, now: SystemTime, out: &mut Vec<u8>) {
    let Undone { origin, lsn, space, space_name, old, new } = *change;
    let time = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let name = serde_json::Value::from(space_name);
    let put = write!(
        out,
        r#"{{"time": {time:.6}, "term": {term}, "origin": {origin}, "lsn": {lsn}, "space": {space}, "name": {name}"#
    );
    put.and_then(|()| put_tuples(&[("old", old), ("new", new)], out))
        .expect("a vector takes every write");
}
