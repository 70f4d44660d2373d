//! What a cluster's users do while it grows: crud writes, paged selects, a change of the schema, backups and a stream.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use lycosa::Subscription;

use super::crud::fill;
use super::whole::{Copy, restored_rows};
use super::*;
use crate::operations::lycosa_with;
use crate::support::crud::{crud, rows};

const KEYS: u64 = 300;
/// The stream is opened anew from its position after so many changes.
const RESUME_EVERY: usize = 200;
/// The last write has this age.
const LAST: u64 = 1 << 40;

/// Each write gives a spider a greater age than any before.
pub struct Users {
    uri: String,
    pub is_over: AtomicBool,
    /// The last age of each spider that was acknowledged.
    acknowledged: Mutex<BTreeMap<u64, u64>>,
    pub selects: AtomicU64,
}

impl Users {
    pub fn new(router: &Server) -> Self {
        fill(&mut router.client(), KEYS);
        let acknowledged = Mutex::new((0..KEYS).map(|id| (id, id % 10)).collect());
        Self { uri: router.uri(), is_over: false.into(), acknowledged, selects: 0.into() }
    }

    fn goes_on(&self) -> bool {
        !self.is_over.load(Ordering::Relaxed)
    }

    fn floor(&self) -> BTreeMap<u64, u64> {
        self.acknowledged.lock().unwrap().clone()
    }

    /// `rows` must have each spider once, and none older than it was acknowledged to be.
    #[track_caller]
    fn check<'a>(floor: &BTreeMap<u64, u64>, rows: impl IntoIterator<Item = &'a Json>) {
        let found = Vec::from_iter(
            rows.into_iter().map(|row| (row[0].as_u64().unwrap(), row[2].as_u64().unwrap())),
        );
        assert_eq!(Vec::from_iter(found.iter().map(|(id, _)| *id)), Vec::from_iter(0..KEYS));
        assert_eq!(found.iter().find(|(id, age)| *age < floor[id]), None);
    }

    /// Gives the acknowledged writes, as ids and ages.
    pub fn write(&self, mut client: Client) -> Vec<(u64, u64)> {
        let mut written = Vec::new();
        for age in (10..).take_while(|_| self.goes_on()) {
            // A write that has timed out may still be on its way, and must not undo a later one.
            let (id, options) = (age * 7 % KEYS, json!({"timeout": TIMEOUT.as_secs()}));
            if crud(&mut client, "update", json!(["spiders", id, [["=", "age", age]], options]))[1]
                .is_null()
            {
                self.acknowledged.lock().unwrap().insert(id, age);
                written.push((id, age));
            }
        }
        written
    }

    pub fn select(&self, mut client: Client) {
        while self.goes_on() {
            let (floor, mut found) = (self.floor(), Vec::<Json>::new());
            loop {
                let options = json!({"first": 70, "batch_size": 20, "after": found.last(), "mode": "write", "timeout": TIMEOUT.as_secs()});
                match rows(&mut client, "select", json!(["spiders", [], options])) {
                    Json::Array(page) if !page.is_empty() => found.extend(page),
                    _ => break,
                }
            }
            Self::check(&floor, &found);
            self.selects.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Both fail while a master is down, and are then tried again.
    pub fn administer(&self) {
        wait_until("the index", || {
            lycosa_with(&["create-index", &self.uri, "spiders", "age"], "").0 == 0
        });
        let (floor, backup) = (self.floor(), tempfile::tempdir().unwrap());
        wait_until("the backup", || {
            lycosa_with(&["backup", &self.uri, "--out", backup.path().to_str().unwrap()], "").0 == 0
        });
        Self::check(&floor, restored_rows(backup.path(), "spiders").values());
    }

    /// Follows until each spider's last write. Gives the ages that it has seen, as ids and ages.
    pub fn follow(&self, has_begun: &AtomicBool) -> Vec<(u64, u64)> {
        let age_of = |row: &lycosa::Tuple| row.decode::<(u64, String, u64, u64)>().unwrap().2;
        actix_rt::System::new().block_on(async {
            let (client, mut copy, mut seen) =
                (lycosa::Client::new([&self.uri]).unwrap(), Copy::default(), Vec::new());
            let is_done = |copy: &Copy| {
                copy.rows.len() as u64 == KEYS && copy.rows.values().all(|row| age_of(row) == LAST)
            };
            while !is_done(&copy) {
                let start = copy
                    .position
                    .clone()
                    .map_or_else(Subscription::with_content, Subscription::after);
                let mut changes =
                    client.with_timeout(TIMEOUT).changes(start.space("spiders")).await.unwrap();
                copy.operations.clear();
                while !is_done(&copy)
                    && (copy.operations.len() < RESUME_EVERY || copy.position.is_none())
                {
                    let event =
                        tokio::time::timeout(TIMEOUT, changes.recv()).await.unwrap().unwrap();
                    let before = match &event {
                        lycosa::ChangeEvent::Commit(commit) => {
                            commit.changes.iter().filter_map(lycosa::Change::key).collect()
                        }
                        _ => Vec::new(),
                    };
                    let ids = before.iter().map(|key| key.decode::<(u64,)>().unwrap().0);
                    let before = Vec::from_iter(ids.map(|id| (id, age_of(&copy.rows[&id]))));
                    copy.take(event);
                    has_begun.fetch_or(copy.position.is_some(), Ordering::Relaxed);
                    for (id, old) in before {
                        seen.push((id, age_of(&copy.rows[&id])));
                        assert!(
                            age_of(&copy.rows[&id]) > old,
                            "spider {id} is changed out of order, or twice"
                        );
                    }
                }
            }
            seen
        })
    }

    /// Checks the rows, and then lets the stream end.
    pub fn finish(&self, mut client: Client) {
        let found = rows(
            &mut client,
            "select",
            json!(["spiders", [], {"mode": "write", "timeout": TIMEOUT.as_secs()}]),
        );
        Self::check(&self.floor(), found.as_array().unwrap());
        let last = Vec::from_iter((0..KEYS).map(|id| json!([id, "last", LAST])));
        rows(&mut client, "replace_many", json!(["spiders", last, patiently()]));
    }
}
