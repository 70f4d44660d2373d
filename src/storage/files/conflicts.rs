//! `conflicts.jsonl`: a line for each conflict between masters, with both tuples.

use std::io::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use super::notes::put_tuples;
use crate::storage::{Conflict, Resolution};

pub const NAME: &str = "conflicts.jsonl";

pub fn put_line(conflict: &Conflict, resolution: &Resolution, now: SystemTime, out: &mut Vec<u8>) {
    let Conflict { space, index, local, remote, origin, lsn, .. } = conflict;
    let (action, stored) = match resolution {
        Resolution::Stop => ("stopped", None),
        Resolution::Skip => ("skipped", None),
        Resolution::Replace(tuple) => ("replaced", Some(tuple)),
    };
    let (name, index) = (serde_json::Value::from(&*space.name), serde_json::Value::from(&**index));
    let time = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let mut put = || {
        write!(
            out,
            r#"{{"time": {time:.6}, "origin": {origin}, "lsn": {lsn}, "space": {}, "#,
            space.id
        )?;
        write!(out, r#""name": {name}, "index": {index}, "action": "{action}""#)?;
        put_tuples(&[("local", Some(local)), ("remote", Some(remote)), ("stored", stored)], out)
    };
    put().expect("a vector takes every write");
}
