//! Running the Store's long work on other threads.

use std::thread::{self, JoinHandle};

use super::Store;
use crate::machine::Slot;
use crate::txn::Input;

/// This is a thread's nice value.
#[derive(Clone, Copy)]
pub enum Priority {
    /// A client waits for the work.
    Normal = 0,
    /// The work yields to clients, as a checkpoint's does.
    Low = 10,
}

/// Dropping this waits for the threads, so that a node that has stopped leaves none.
#[derive(Default)]
pub struct Workers(Vec<JoinHandle<()>>);

impl Drop for Workers {
    fn drop(&mut self) {
        for thread in self.0.drain(..) {
            _ = thread.join();
        }
    }
}

impl Store {
    /// The Store is sent whatever `work` gives. If no thread can be started, the Store does the work itself.
    pub(super) fn start_worker(
        &mut self,
        priority: Priority,
        work: impl FnOnce() -> Option<Input> + Send + 'static,
    ) {
        let (store, mut death_guard) =
            (self.outputs.callees.store.clone(), self.node.death_guard("Store's worker"));
        let job = Slot::new(Some(move || {
            let input = work();
            death_guard.release();
            if let Some(input) = input {
                store.do_send(input);
            }
        }));
        let run = move || {
            if let Some(job) = job.update(Option::take) {
                job();
            }
        };
        let run_there = run.clone();
        self.workers.0.retain(|thread| !thread.is_finished());
        let started = thread::Builder::new().name("worker".into()).spawn(move || {
            _ = rustix::process::nice(priority as i32);
            run_there();
        });
        match started {
            Ok(thread) => self.workers.0.push(thread),
            Err(_) => run(),
        }
    }
}
