//! A node's whole life on the simulated disk, with each file operation failing in turn.

use std::collections::BTreeSet;
use std::io::ErrorKind;

use super::*;
use crate::storage::files::divergences::Divergences;

#[derive(Debug, Clone, Copy)]
enum Event {
    /// One block, with this many rows in each space.
    Write(u64),
    Checkpoint,
    CleanRestart,
    CrashRestart,
    Rejoin,
}

const LIFE: &[Event] = {
    use Event::*;
    &[
        Write(1),
        Write(4),
        Checkpoint,
        Write(1),
        CrashRestart,
        Write(3),
        Write(1),
        Checkpoint,
        Write(1),
        CleanRestart,
        Write(2),
        Rejoin,
        Write(1),
        Write(4),
    ]
};
/// The redo file goes round several times within one xlog, and meets a block that it cannot hold.
const LAPS: &[Event] = {
    use Event::*;
    &[
        Write(1),
        Write(1),
        Write(1),
        Write(1),
        Write(1),
        Write(1),
        Write(1),
        Write(50),
        Write(1),
        Write(1),
    ]
};

#[derive(Clone, Copy)]
struct Plot {
    events: &'static [Event],
    mode: WalMode,
    max_file_size: u64,
}

impl Plot {
    /// Its files are small enough for the log to rotate by itself too.
    fn life(mode: WalMode) -> Self {
        Self { events: LIFE, mode, max_file_size: 1500 }
    }
}

/// What the clients have been told, and so what recovery may find.
#[derive(Default)]
struct Model {
    current: Content,
    /// The earlier states that a crash of the process may go back to, and that a power cut may.
    after_crash: Vec<Content>,
    after_power_cut: Vec<Content>,
    /// The outcome of what was under way when the process died.
    in_doubt: Option<Content>,
}

impl Model {
    fn advance(&mut self, next: Content, survives: WalMode) {
        let before = std::mem::replace(&mut self.current, next);
        self.after_crash.push(before.clone());
        self.after_power_cut.push(before);
        self.secure(survives);
    }

    fn secure(&mut self, survives: WalMode) {
        self.after_crash.retain(|_| survives == WalMode::None);
        self.after_power_cut.retain(|_| survives != WalMode::Fsync);
    }

    fn allows(&self, found: &Content, was_power_cut: bool) -> bool {
        let earlier = if was_power_cut { &self.after_power_cut } else { &self.after_crash };
        earlier.iter().chain([&self.current]).chain(&self.in_doubt).any(|state| state == found)
    }
}

struct Life {
    site: Site,
    plot: Plot,
    model: Model,
    written: u64,
}

impl Life {
    /// Goes on past the failures that a node survives, and ends at the first that it does not.
    fn live(&mut self, fault: Fault) -> Result<(), FileError> {
        let mut wal = self.site.wal(self.plot.mode, self.plot.max_file_size)?;
        for event in self.plot.events {
            let outcome = match event {
                Event::Write(rows) => self.write(*rows, &mut wal),
                Event::Checkpoint => self.checkpoint(&mut wal),
                Event::CleanRestart | Event::CrashRestart => {
                    if matches!(event, Event::CleanRestart)
                        && wal.close().is_ok()
                        && self.plot.mode == WalMode::Write
                    {
                        self.model.secure(WalMode::Fsync);
                    }
                    drop(wal);
                    wal = self.restart(false)?;
                    Ok(())
                }
                Event::Rejoin => self.rejoin(&mut wal)?,
            };
            if fault == Fault::Halt {
                outcome?;
            }
            self.model.in_doubt = None;
        }
        Ok(())
    }

    fn write(&mut self, rows: u64, wal: &mut Wal) -> Result<(), FileError> {
        let mut next = self.model.current.clone();
        for space in (0..rows).flat_map(|_| [SHARED, LOCAL]) {
            self.written += 1;
            let (key, text) = (self.written % 7, format!("{:x<150}", self.written));
            replace(&mut self.site.database, space, json!([key, text]));
            next.insert((space, key), text);
        }
        self.model.in_doubt = Some(next.clone());
        self.site.commit(wal).map(|()| self.model.advance(next, self.plot.mode))
    }

    fn checkpoint(&mut self, wal: &mut Wal) -> Result<(), FileError> {
        let (written, directory) = (self.site.checkpoint(wal), &self.site.directory);
        written.iter().for_each(|()| self.model.secure(WalMode::Fsync));
        collection::remove_old_snapshots(directory, 1)?;
        // The newest is left for a replica, so that a full disk has something to give up.
        let spares = collection::spare_xlogs(directory)?;
        let unneeded = &spares[..spares.len().saturating_sub(1)];
        unneeded
            .iter()
            .try_for_each(|spare| collection::remove(directory, FileKind::Xlog, spare.signature))?;
        written
    }

    /// The outer error stops the node.
    fn rejoin(&mut self, wal: &mut Wal) -> Result<Result<(), FileError>, FileError> {
        let (site, mut next) = (&mut self.site, self.model.current.clone());
        let mut joined = site.database.fork(Visibility::Committed);
        (0..9).for_each(|_| replace(&mut joined, SHARED, json!([99, "from a peer"])));
        joined.settle();
        next.insert((SHARED, 99), "from a peer".into());
        self.model.in_doubt = Some(next.clone());
        let inherited = Divergences::inherited(format!("{}:1:1", site.instance).parse().unwrap());
        if let Err(failure) =
            rejoin::stage(&site.directory, site.instance, &joined.view(), &inherited, &RUNNING)
            && !rejoin::is_decided(&site.directory)?
        {
            return Ok(Err(failure));
        }
        _ = wal.close();
        rejoin::finish(&site.directory)?;
        self.model.advance(next, WalMode::Fsync);
        site.database = joined;
        *wal = site.wal(self.plot.mode, self.plot.max_file_size)?;
        Ok(Ok(()))
    }

    fn restart(&mut self, was_power_cut: bool) -> Result<Wal, FileError> {
        let site = &mut self.site;
        site.directory.take_lock()?;
        site.database = recovery::recover(&site.directory, Default::default(), &RUNNING)?.database;
        let found = content(&site.database);
        let has_record = Divergences::load(&site.directory)? != Divergences::default();
        assert_eq!(
            has_record,
            found.contains_key(&(SHARED, 99)),
            "the record goes with the joined data"
        );
        assert!(
            self.model.allows(&found, was_power_cut),
            "found {:?}",
            found.values().map(|text| &text[..2]).collect::<Vec<_>>()
        );
        self.model.after_power_cut.extend(self.model.in_doubt.take());
        self.model.advance(found, WalMode::Write);
        site.wal(self.plot.mode, self.plot.max_file_size)
    }

    /// What it then writes must be found too.
    fn assert_recovers(&mut self, was_power_cut: bool) {
        let mut wal = self.restart(was_power_cut).unwrap();
        self.write(1, &mut wal).unwrap();
        self.model.in_doubt = None;
        self.restart(false).unwrap();
    }
}

/// Names the case in a panic.
struct Case(String);

impl Drop for Case {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in the case {}", self.0);
        }
    }
}

/// Returns the kinds of operation that have failed.
fn fail_each_operation(plot: Plot) -> BTreeSet<&'static str> {
    let (mut random, mut struck) = (fastrand::Rng::with_seed(6), BTreeSet::new());
    for fault in [Fault::Halt, Fault::Error(ErrorKind::Other), Fault::Error(ErrorKind::StorageFull)]
    {
        for operations in 0.. {
            let _case = Case(format!("{fault:?} after {operations} operations"));
            let mut life = Life { site: Site::new(), plot, model: Model::default(), written: 0 };
            life.site.disk.plan(operations, fault);
            let outcome = life.live(fault);
            let Some(operation) = life.site.disk.revive() else {
                outcome.unwrap();
                break;
            };
            struck.insert(operation);
            // A halt is mostly a power cut. Otherwise the process is started again, and the cut comes later.
            if fault != Fault::Halt || random.u8(..3) == 0 {
                life.assert_recovers(false);
            }
            // Only with fsync is every unsynced block but the last in the redo file.
            life.site.disk.cut_power(&mut random, plot.mode == WalMode::Fsync);
            life.assert_recovers(true);
        }
    }
    struck
}

fn fail_each_operation_of_a_life(mode: WalMode) {
    let struck = fail_each_operation(Plot::life(mode));
    for operation in
        ["create", "create a directory", "remove", "rename", "sync", "sync a directory", "write"]
    {
        assert!(struck.contains(operation), "{operation}");
    }
}

#[test]
fn with_fsync_no_failure_and_no_power_cut_loses_an_acknowledged_write() {
    fail_each_operation_of_a_life(WalMode::Fsync);
}

#[test]
fn no_failure_and_no_power_cut_loses_a_write_while_the_redo_file_goes_round() {
    let plot = Plot { events: LAPS, mode: WalMode::Fsync, max_file_size: 12 << 10 };
    assert!(fail_each_operation(plot).contains("finish a sync"));
}

#[test]
fn with_write_only_a_power_cut_loses_any_and_then_only_the_last_ones() {
    fail_each_operation_of_a_life(WalMode::Write);
}

#[test]
fn with_none_a_checkpoint_is_never_lost() {
    fail_each_operation_of_a_life(WalMode::None);
}

#[test]
fn one_failed_operation_costs_one_write_unless_it_is_a_sync() {
    for operations in 0..20 {
        let site = Site::new();
        let mut wal = site.wal(WalMode::Fsync, 200).unwrap();
        site.disk.plan(operations, Fault::Error(ErrorKind::Other));
        let outcomes: Vec<_> = (0..8).map(|_| append(&mut wal, &[None, None])).collect();
        match site.disk.revive().unwrap() {
            "sync" if matches!(outcomes.last(), Some(Err(FileError::Poisoned { .. }))) => {}
            _ => assert!(outcomes.iter().filter(|outcome| outcome.is_err()).count() <= 1),
        }
    }
}
