//! A node's router: its clients' requests, and the node's copy of the cluster's schema.

use std::sync::Arc;

use tokio::time::{Instant, sleep};
use tracing::debug;

use super::Storage;
use crate::client::{REFRESH_INTERVAL, Router};
use crate::proto::vshard::{Fault, Values};
use crate::proto::{Code, Result};
use crate::sharding::schema::{self, Description, Edit, Tables};
use crate::storage::Tuple;
use crate::txn::{Environment, RouterCall, RouterRequest};

impl Storage {
    pub(super) async fn route(&self, router: &Router, call: RouterCall) -> Result<Values> {
        let RouterCall { user, is_superuser, request } = call;
        match request {
            RouterRequest::Function { name, arguments } => {
                match name.strip_prefix("vshard.router.") {
                    Some(name) => Box::pin(router.serve(name, arguments, is_superuser)).await,
                    None => router.serve_crud(&name, &arguments, &user).await,
                }
            }
            RouterRequest::Select { space, index, select } => {
                Box::pin(router.serve_select(&user, (&space, &index), &select)).await
            }
            RouterRequest::Write { space, index, write } => {
                Box::pin(router.serve_write(&user, (&space, &index), &write)).await
            }
            RouterRequest::Change { edits, tuple } => {
                Box::pin(self.change_schema(router, edits, is_superuser)).await?;
                Ok(Values::encoded(tuple.as_ref().map(Tuple::bytes)))
            }
        }
    }

    async fn change_schema(
        &self,
        router: &Router,
        edits: Vec<Edit>,
        is_superuser: bool,
    ) -> Result<()> {
        let mut copied = self.copied_schema.lock().await;
        let local = self.description().await.map_err(|fault| fault.to_error())?;
        let (mut private, mut shared) = (Vec::new(), Vec::new());
        for (at, edit) in edits.iter().enumerate() {
            edit.check_id(&edits[..at], &local)?;
            if edit.is_private(&edits[..at], &local) { &mut private } else { &mut shared }
                .push(edit.clone());
        }
        self.check_private(&private)?;
        let changed = match shared.is_empty() {
            true => Ok(()),
            false => router.edit_schema(&shared, is_superuser).await,
        };
        // Its own ids go into the copy, since the client will go on with them.
        let own: Result<Vec<_>> = match &changed {
            Ok(()) => Ok(edits
                .into_iter()
                .chain(shared.iter().flat_map(|it| it.marks(|_| true)))
                .collect()),
            // vshard's storages take no changes, so their router has users of its own.
            Err(error) if error.code == Code::UNSUPPORTED && router.has_plain_storages().await => {
                self.check_private(&edits).map(|()| edits).map_err(|_| error.clone())
            }
            Err(error) => Err(error.clone()),
        };
        let made = match own {
            Ok(edits) => {
                let made = self.transact(move |atomic| Ok(schema::apply(atomic, &edits, false)?));
                made.await.map_err(|fault| fault.to_error())
            }
            Err(error) => Err(error),
        };
        if !shared.is_empty() {
            *copied = None;
            _ = self.copy_from(router, Instant::now(), &mut copied).await;
        }
        made
    }

    /// Checks the edits that stay on this router.
    fn check_private(&self, edits: &[Edit]) -> Result<()> {
        let problem = match () {
            () if !edits.iter().all(Edit::is_about_access) => {
                "A router changes only the spaces and the sequences of its storages"
            }
            () if !self.node.config().keeps_users() && !edits.iter().all(Edit::is_removal) => {
                "This router keeps no files, so a change to its admin, guest or built-in roles would be gone after a restart; create a user of the cluster, or start it with a data_dir"
            }
            () => return Ok(()),
        };
        Err(Code::UNSUPPORTED.error(problem))
    }

    async fn copy_from(
        &self,
        router: &Router,
        since: Instant,
        copied: &mut Option<Arc<Description>>,
    ) -> Result<(), Fault> {
        let cluster = router.description(since).await?;
        if copied.as_ref().is_some_and(|copied| Arc::ptr_eq(copied, &cluster)) {
            return Ok(());
        }
        let goal = cluster.clone();
        let failures = self.transact(move |atomic| {
            atomic.check_writable()?;
            let edits = schema::mirror(&goal, &Tables::of(atomic.data()).describe());
            Ok(schema::apply_what_fits(atomic, edits)?)
        });
        for (_, error) in failures.await? {
            debug!("the router leaves out a part of the cluster's schema: {error}");
        }
        *copied = Some(cluster);
        Ok(())
    }

    /// Keeps the copy up to date. Clients find the spaces in it, and log in by it.
    pub(super) async fn follow_schema(&self, router: Router) {
        let mut pause = REFRESH_INTERVAL / 32;
        loop {
            let mut copied = self.copied_schema.lock().await;
            let outcome = self.copy_from(&router, Instant::now(), &mut copied).await;
            drop(copied);
            let is_settled = outcome.err().is_none_or(|fault| {
                matches!(fault.to_error().code, Code::UNSUPPORTED | Code::READONLY)
            });
            self.sharder_state.send_if_modified(|it| {
                is_settled && !std::mem::replace(&mut it.knows_schema, true)
            });
            pause = if is_settled { REFRESH_INTERVAL } else { REFRESH_INTERVAL.min(2 * pause) };
            sleep(pause / 2).await;
        }
    }
}
