//! Running the Store's long work on another thread.

use std::thread;

use crate::actors::{Core, Death};
use crate::txn::Input;

/// The work yields to clients, as a checkpoint's does.
const NICENESS: i32 = 10;

/// Sends the Store whatever `work` gives. A node that stops waits for the work to end.
pub fn spawn(core: &Core, work: impl FnOnce() -> Option<Input> + Send + 'static) {
    let (store, deaths) = (core.store.clone(), core.deaths.clone());
    tokio::task::spawn_blocking(move || {
        // It needs a thread of its own, since the pool's thread could not get its priority back.
        let worker = thread::Builder::new().name("build".into()).spawn(|| {
            _ = rustix::process::nice(NICENESS);
            work()
        });
        match worker.map(thread::JoinHandle::join) {
            Ok(Ok(Some(input))) => store.do_send(input),
            Ok(Ok(None)) => {}
            Ok(Err(_)) | Err(_) => _ = deaths.send(Death::Actor("the Store's worker")),
        }
    });
}
