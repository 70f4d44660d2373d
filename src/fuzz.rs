//! What the targets in `fuzz/` run. Each takes any bytes, and panics only on a bug.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::UNIX_EPOCH;

use crate::proto::msgpack::{Encode, Encoded, Reader, encoded};
use crate::proto::reply::Reply;
use crate::proto::{
    Command, Dml, IndexId, InstanceUuid, Operations, ReplicaId, ReplicasetUuid, Request, Result,
};
use crate::proto::{Header, Rows, SpaceId, UserId, Vclock, Write};
use crate::storage::disk::Plain;
use crate::storage::files::{
    Directory, FileKind, Signature, Wal, WalMode, block, recovery, snapshot,
};
use crate::storage::{Database, Dialect, Loader, Quota, Visibility, Writer};

const SPACE: SpaceId = SpaceId(1);
const INSTANCE: InstanceUuid = InstanceUuid(uuid::Uuid::max());

fn write(database: &mut Database, dml: &Dml) -> Result<()> {
    let writer = Writer {
        user: UserId::ADMIN,
        quota: Quota { tuple_size: 1 << 16, memory: 1 << 24, ..Quota::UNLIMITED },
    };
    database.write(dml, writer, &Ok(ReplicaId::new(1).unwrap()), UNIX_EPOCH.into()).map(drop)
}

/// A space with an index of each kind. Its id is one that a fuzzer soon hits upon.
fn database() -> Database {
    thread_local!(static TEMPLATE: Database = {
        let mut database = Loader::bootstrap(ReplicasetUuid(INSTANCE.0), INSTANCE, None).finish(INSTANCE, Vclock::default()).unwrap();
        let part = |field, kind, path| serde_json::json!({"field": field, "type": kind, "path": path, "is_nullable": true});
        let index = |id, part| serde_json::json!([SPACE, id, format!("i{id}"), "tree", {"unique": id != 1}, [part]]);
        for (space, tuple) in [
            (280, serde_json::json!([SPACE, 1, "s", "memtx", 0, {}, [{"name": "a"}, {"name": "b", "is_nullable": true}]])),
            (288, index(0, serde_json::json!({"field": 0, "type": "scalar", "collation": 2}))),
            (288, index(1, part(3, "number", "x"))),
            (288, index(2, part(4, "scalar", "[*]"))),
            (1, serde_json::json!([1, {"k": [1, "s"]}, [1.5, {"m": 2}], {"x": 1}, [1, 2]])),
        ] {
            let tuple = crate::proto::msgpack::serialize(&tuple).into();
            write(&mut database, &Dml { space: SpaceId(space), write: Write::Insert { tuple } }).unwrap();
        }
        database.settle();
        database
    });
    TEMPLATE.with(|template| template.fork(Visibility::Latest))
}

fn content(database: &Database) -> Vec<(SpaceId, Vec<u8>)> {
    // A sequence may move on for a write that fails, and that is not logged.
    database
        .view()
        .tuples()
        .filter(|tuple| tuple.space.0 != 285)
        .map(|tuple| (tuple.space, tuple.bytes.to_vec()))
        .collect()
}

/// What has been logged gives the same data again, and what has been done can be undone.
fn check_log_and_undo(mut changed: Database) {
    let (rows, mut replayed) = (Rows::of_block(changed.take_rows()).unwrap(), database());
    replayed.replay(&rows.statements(), Dialect::OURS, |_, error| Err(error)).unwrap();
    assert!(content(&replayed) == content(&changed));
    changed.roll_back();
    assert!(content(&changed) == content(&database()));
}

/// A client's bytes: framed, decoded and carried out.
pub fn frame(mut input: &[u8]) {
    let mut database = database();
    while let Ok(Some(frame)) = crate::proto::frame::next(&mut input, 1 << 16) {
        let Ok((Header { kind, sync, .. }, body)) = Header::of_frame(frame) else { continue };
        let (command, _) = Request::decode_body(kind, body);
        let (reply, mut out) = (Reply { sync, schema_version: 0 }, Vec::new());
        match command {
            Ok(Command::Write(dml)) => _ = write(&mut database, &dml),
            Ok(Command::Select(select)) => reply.data(&mut out, |data| {
                database.select(UserId::ADMIN, &select, Visibility::Committed, data)
            }),
            Ok(_) => {}
            Err(error) => reply.error(&error, &mut out),
        }
    }
    check_log_and_undo(database);
}

/// A list of operations, and then perhaps a tuple to run them on.
pub fn update(input: &[u8]) {
    let mut reader = Reader::new(input);
    let Ok(list) = reader.array_value().map(Encoded::Borrowed) else { return };
    let (operations, key): (_, Encoded) =
        (Operations { list, index_base: 0 }, encoded(|out| out.array(1).uint(1u8)));
    let tuple = reader.array_value().map_or(key.clone(), Encoded::Borrowed);
    let mut database = database();
    for change in [
        Write::Upsert { tuple: tuple.clone(), operations: operations.clone() },
        Write::Upsert { tuple, operations: operations.clone() },
        Write::Update { index: IndexId::PRIMARY, key, operations },
    ] {
        _ = write(&mut database, &Dml { space: SPACE, write: change });
    }
    check_log_and_undo(database);
}

/// An xlog to recover from. By the first byte, the rest is the whole file, what follows its header,
/// or the rows of a block with a good checksum, which a fuzzer could not forge.
pub fn xlog(input: &[u8]) {
    thread_local!(static SITE: (Arc<Directory>, Vec<u8>) = {
        let path = std::env::temp_dir().join(format!("lycosa-fuzz-{}", InstanceUuid::random()));
        let (directory, view) = (Arc::new(Directory::lock(&path).unwrap()), database().view());
        snapshot::write(&directory, INSTANCE, &view, &AtomicBool::new(false)).unwrap();
        Wal::open(directory.clone(), Box::new(Plain), INSTANCE, (view.vclock.clone(), view.stamps.clone()), WalMode::Write, u64::MAX).unwrap();
        let header = fs::read(directory.file(FileKind::Xlog, Signature::from(&view.vclock))).unwrap();
        (directory, header)
    });
    let Some((mode, bytes)) = input.split_first() else { return };
    SITE.with(|(directory, header)| {
        let mut content = if mode % 4 == 0 { Vec::new() } else { header.clone() };
        if mode % 4 < 2 {
            content.extend(bytes);
        } else {
            block::put(&mut content, block::Encoding::Plain, [bytes]);
        }
        let file = directory.file(FileKind::Xlog, directory.list(FileKind::Snapshot).unwrap()[0]);
        fs::write(file, content).unwrap();
        let options = recovery::Options { force: mode & 4 != 0, ..Default::default() };
        _ = recovery::recover(
            &Directory::peek(directory.path()).unwrap(),
            options,
            &AtomicBool::new(false),
        );
    });
}
