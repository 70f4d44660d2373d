//! Running the Store's long work on another thread.

use std::thread;

use super::Store;
use crate::txn::Input;

/// The work yields to clients, as a checkpoint's does.
const NICENESS: i32 = 10;

impl Store {
    /// The Store is sent whatever `work` gives. A node that stops waits for the work to end.
    pub(super) fn start_worker(&self, work: impl FnOnce() -> Option<Input> + Send + 'static) {
        let (store, mut death_guard) =
            (self.outputs.own.clone(), self.node.death_guard("Store's worker"));
        tokio::task::spawn_blocking(move || {
            // It needs a thread of its own, since the pool's thread could not get its priority back.
            let worker = thread::Builder::new().name("build".into()).spawn(|| {
                _ = rustix::process::nice(NICENESS);
                work()
            });
            if let Ok(Ok(input)) = worker.map(thread::JoinHandle::join) {
                death_guard.release();
                if let Some(input) = input {
                    store.do_send(input);
                }
            }
        });
    }
}
