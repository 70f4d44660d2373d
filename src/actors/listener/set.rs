//! The listeners that are running. A script can change them.

use std::io;

use tokio::task::AbortHandle;
use tracing::{error, info};

use super::{Handles, Listener};
use crate::config::{Address, Endpoint};
use crate::machine::Slot;

/// All of this runs on the Store's thread.
#[derive(Clone)]
pub struct Listeners(Slot<Vec<Running>>);

struct Running {
    address: Address,
    bound: Endpoint,
    task: AbortHandle,
}

impl Default for Listeners {
    fn default() -> Self {
        Self(Slot::new(Vec::new()))
    }
}

impl Listeners {
    pub fn start(&self, listener: Listener, handles: &Handles) {
        let (address, bound) = (listener.address.clone(), listener.endpoint.clone());
        let serve = listener.serve(handles.clone());
        let serve =
            async { serve.await.unwrap_or_else(|failure| error!("a listener failed: {failure}")) };
        let task = actix_rt::spawn(serve).abort_handle();
        self.0.update(|running| {
            running.extend(address.map(|address| Running { address, bound, task }))
        });
    }

    /// Listens on `addresses` alone, and gives them as they are bound. If one fails, nothing has changed.
    pub fn replace(
        &self,
        addresses: &[Address],
        handles: &Handles,
    ) -> Result<Vec<String>, (Endpoint, io::Error)> {
        let is_new = |address: &&Address| {
            self.0.update(|running| !running.iter().any(|it| it.address == **address))
        };
        let bind = |address: &Address| {
            Listener::bind(address).map_err(|cause| (address.endpoint.clone(), cause))
        };
        for listener in addresses.iter().filter(is_new).map(bind).collect::<Result<Vec<_>, _>>()? {
            info!("listening on {}", listener.endpoint);
            self.start(listener, handles);
        }
        Ok(self.0.update(|running| {
            for old in running.extract_if(.., |it| !addresses.contains(&it.address)) {
                info!("listening on {} no more", old.bound);
                old.task.abort();
            }
            running.iter().map(|it| it.bound.to_string()).collect()
        }))
    }
}
