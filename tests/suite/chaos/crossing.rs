//! Writes of every kind to the same keys on all masters, and the one node that must end with the same rows.
//!
//! The nodes share a clock, and a space takes one write at a time, so the order of the writes is known. Each write
//! leaves a receipt in its transaction, which tells whether it has survived a kill or a lost tail.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::support::client::{BEGIN, CALL, COMMIT, DELETE, INSERT, REPLACE, UPDATE, UPSERT};
use crate::support::*;

const RECEIPTS: u32 = 599;
/// Each node may be paused in the middle of a write, so there are more spaces than nodes. Half have unique tags.
const SPACES: std::ops::Range<u32> = 600..608;
const KEYS: u64 = 12;

type Request = (u32, Json);

/// The writes that have been tried in this round.
#[derive(Default)]
pub struct History {
    /// Each has the number of its receipt.
    by_space: [Mutex<Vec<(u64, Request)>>; SPACES.end as usize - SPACES.start as usize],
    receipts: AtomicU64,
}

pub fn create_spaces(node: &Server) {
    let mut client = node.client();
    client.create_space(RECEIPTS, json!({}));
    for id in SPACES {
        client.create_space(id, json!({}));
        let tags = json!([id, 1, "tag", "tree", {"unique": id % 2 == 0}, [[1, "unsigned"]]]);
        client.insert(288, tags).unwrap();
    }
}

fn truncation(space: u32) -> Request {
    (CALL, json!({"34": format!("box.space.s{space}:truncate"), "33": []}))
}

/// A row is `[key, tag, counter, note]`.
fn random_write(space: u32, note: u64, random: &mut fastrand::Rng) -> Request {
    let (key, tag) = (random.u64(..KEYS), random.u64(..4 * KEYS));
    let tuple = json!([key, tag, 0, note]);
    let operations = match random.u8(..4) {
        0 => json!([["=", 1, tag]]),
        1 => json!([["=", 3, note]]),
        _ => json!([["+", 2, 1]]),
    };
    match random.u16(..400) {
        0 => truncation(space),
        1..12 => (DELETE, json!({"16": space, "32": [key]})),
        12..40 => (INSERT, json!({"16": space, "33": tuple})),
        40..52 => (REPLACE, json!({"16": space, "33": tuple})),
        52..120 => (UPSERT, json!({"16": space, "33": tuple, "40": operations})),
        _ => (UPDATE, json!({"16": space, "32": [key], "33": operations})),
    }
}

impl History {
    /// Tries one write. Returns `None` if the connection is of no more use.
    pub fn write(&self, client: &mut Client, random: &mut fastrand::Rng) -> Option<()> {
        let space = random.u32(SPACES);
        let Ok(mut writes) = self.by_space[(space - SPACES.start) as usize].try_lock() else {
            return Some(());
        };
        let receipt = self.receipts.fetch_add(1, Ordering::Relaxed);
        let (kind, body) = random_write(space, receipt, random);
        writes.push((receipt, (kind, body.clone())));
        client.stream = 1;
        let mut request = |kind, body| client.exchange(kind, body).ok().map(|it| it.outcome());
        request(BEGIN, json!({}))?.ok()?;
        if request(kind, body)?.is_ok() {
            request(INSERT, json!({"16": RECEIPTS, "33": [receipt]}))?.ok()?;
        }
        request(COMMIT, json!({}))?.ok().map(drop)
    }

    /// Runs the writes that have survived on `model`, and compares the nodes with that. Gives their number.
    pub fn check(&self, nodes: &[Server], model: &Server) -> usize {
        let receipts = BTreeSet::from_iter(ids(&nodes[0].client().tuples(RECEIPTS)));
        let mut model = model.client();
        for (space, writes) in SPACES.zip(&self.by_space) {
            let writes = std::mem::take(&mut *writes.lock().unwrap());
            for (_, (kind, body)) in writes.into_iter().filter(|(it, _)| receipts.contains(it)) {
                // One node refuses some that the masters have taken.
                _ = model.request(kind, body);
            }
            let expected = model.tuples(space);
            for node in nodes {
                assert_eq!(node.client().tuples(space), expected, "{space} of {}", node.address);
            }
        }
        let (kind, body) = truncation(RECEIPTS);
        nodes[0].client().request(kind, body).unwrap();
        receipts.len()
    }
}
