//! Writers that run beside a test.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::client::INSERT;
use super::{SPACE, Server, json, wait_until};

/// Bounds a load whose test has hung.
const MAX_ROWS: u64 = 1_000_000;
const IN_FLIGHT: u64 = 16;

/// Inserts rising keys into [`SPACE`] until it is stopped or its server goes.
pub struct Load {
    count: Arc<AtomicU64>,
    is_stopping: Arc<AtomicBool>,
    thread: JoinHandle<Vec<u64>>,
}

impl Load {
    /// Loads with different `lane`s use different keys.
    pub fn start(server: &Server, lane: u64) -> Self {
        Self::start_at(server, lane, None)
    }

    /// It writes at most `rate` rows a second.
    pub fn start_at(server: &Server, lane: u64, rate: impl Into<Option<u32>>) -> Self {
        let rate = rate.into();
        let (count, is_stopping) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicBool::new(false)));
        let (mut client, counter, stop) = (server.client(), count.clone(), is_stopping.clone());
        let thread = thread::spawn(move || {
            let mut acknowledged = Vec::new();
            for first in (lane * MAX_ROWS..(lane + 1) * MAX_ROWS).step_by(IN_FLIGHT as usize) {
                for id in first..first + IN_FLIGHT {
                    client.queue(INSERT, json!({"16": SPACE, "33": [id, format!("row {id}")]}));
                }
                for _ in 0..IN_FLIGHT {
                    match client.receive().map(|frame| frame.outcome()) {
                        Ok(Ok(tuples)) => acknowledged.push(tuples[0][0].as_u64().unwrap()),
                        Ok(Err((_, message))) => assert_eq!(message, "The node is shutting down"),
                        Err(_) => return acknowledged,
                    }
                }
                counter.store(acknowledged.len() as u64, Ordering::Relaxed);
                if stop.load(Ordering::Relaxed) {
                    break;
                }
                rate.inspect(|rate| thread::sleep(Duration::from_secs(IN_FLIGHT) / *rate));
            }
            acknowledged
        });
        Self { count, is_stopping, thread }
    }

    #[track_caller]
    pub fn wait_for_more(&self, rows: u64) {
        let goal = self.count.load(Ordering::Relaxed) + rows;
        wait_until("more writes", || {
            self.count.load(Ordering::Relaxed) >= goal || self.thread.is_finished()
        });
    }

    /// The keys whose inserts were acknowledged.
    pub fn finish(self) -> Vec<u64> {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.thread.join().unwrap()
    }
}
