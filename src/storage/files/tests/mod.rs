mod decisions;
mod faults;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::UNIX_EPOCH;

use serde_json::{Value as Json, json};

use super::*;
use crate::proto::{
    Dml, Header, InstanceUuid, Kind, ReplicaId, ReplicasetUuid, SpaceId, Stamps, UserId, Vclock,
    Write, msgpack,
};
use crate::storage::disk::simulated::{Fault, Simulated};
use crate::storage::disk::{Disk, Plain, Ring};
use crate::storage::schema::system;
use crate::storage::{Database, Loader, Quota, Visibility, Writer};

const SHARED: SpaceId = SpaceId(512);
const LOCAL: SpaceId = SpaceId(513);

static RUNNING: AtomicBool = AtomicBool::new(false);

fn origin() -> ReplicaId {
    ReplicaId::new(1).unwrap()
}

/// A directory with one snapshot, of two empty spaces. It is on a simulated disk, unless a test says otherwise.
struct Site {
    directory: Arc<Directory>,
    disk: Simulated,
    instance: InstanceUuid,
    database: Database,
}

impl Site {
    fn new() -> Self {
        let disk = Simulated::with_directory("/data".as_ref());
        Self::on(lock_on(&disk, "/data".as_ref()).unwrap(), disk)
    }

    fn on(directory: Arc<Directory>, disk: Simulated) -> Self {
        let instance = InstanceUuid::random();
        let loader = Loader::bootstrap(ReplicasetUuid::random(), instance, None);
        let mut database = loader.finish(instance, Vclock::default()).unwrap();
        for (id, options) in [(SHARED, json!({})), (LOCAL, json!({"group_id": 1}))] {
            replace(
                &mut database,
                system::SPACE,
                json!([id, 1, format!("s{id}"), "memtx", 0, options, []]),
            );
            replace(
                &mut database,
                system::INDEX,
                json!([id, 0, "id", "tree", {"unique": true}, [[0, "unsigned"]]]),
            );
        }
        database.settle();
        snapshot::write(&directory, instance, &database.view(), &RUNNING).unwrap();
        Self { directory, disk, instance, database }
    }

    fn wal_on(
        &self,
        disk: Box<dyn Disk>,
        mode: WalMode,
        max_file_size: u64,
    ) -> Result<Wal, FileError> {
        let position =
            (self.database.vclock(Visibility::Committed).clone(), self.database.stamps().clone());
        Wal::open(self.directory.clone(), disk, self.instance, position, mode, max_file_size)
    }

    fn wal(&self, mode: WalMode, max_file_size: u64) -> Result<Wal, FileError> {
        self.wal_on(Box::new(self.disk.clone()), mode, max_file_size)
    }

    /// Logs what has been changed as one block, and commits or undoes it as the Store would.
    fn commit(&mut self, wal: &mut Wal) -> Result<(), FileError> {
        let (rows, mark) = (self.database.take_rows(), self.database.mark());
        let written = wal.append([&rows[..]], &mark.vclock, &mark.stamps);
        if written.is_ok() {
            self.database.commit(mark)
        } else {
            self.database.roll_back()
        }
        written
    }

    fn checkpoint(&self, wal: &mut Wal) -> Result<(), FileError> {
        _ = wal.rotate();
        snapshot::write(&self.directory, self.instance, &self.database.view(), &RUNNING).map(drop)
    }
}

fn lock_on(disk: &Simulated, path: &std::path::Path) -> Result<Arc<Directory>, FileError> {
    let disk = disk.clone();
    let directory = Directory::peek_on(path, move || Box::new(disk.clone()))?;
    directory.take_lock().map(|()| directory.into())
}

fn replace(database: &mut Database, space: SpaceId, tuple: Json) {
    let writer = Writer { user: UserId::ADMIN, quota: Quota::UNLIMITED };
    let write = Write::Replace { tuple: msgpack::serialize(&tuple).into() };
    database.write(&Dml { space, write }, writer, &Ok(origin()), UNIX_EPOCH.into()).unwrap();
}

/// The tuples of the two spaces, which are a number and a text.
type Content = BTreeMap<(SpaceId, u64), String>;

fn content(database: &Database) -> Content {
    let view = database.view();
    let entries = view.tuples().filter(|tuple| !system::contains(tuple.space)).map(|tuple| {
        let (key, text) = msgpack::deserialize(tuple.bytes).unwrap();
        ((tuple.space, key), text)
    });
    entries.collect()
}

/// Appends one block with a NOP for each of `tsn_offsets`; none of them has the commit flag.
fn append(wal: &mut Wal, tsn_offsets: &[Option<u64>]) -> Result<(), FileError> {
    let (mut vclock, mut rows) = (wal.position().vclock.clone(), Vec::new());
    for tsn_offset in tsn_offsets.iter().copied() {
        Header {
            origin: origin(),
            lsn: vclock.advance(origin()),
            tsn_offset,
            ..Header::of(Kind::NOP)
        }
        .encode(&mut rows);
    }
    wal.append([&rows[..]], &vclock, &Stamps::default())
}

#[test]
fn the_real_disks_write_what_recovery_reads() {
    // The ring is left out only where the kernel refuses it.
    let ring = Ring::new().ok().map(|ring| Box::new(ring) as Box<dyn Disk>);
    for disk in ring.into_iter().chain([Box::new(Plain) as _]) {
        let folder = tempfile::tempdir().unwrap();
        let directory = Directory::lock(folder.path()).unwrap();
        let mut site = Site::on(directory.into(), Simulated::default());
        let mut wal = site.wal_on(disk, WalMode::Fsync, 300).unwrap();
        for key in 0..5 {
            replace(&mut site.database, SHARED, json!([key, "x".repeat(100)]));
            site.commit(&mut wal).unwrap();
        }
        let recovered = recovery::recover(&site.directory, Default::default(), &RUNNING).unwrap();
        assert_eq!(content(&recovered.database).len(), 5);
        assert_eq!(recovered.database.stamps(), site.database.stamps());
    }
}

#[test]
fn a_snapshot_that_fails_or_is_cancelled_leaves_no_part_of_a_file() {
    let site = Site::new();
    let view = site.database.view();
    site.directory.remove(FileKind::Snapshot, (&view.vclock).into()).unwrap();
    let write =
        |cancel| snapshot::write(&site.directory, site.instance, &view, &AtomicBool::new(cancel));
    assert!(matches!(write(true), Err(FileError::Cancelled)));
    for operations in 0.. {
        assert_eq!(site.directory.names().unwrap(), [""; 0]);
        site.disk.plan(operations, Fault::Error(std::io::ErrorKind::Other));
        assert!(write(false).is_err());
        if site.disk.revive() == Some("sync a directory") {
            break;
        }
    }
    assert!(recovery::recover(&site.directory, Default::default(), &RUNNING).is_ok());
}

#[test]
fn a_cursor_follows_rotations_and_never_reads_past_the_published_position() {
    let site = Site::new();
    let mut wal = site.wal(WalMode::Write, 200).unwrap();
    let start = wal.position().vclock.clone();
    let mut cursor = Cursor::open(site.directory.clone(), &start, wal.position()).unwrap();
    let mut lsns = Vec::new();
    for written in 1..20 {
        let published = wal.position().clone();
        append(&mut wal, &[None]).unwrap();
        loop {
            match cursor.step(&published).unwrap() {
                Step::Start(position) => {
                    assert_eq!(position.signature(), start.signature() + lsns.len() as u64)
                }
                Step::Rows(rows) => {
                    lsns.extend(rows.iter().map(|row| row.header.lsn.0 - start.signature()))
                }
                Step::End => break,
            }
        }
        assert_eq!(lsns, Vec::from_iter(1..written));
    }
    assert!(site.directory.list(FileKind::Xlog).unwrap().len() > 5);
}

#[test]
fn a_cursor_starts_shortly_before_the_first_row_that_its_reader_lacks() {
    let mut site = Site::new();
    let mut wal = site.wal(WalMode::Write, 2 << 20).unwrap();
    let mut positions = Vec::new();
    for key in 0..100 {
        replace(&mut site.database, SHARED, json!([key, "x".repeat(50_000)]));
        site.commit(&mut wal).unwrap();
        positions.push(wal.position().clone());
    }
    for from in &positions[..99] {
        let mut cursor =
            Cursor::open(site.directory.clone(), &from.vclock, wal.position()).unwrap();
        let stamps = cursor.stamps_at_start.clone();
        let first = loop {
            if let Step::Rows(rows) = cursor.step(wal.position()).unwrap() {
                break rows.iter().next().unwrap().header.lsn.0;
            }
        };
        let next = from.vclock.get(origin()).0 + 1;
        assert!((next.saturating_sub(6)..=next).contains(&first), "{first} for {next}");
        // A follower's last row is compared with these if it is not read.
        assert!(first < next || stamps == from.stamps);
    }
}

#[test]
fn a_directory_is_free_at_once_even_if_its_descriptor_has_been_copied() {
    let folder = tempfile::tempdir().unwrap();
    let _copy =
        Directory::lock(folder.path()).unwrap().handle().descriptor().try_clone_to_owned().unwrap();
    let _locked = Directory::lock(folder.path()).unwrap();
    drop(Directory::peek(folder.path()).unwrap());
    assert!(matches!(Directory::lock(folder.path()), Err(FileError::Locked { .. })));
}
