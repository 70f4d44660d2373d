//! `conflicts.jsonl`: a line for each conflict between masters, and for each row that a repair replaces.

use std::io::{self, Write as _};
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::Value as Json;

use super::notes::put_tuples;
use crate::proto::{Lsn, Operations, ReplicaId, SpaceId, Write};
use crate::storage::schema::system;
use crate::storage::versions::Side;
use crate::storage::{Conflict, ConflictKind, Incident, Override, Replacement, Resolution, Tuple};

pub const NAME: &str = "conflicts.jsonl";

pub fn put_line(incident: &Incident, now: SystemTime, out: &mut Vec<u8>) {
    let time = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let line = write!(out, r#"{{"time": {time:.6}, "#).and_then(|()| match incident {
        Incident::Settled(conflict, resolution) => put_settled(conflict, resolution, out),
        Incident::Overridden(lost) => put_overridden(lost, out),
        Incident::Repaired(replacement) => put_repaired(replacement, out),
    });
    line.expect("a vector takes every write");
}

/// Those of `_user` hold password hashes.
fn put_unless_secret(
    space: SpaceId,
    tuples: &[(&str, Option<&Tuple>)],
    out: &mut Vec<u8>,
) -> io::Result<()> {
    if space != system::USER {
        return put_tuples(tuples, out);
    }
    write!(out, r#", "hidden": true"#)?;
    put_tuples(tuples.iter().find(|(name, _)| *name == "key").copied().as_slice(), out)
}

fn put_row((origin, lsn): (ReplicaId, Lsn), out: &mut Vec<u8>) -> io::Result<()> {
    write!(out, r#""origin": {origin}, "lsn": {lsn}, "#)
}

fn put_space(id: SpaceId, name: &str, out: &mut Vec<u8>) -> io::Result<()> {
    write!(out, r#""space": {id}, "name": {}, "#, Json::from(name))
}

fn put_settled(conflict: &Conflict, resolution: &Resolution, out: &mut Vec<u8>) -> io::Result<()> {
    let Conflict { kind, space, index, local, remote, origin, lsn, .. } = conflict;
    let (action, stored) = match resolution {
        Resolution::Stop | Resolution::Default => ("stopped", None),
        Resolution::Skip => ("skipped", None),
        Resolution::Replace(tuple) => ("replaced", Some(tuple)),
        Resolution::Delete => ("deleted", None),
    };
    put_row((*origin, *lsn), out)?;
    put_space(space.id, &space.name, out)?;
    write!(out, r#""index": {}, "action": "{action}""#, Json::from(&**index))?;
    let local = Some(local).filter(|_| *kind != ConflictKind::LocalDelete);
    let remote = Some(remote).filter(|_| *kind != ConflictKind::RemoteDelete);
    put_unless_secret(space.id, &[("local", local), ("remote", remote), ("stored", stored)], out)
}

fn put_overridden(lost: &Override, out: &mut Vec<u8>) -> io::Result<()> {
    put_row((lost.version.origin, lost.version.lsn), out)?;
    put_space(lost.space, &lost.name, out)?;
    let action = if lost.is_guess { "unordered" } else { "overridden" };
    let loser = if lost.loser == Side::Local { "local" } else { "remote" };
    let (operation, tuple, operations) = match &lost.request {
        Some(Write::Insert { tuple }) => ("insert", Some(tuple), None),
        Some(Write::Replace { tuple }) => ("replace", Some(tuple), None),
        Some(Write::Delete { .. } | Write::DeleteRange { .. } | Write::DeleteIf { .. }) => {
            ("delete", None, None)
        }
        Some(Write::Update { operations, .. }) => ("update", None, Some(operations)),
        Some(Write::Upsert { tuple, operations }) => ("upsert", Some(tuple), Some(operations)),
        None => ("truncate", None, None),
    };
    write!(out, r#""action": "{action}", "loser": "{loser}", "operation": "{operation}""#)?;
    if let Some(reason) = lost.reason.as_ref().filter(|_| lost.space != system::USER) {
        write!(out, r#", "reason": {}"#, Json::from(&**reason))?;
    }
    if let Some(Operations { index_base, .. }) = operations {
        write!(out, r#", "index_base": {index_base}"#)?;
    }
    let tuple =
        tuple.filter(|it| lost.remote.as_ref().is_none_or(|remote| remote.bytes() != &***it));
    let [tuple, operations] =
        [tuple, operations.map(|it| &it.list)].map(|it| it.map(|it| Tuple::new(it)));
    let Override { key, local, remote, stored, .. } = lost;
    let tuples = [
        ("key", key),
        ("tuple", &tuple),
        ("operations", &operations),
        ("local", local),
        ("remote", remote),
        ("stored", stored),
    ];
    put_unless_secret(lost.space, &tuples.map(|(name, tuple)| (name, tuple.as_ref())), out)
}

fn put_repaired(
    Replacement { space, name, key, old, new }: &Replacement,
    out: &mut Vec<u8>,
) -> io::Result<()> {
    put_space(*space, name, out)?;
    write!(out, r#""action": "repaired""#)?;
    put_unless_secret(
        *space,
        &[("key", Some(key)), ("local", old.as_ref()), ("stored", new.as_ref())],
        out,
    )
}
