use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tempfile::TempDir;

use super::*;
use crate::proto::{Header, InstanceUuid, Kind, Lsn, ReplicaId, ReplicasetUuid, Vclock};
use crate::storage::disk::faulty::Faulty;
use crate::storage::disk::{Disk, Plain, Ring};
use crate::storage::{Loader, ReadView, Visibility};

/// A directory with the first snapshot of a new replica set.
struct Site {
    directory: Arc<Directory>,
    instance: InstanceUuid,
    view: ReadView,
    _folder: TempDir,
}

static RUNNING: AtomicBool = AtomicBool::new(false);

fn origin() -> ReplicaId {
    ReplicaId::new(1).unwrap()
}

impl Site {
    fn new() -> Self {
        let (folder, instance) = (tempfile::tempdir().unwrap(), InstanceUuid::random());
        let directory = Arc::new(Directory::lock(folder.path()).unwrap());
        let database = Loader::bootstrap(ReplicasetUuid::random(), instance, None)
            .finish(instance, Vclock::default());
        let view = database.unwrap().view();
        snapshot::write(&directory, &mut Plain, instance, &view, &RUNNING).unwrap();
        Self { directory, instance, view, _folder: folder }
    }

    fn wal(
        &self,
        disk: impl Disk + 'static,
        mode: WalMode,
        max_file_size: u64,
    ) -> Result<Wal, FileError> {
        Wal::open(
            self.directory.clone(),
            Box::new(disk),
            self.instance,
            Vclock::default(),
            mode,
            max_file_size,
        )
    }

    fn recovered_lsn(&self) -> Lsn {
        let recovered =
            recovery::recover(&self.directory, recovery::Options::default(), &RUNNING).unwrap();
        recovered.database.vclock(Visibility::Committed).get(origin())
    }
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
    wal.append([&rows[..]], &vclock)
}

/// The ring is left out only where the kernel refuses it.
fn real_disks() -> impl Iterator<Item = fn() -> Box<dyn Disk>> {
    let plain: fn() -> Box<dyn Disk> = || Box::new(Plain);
    let ring: fn() -> Box<dyn Disk> = || Box::new(Ring::new().unwrap());
    [plain].into_iter().chain(Ring::new().is_ok().then_some(ring))
}

#[test]
fn whichever_file_operation_fails_recovery_finds_the_acknowledged_rows_and_no_others() {
    for (disk, mode) in
        real_disks().flat_map(|disk| [(disk, WalMode::Write), (disk, WalMode::Fsync)])
    {
        for operations in 0.. {
            let (site, disk) = (Site::new(), Faulty::failing_after(operations, disk()));
            let failed = disk.failed.clone();
            let mut acknowledged = 0;
            if let Ok(mut wal) = site.wal(disk, mode, 150) {
                let outcomes: Vec<_> = (0..4).map(|_| append(&mut wal, &[None, None])).collect();
                acknowledged = 2 * outcomes.iter().filter(|outcome| outcome.is_ok()).count() as u64;
                let is_poisoned = matches!(outcomes.last(), Some(Err(FileError::Poisoned { .. })));
                assert!(is_poisoned || acknowledged >= 6, "one failure costs one write");
                assert!(
                    !is_poisoned || failed.get() == Some(&"sync"),
                    "only a failed sync ends the log"
                );
                _ = wal.close();
            }
            assert_eq!(
                site.recovered_lsn(),
                Lsn(acknowledged),
                "{failed:?} after {operations} operations"
            );
            if failed.get().is_none() {
                break;
            }
        }
    }
}

#[test]
fn a_snapshot_that_fails_or_is_cancelled_leaves_no_file() {
    let site = Site::new();
    site.directory.remove(FileKind::Snapshot, Signature(0)).unwrap();
    let files = || std::fs::read_dir(site.directory.path()).unwrap().count();
    let write = |disk: &mut dyn Disk, cancel| {
        snapshot::write(&site.directory, disk, site.instance, &site.view, &AtomicBool::new(cancel))
    };
    assert!(matches!(write(&mut Plain, true), Err(FileError::Cancelled)));
    let mut operations = 0;
    while write(&mut Faulty::failing_after(operations, Box::new(Plain)), false).is_err() {
        assert_eq!(files(), 0);
        operations += 1;
    }
    assert!(operations > 3);
    assert_eq!(site.recovered_lsn(), Lsn(0));
}

#[test]
fn an_unfinished_last_transaction_is_dropped() {
    let site = Site::new();
    append(&mut site.wal(Plain, WalMode::Write, u64::MAX).unwrap(), &[None, Some(0), Some(1)])
        .unwrap();
    assert_eq!(site.recovered_lsn(), Lsn(1));
}

#[test]
fn a_cursor_follows_rotations_and_never_reads_past_the_published_position() {
    let site = Site::new();
    let mut wal = site.wal(Plain, WalMode::Write, 150).unwrap();
    let mut cursor =
        Cursor::open(site.directory.clone(), &Vclock::default(), wal.position()).unwrap();
    let mut lsns = Vec::new();
    for written in 1..20 {
        let published = wal.position().clone();
        append(&mut wal, &[None]).unwrap();
        loop {
            match cursor.step(&published).unwrap() {
                Step::Start(position) => assert_eq!(position.signature(), lsns.len() as u64),
                Step::Rows(rows) => lsns.extend(rows.iter().map(|row| row.header.lsn.0)),
                Step::End => break,
            }
        }
        assert_eq!(lsns, Vec::from_iter(1..written));
    }
    assert!(site.directory.list(FileKind::Xlog).unwrap().len() > 5);
}

#[test]
fn a_directory_is_free_at_once_even_if_its_descriptor_has_been_copied() {
    let folder = tempfile::tempdir().unwrap();
    let _copy = Directory::lock(folder.path()).unwrap().handle().try_clone().unwrap();
    let _locked = Directory::lock(folder.path()).unwrap();
    drop(Directory::peek(folder.path()).unwrap());
    assert!(matches!(Directory::lock(folder.path()), Err(FileError::Locked { .. })));
}
