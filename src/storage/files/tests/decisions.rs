//! A test for each row of the table in `recovery`, in its three columns.

use std::path::PathBuf;

use super::*;
use crate::proto::Lsn;
use crate::storage::files::backup_mark::BackupMark;
use crate::storage::files::divergences::Divergences;
use crate::storage::files::meta::Meta;
use crate::storage::files::recovery::Options;

#[derive(Debug, Clone, Copy)]
enum Expect {
    /// The node goes on with these keys.
    GoOn(&'static [u64]),
    Refetch(&'static [u64]),
    Salvage(&'static [u64]),
    /// The node stops with this in the error.
    Stop(&'static str),
}
use Expect::*;

/// A snapshot, an xlog with the rows 1 to 3, and one with 4 to 6 that was never closed. Each row is a block.
struct Scene {
    site: Site,
    wal: Wal,
}

impl Scene {
    fn new() -> Self {
        let site = Site::new();
        let mut scene = Self { wal: site.wal(WalMode::Write, u64::MAX).unwrap(), site };
        (1..=3).for_each(|key| scene.write(SHARED, key));
        scene.wal.rotate().unwrap();
        (4..=6).for_each(|key| scene.write(SHARED, key));
        scene
    }

    fn write(&mut self, space: SpaceId, key: u64) {
        replace(&mut self.site.database, space, json!([key, format!("row {key}")]));
        self.site.commit(&mut self.wal).unwrap();
    }

    /// Logs a row that the database has not seen, `skipped` LSNs later than is due.
    fn forge(&mut self, skipped: u64, kind: Kind, body: &[u8]) {
        let (mut vclock, mut rows) = (self.wal.position().vclock.clone(), Vec::new());
        vclock.set(origin(), Lsn(vclock.get(origin()).0 + skipped));
        Header { origin: origin(), lsn: vclock.advance(origin()), ..Header::of(kind) }
            .encode(&mut rows);
        self.wal.append([&rows, body], &vclock, &Stamps::default()).unwrap();
    }

    fn forge_insert(&mut self, space: SpaceId, tuple: Json) {
        let mut body = Vec::new();
        Dml::encode_tuple_body(space, &msgpack::serialize(&tuple), &mut body);
        self.forge(0, Kind::INSERT, &body);
    }

    fn file(&self, kind: FileKind, position: usize) -> PathBuf {
        self.site.directory.file(kind, self.site.directory.list(kind).unwrap()[position])
    }

    fn remove(&self, kind: FileKind, position: usize) {
        self.site.disk.clone().remove(&self.file(kind, position)).unwrap();
    }

    fn edit(&self, kind: FileKind, position: usize, edit: impl FnOnce(&mut Vec<u8>)) {
        self.site.disk.edit(&self.file(kind, position), edit);
    }

    fn files(&self) -> Vec<(String, Vec<u8>)> {
        let (directory, mut names) = (&self.site.directory, self.site.directory.names().unwrap());
        names.sort();
        names
            .into_iter()
            .map(|name| (name.clone(), self.site.disk.read(&directory.path().join(name)).unwrap()))
            .collect()
    }
}

fn find(bytes: &[u8], text: &str) -> usize {
    bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap()
}

/// The columns are: normally, with peers, and with `force_recovery`.
#[track_caller]
fn check(damage: impl Fn(&mut Scene), columns: [Expect; 3]) {
    let options = [(false, false), (false, true), (true, false)];
    for ((force, has_peers), expected) in options.into_iter().zip(columns) {
        let mut scene = Scene::new();
        damage(&mut scene);
        let (before, directory) = (scene.files(), &scene.site.directory.clone());
        let recover = |force| {
            recovery::recover(
                directory,
                Options { force, has_peers, ..Options::default() },
                &RUNNING,
            )
        };
        let (recovered, keys) = match (recover(force), expected) {
            (Ok(recovered), GoOn(keys) | Refetch(keys) | Salvage(keys)) => (recovered, keys),
            (Err(error), Stop(text)) => {
                let error = error.to_string();
                assert!(
                    error.contains(text) && error.contains(directory.path().to_str().unwrap()),
                    "{error}"
                );
                assert!(scene.files() == before, "a start that stops changes nothing");
                continue;
            }
            (outcome, _) => panic!("expected {expected:?}, got {:?}", outcome.err()),
        };
        let found = content(&recovered.database);
        assert_eq!(Vec::from_iter(found.keys().map(|(_, key)| *key)), keys, "{expected:?}");
        assert_eq!(recovered.loss.is_some(), matches!(expected, Refetch(_)));
        assert_eq!(
            directory.has(&directory.path().join("dropped.txt")),
            matches!(expected, Salvage(_)),
            "{expected:?}"
        );
        scene.site.database = recovered.database;
        drop(scene.site.wal(WalMode::Write, u64::MAX).unwrap());
        assert_eq!(
            content(&recover(false).unwrap().database),
            found,
            "the next start needs no force"
        );
    }
}

const ALL: &[u64] = &[1, 2, 3, 4, 5, 6];

#[test]
fn no_end_marker() {
    check(
        |scene| scene.edit(FileKind::Xlog, 0, |bytes| bytes.truncate(bytes.len() - 4)),
        [GoOn(ALL); 3],
    );
}

#[test]
fn torn_tail() {
    check(
        |scene| scene.edit(FileKind::Xlog, 1, |bytes| bytes.truncate(find(bytes, "row 6"))),
        [GoOn(&ALL[..5]); 3],
    );
}

#[test]
fn zeroed_tail() {
    let zero = |bytes: &mut Vec<u8>| {
        bytes.truncate(find(bytes, "row 6"));
        bytes.resize(4096, 0);
    };
    check(|scene| scene.edit(FileKind::Xlog, 1, zero), [GoOn(&ALL[..5]); 3]);
}

#[test]
fn unfinished_transaction() {
    let begin = |scene: &mut Scene| {
        replace(&mut scene.site.database, SHARED, json!([7, "half of a transaction"]));
        let rows = crate::proto::Rows::of_block(scene.site.database.take_rows()).unwrap();
        let (row, mut bytes) = (rows.iter().next().unwrap(), Vec::new());
        Header { tsn_offset: Some(0), ..*row.header }.encode(&mut bytes);
        let vclock = scene.site.database.vclock(Visibility::Latest);
        scene.wal.append([&bytes, row.body], vclock, &Stamps::default()).unwrap();
    };
    check(begin, [GoOn(ALL); 3]);
}

#[test]
fn empty_last_xlog() {
    for content in [&b""[..], b"XLOG\n0.1", &[0; 5000]] {
        check(
            |scene| scene.edit(FileKind::Xlog, 1, |bytes| *bytes = content.to_vec()),
            [GoOn(&ALL[..3]); 3],
        );
    }
}

fn checkpoint_and_damage(scene: &mut Scene, damage: fn(&mut Vec<u8>)) {
    scene.site.checkpoint(&mut scene.wal).unwrap();
    scene.write(SHARED, 7);
    scene.edit(FileKind::Snapshot, 1, damage);
}

#[test]
fn snapshot_with_stand_in() {
    let damages: [fn(&mut Vec<u8>); 3] =
        [Vec::clear, |bytes| bytes[900] ^= 1, |bytes| bytes.truncate(bytes.len() - 4)];
    for damage in damages {
        check(|scene| checkpoint_and_damage(scene, damage), [GoOn(&[1, 2, 3, 4, 5, 6, 7]); 3]);
    }
}

#[test]
fn gap_at_end() {
    let damage = |scene: &mut Scene| {
        scene.wal.close().unwrap();
        scene.remove(FileKind::Xlog, 1);
    };
    check(damage, [Stop("Missing .xlog file"), Refetch(&ALL[..3]), Salvage(&ALL[..3])]);
}

#[test]
fn gap_before_replicated_rows() {
    check(
        |scene| scene.remove(FileKind::Xlog, 0),
        [Stop("Missing .xlog file"), Refetch(&[]), Salvage(&ALL[3..])],
    );
}

#[test]
fn gap() {
    let damage = |scene: &mut Scene| {
        scene.write(LOCAL, 7);
        scene.remove(FileKind::Xlog, 0);
    };
    check(damage, [Stop("force_recovery"), Stop("Missing .xlog file"), Salvage(&[4, 5, 6, 7])]);
}

#[test]
fn hole() {
    let stop = Stop("lacks the rows 13 to 14 of member 1, before byte");
    check(|scene| scene.forge(2, Kind::NOP, &[]), [stop, stop, Salvage(ALL)]);
}

#[test]
fn bad_block() {
    let stop = Stop("is damaged at byte");
    for (position, row, left) in [
        (0, "row 3", &[1, 2, 4, 5, 6]),
        (1, "row 5", &[1, 2, 3, 4, 6]),
        (1, "row 6", &[1, 2, 3, 4, 5]),
    ] {
        let flip = |bytes: &mut Vec<u8>| {
            let at = find(bytes, row);
            bytes[at] ^= 1;
        };
        check(|scene| scene.edit(FileKind::Xlog, position, flip), [stop, stop, Salvage(left)]);
    }
}

#[test]
fn bad_row() {
    let stop = Stop("cannot apply a row of the block at byte");
    check(|scene| scene.forge_insert(SHARED, json!([1, "twice"])), [stop, stop, Salvage(ALL)]);
}

#[test]
fn bad_header() {
    let stop = Stop("has no valid header");
    check(
        |scene| scene.edit(FileKind::Xlog, 0, |bytes| bytes[0] = b'?'),
        [stop, stop, Salvage(&ALL[3..])],
    );
}

#[test]
fn foreign_xlog() {
    let (stop, foreign) = (Stop("belongs to instance"), |bytes: &mut Vec<u8>| {
        let stranger = Scene::new();
        *bytes = stranger.site.disk.read(&stranger.file(FileKind::Xlog, 1)).unwrap();
    });
    check(|scene| scene.edit(FileKind::Xlog, 1, foreign), [stop, stop, Salvage(&ALL[..3])]);
}

#[test]
fn snapshot_without_stand_in() {
    let stop = Stop("no older snapshot with its xlogs can stand in");
    let unseal: fn(&mut Vec<u8>) = |bytes| bytes.truncate(bytes.len() - 4);
    check(|scene| scene.edit(FileKind::Snapshot, 0, unseal), [stop, stop, Salvage(ALL)]);
    let without_its_xlogs = |scene: &mut Scene| {
        checkpoint_and_damage(scene, unseal);
        scene.remove(FileKind::Xlog, 1);
    };
    check(without_its_xlogs, [stop, stop, Salvage(&[1, 2, 3, 7])]);
}

#[test]
fn incomplete_backup() {
    let lose_last_xlog = |scene: &mut Scene| {
        let end = scene.wal.position().vclock.clone();
        let first = scene.site.directory.list(FileKind::Snapshot).unwrap()[0];
        let reader = scene.site.directory.open(FileKind::Snapshot, first).unwrap();
        let view = snapshot::load(reader, None, &RUNNING).unwrap().view();
        let backup = Some(BackupMark { file_count: 3, end, time: None });
        let meta = Meta::new(scene.site.instance, view.vclock.clone(), Stamps::default());
        let (directory, path) = (&scene.site.directory, scene.file(FileKind::Snapshot, 0));
        snapshot::write_with(directory, &path, Meta { backup, ..meta }, &view, &RUNNING).unwrap();
        scene.remove(FileKind::Xlog, 1);
    };
    let stop = Stop("but it was taken at");
    check(lose_last_xlog, [stop, stop, Salvage(&ALL[..3])]);

    let lose_listed_xlog = |scene: &mut Scene| {
        manifest::write(&scene.site.directory).unwrap();
        scene.remove(FileKind::Xlog, 1);
    };
    let stop = Stop(".xlog is missing");
    check(lose_listed_xlog, [stop, stop, Salvage(&ALL[..3])]);
}

#[test]
fn unsupported_row() {
    let index = json!([SHARED, 0, "id", "rtree", {"unique": false}, [[0, "array"]]]);
    let damage = |scene: &mut Scene| {
        scene.forge_insert(system::SPACE, json!([600, 1, "s600", "memtx", 0, {}, []]));
        let mut index = index.clone();
        index[0] = 600.into();
        scene.forge_insert(system::INDEX, index);
    };
    check(damage, [Stop("go on using it with the program that wrote it"); 3]);
}

#[test]
fn no_snapshot() {
    check(|scene| scene.remove(FileKind::Snapshot, 0), [Stop("holds xlogs but no snapshot"); 3]);
}

#[test]
fn a_salvage_is_remembered_against_each_member_that_holds_the_dropped_row() {
    let (mut scene, peer) = (Scene::new(), InstanceUuid::random());
    scene.forge_insert(system::CLUSTER, json!([2, peer]));
    scene.forge(1, Kind::NOP, &[]);
    let directory = &scene.site.directory;
    recovery::recover(
        directory,
        Options { force: true, has_peers: true, ..Options::default() },
        &RUNNING,
    )
    .unwrap();
    let differs_at = |vclock: &str| {
        Divergences::load(directory).unwrap().from(peer, &vclock.parse().unwrap(), false)
    };
    assert_eq!(
        ["{1: 13}", "{1: 14}"].map(|at| differs_at(at).map(|known| known.fork.lsn)),
        [None, Some(Lsn(14))]
    );
}
