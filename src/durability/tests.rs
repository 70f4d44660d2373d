//! The cores of the WalWriter and the Checkpointer on a simulated disk, with the test in the place of the Store.

use std::time::Duration;

use super::checkpoints::{self, CheckpointerCore};
use super::log::{self, LogCore};
use crate::ErrorKind;
use crate::machine::harness::{Harness, token};
use crate::proto::{Header, Kind, Lsn, ReplicaId, ReplicasetUuid, Vclock};
use crate::sim::Surroundings;
use crate::storage::Loader;
use crate::storage::disk::simulated::{Fault, Simulated};
use crate::storage::files::FileKind;
use crate::txn::{self, Answer, Append, BatchId, Environment};

impl Harness<LogCore> {
    fn opened() -> (Self, Simulated) {
        let (env, disk) = Surroundings::on_disk();
        env.set_option("wal_mode", "write");
        let own = disk.clone();
        let mut log = Self::new(LogCore::new(Box::new(move |_| Ok(Box::new(own.clone())))), env);
        log.handle(log::Input::Open(Box::default(), token().0));
        (log, disk)
    }

    /// These batches arrive together. Each has one row, with this LSN.
    fn append(&mut self, lsns: &[u64]) {
        for &lsn in lsns {
            let (mut rows, origin) = (Vec::new(), ReplicaId::new(1).unwrap());
            Header { origin, lsn: Lsn(lsn), ..Header::of(Kind::NOP) }.encode(&mut rows);
            let (vclock, (stamps, notes)) =
                (format!("{{1: {lsn}}}").parse().unwrap(), Default::default());
            let append = Append { batch: batch(lsn), rows, vclock, stamps, notes };
            self.driver.handle(log::Input::Append(append.into()));
        }
        self.settle();
    }

    /// A failure gives `None`.
    fn take_outcomes(&mut self) -> Vec<Option<BatchId>> {
        let outcome =
            |input| if let txn::Input::Written(batch) = input { Some(batch) } else { None };
        self.told.drain(..).map(outcome).collect()
    }
}

fn batch(number: u64) -> BatchId {
    (0..number).fold(BatchId::default(), |batch, _| batch.next())
}

#[test]
fn batches_that_arrive_together_are_one_write() {
    let (mut log, _) = Harness::opened();
    log.append(&[1, 2, 3]);
    assert_eq!(log.take_outcomes(), [Some(batch(3))]);
    assert_eq!(log.env.resources().meters.counts().wal_writes.counts.iter().sum::<u64>(), 1);
}

#[test]
fn after_a_failed_write_batches_are_dropped_until_the_store_has_rolled_back() {
    let (mut log, disk) = Harness::opened();
    disk.set_room(Some(0));
    log.append(&[1]);
    disk.set_room(None);
    log.append(&[2]);
    assert_eq!(log.take_outcomes(), [None]);
    log.handle(log::Input::RolledBack);
    log.append(&[1]);
    assert_eq!(log.take_outcomes(), [Some(batch(1))]);
}

#[test]
fn a_disk_that_has_room_again_is_noticed_without_a_write() {
    let (mut log, disk) = Harness::opened();
    let is_failing = |log: &Harness<_>| log.env.resources().meters.wal_failure.get().is_some();
    disk.set_room(Some(0));
    log.append(&[1]);
    log.sleep(Duration::from_secs(5));
    assert!(is_failing(&log));
    disk.set_room(None);
    log.sleep(Duration::from_secs(1));
    assert!(!is_failing(&log));
}

#[test]
fn a_checkpoint_starts_at_its_interval_and_a_pause_waits_for_it() {
    let mut checkpointer = Harness::new(CheckpointerCore::default(), Surroundings::on_disk().0);
    checkpointer.handle(checkpoints::Input::Start {
        peers: vec![],
        is_new: true,
        token: token().0,
    });
    checkpointer.sleep(Duration::from_secs(3599));
    assert!(checkpointer.asked.is_empty());
    checkpointer.sleep(Duration::from_secs(1));
    let (token, paused) = token();
    checkpointer.handle(checkpoints::Input::Pause(token));
    assert_eq!(paused.get(), None);

    let instance = checkpointer.env.instance();
    let database = Loader::bootstrap(ReplicasetUuid::random(), instance, None)
        .finish(instance, Vclock::default());
    checkpointer.answer(Answer::View(database.unwrap().view().into()));
    let snapshots = checkpointer.env.directory().unwrap().list(FileKind::Snapshot).unwrap();
    assert_eq!((paused.get(), snapshots.len()), (Some(()), 1));
}

#[test]
fn a_write_that_cannot_be_taken_back_is_in_doubt_and_later_ones_are_refused() {
    let (mut log, disk) = Harness::opened();
    disk.plan(0, Fault::Halt);
    log.append(&[1]);
    log.handle(log::Input::RolledBack);
    log.append(&[1]);
    let kind = |input| match input {
        txn::Input::WriteFailed(error) => crate::Error::from(error).kind(),
        _ => panic!("the disk has halted"),
    };
    assert_eq!(
        Vec::from_iter(log.told.drain(..).map(kind)),
        [ErrorKind::OutcomeUnknown, ErrorKind::Disk]
    );
}

#[test]
fn a_router_passes_on_that_a_write_is_in_doubt() {
    use crate::proto::{Code, Detail, vshard};
    let sent = vshard::Fault::from(Code::WAL_IO.error("").with(Detail::InDoubt)).encode();
    assert_eq!(crate::Error::from(vshard::Fault::decode(&sent)).kind(), ErrorKind::OutcomeUnknown);
}
