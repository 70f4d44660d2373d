//! The Store's part in being a storage: its role, its schema, and publishing `_bucket`.

use actix::{Context, Handler, Message};
use tokio::sync::watch;
use tracing::{error, info};

use super::commits::Waiter;
use super::{Data, Execute, Store};
use crate::actors::wal_writer::BatchId;
use crate::config::Post;
use crate::proto::auth::PasswordHash;
use crate::proto::vshard::{Bucket, Fault, Status};
use crate::proto::{Code, Dml, Error, Write};
use crate::proto::{Office, UserId};
use crate::storage::Database;
use crate::storage::Space;
use crate::storage::buckets::{self, Buckets};
use crate::storage::schema::system;

/// Counts the unbroken stretches in which this node has been a master that can write.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Reign(u64);

/// What the Store publishes for the Sharder. It is up to date before any writer is answered.
#[derive(Default, Clone)]
pub struct Shelf {
    /// `None` unless the node is a storage.
    pub post: Option<Post>,
    pub is_master: bool,
    pub reign: Option<Reign>,
    /// It has won an election for that reign.
    pub is_elected: bool,
    /// As committed.
    buckets: Option<Space>,
}

impl Shelf {
    pub fn post(&self) -> Result<&Post, Fault> {
        self.post.as_ref().ok_or_else(|| Fault::storage_disabled("storage is not configured"))
    }

    pub fn buckets(&self) -> Result<Buckets<'_>, Fault> {
        self.post()?;
        self.buckets.as_ref().and_then(Buckets::of).ok_or_else(no_schema)
    }
}

pub fn no_schema() -> Fault {
    Fault::storage_disabled("the master has not created _bucket yet, or it has not arrived here")
}

/// From the Sharder: the writes that have waited for its audit may go on.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Audited;

/// The [`Shelf`], and what it takes to keep it.
pub struct Stock {
    pub shelf: Shelf,
    published: watch::Sender<Shelf>,
    last_reign: Reign,
    /// Under the present options, and in this reign.
    pub is_declared: bool,
    /// Clients wait while this batch is pending, since it may create their user.
    declaration: BatchId,
    /// The user and password of this storage's `uri`. They log in even before the master has stored them,
    /// which after a restart it can do only once its links work.
    pub login: Option<(String, PasswordHash)>,
}

impl Stock {
    pub fn new(published: watch::Sender<Shelf>) -> Self {
        let (shelf, last_reign, declaration) = Default::default();
        Self { shelf, published, last_reign, is_declared: false, login: None, declaration }
    }
}

impl Data {
    pub(super) fn revise_post(&mut self) {
        let (post, stock) = (self.core.config().post(), &mut self.stock);
        stock.is_declared = false;
        let config = self.core.config();
        stock.login = post.as_ref().filter(|_| config.manages_access()).and_then(|post| {
            let (user, password) = config.entries_of(post).1.address.login.as_ref()?;
            Some((user.clone(), PasswordHash::of(password.get().ok()?.expose())))
        });
        let has_changed = std::mem::replace(&mut stock.shelf.post, post) != stock.shelf.post;
        // Whether it is the master depends on whether it can write under the new options.
        self.deliberate();
        self.restock(has_changed);
    }

    pub(super) fn restock(&mut self, mut has_changed: bool) {
        if self.stock.shelf.post.is_none() && !has_changed {
            return;
        }
        let is_writable = self.origin().is_ok();
        let Stock { shelf, last_reign, is_declared, .. } = &mut self.stock;
        let is_master = shelf.post.as_ref().is_some_and(|post| post.is_master(is_writable));
        if std::mem::replace(&mut shelf.is_master, is_master) != is_master {
            info!(
                "this storage is {}",
                if is_master { "the master" } else { "the master no longer" }
            );
            has_changed = true;
        }
        if shelf.reign.is_some() != (is_master && is_writable) {
            last_reign.0 += 1;
            shelf.reign = (is_master && is_writable).then_some(*last_reign);
            shelf.is_elected = self.council.mandate.office == Office::Leader;
            *is_declared = false;
            has_changed = true;
        }
        let is_current = match (&shelf.buckets, self.database.latest_space(buckets::NAME)) {
            (Some(published), Some(latest)) => published.is_unchanged_in(latest),
            (published, latest) => published.is_none() && latest.is_none(),
        };
        if !is_current {
            shelf.buckets = self.database.committed_space(buckets::NAME);
            let buckets = self.database.latest_space(buckets::NAME).and_then(Buckets::of);
            let moving = buckets.and_then(|it| it.has_any(|status| !status.is_writable()));
            self.database
                .set_moving_buckets(moving.map(|_| self.core.config().shard_index.clone()));
        }
        if has_changed || !is_current {
            self.stock.published.send_replace(self.stock.shelf.clone());
        }
        self.declare_storage();
    }

    /// A master that gets a change of `_bucket` from another member begins its reign anew, and so doubts
    /// its buckets again. The row may be one that a predecessor wrote long ago, of a bucket that has left since.
    pub(super) fn with_peers_rows<T>(&mut self, apply: impl FnOnce(&mut Self) -> T) -> T {
        let before =
            self.stock.shelf.reign.and_then(|_| self.database.latest_space(buckets::NAME).cloned());
        let applied = apply(self);
        let has_changed = |before: Space| {
            self.database.latest_space(buckets::NAME).is_none_or(|now| !before.is_unchanged_in(now))
        };
        if before.is_some_and(has_changed) {
            self.stock.shelf.reign = None;
            self.restock(true);
        }
        applied
    }

    fn declare_storage(&mut self) {
        let is_busy = self.is_suspended || self.is_closed || self.database.ledger().is_undoing();
        if self.stock.is_declared || self.stock.shelf.reign.is_none() || is_busy {
            return;
        }
        self.stock.is_declared = true;
        let (config, before) = (self.core.config(), self.author().vclock.clone());
        let Some(post) = config.post() else { return };
        if let Err(error) =
            self.transact(UserId::ADMIN, "the declaration", |it| it.declare_storage(&config, &post))
        {
            error!(
                "cannot create what a storage needs: {error}; mend that, then CALL vshard.storage.cfg or restart"
            );
        }
        if *self.author().vclock != before {
            self.stock.declaration = self.commits.next_batch();
            self.append(Waiter::Nobody);
        }
    }

    /// Refuses a client's write that would be lost on a router, or would undo a storage's books.
    #[inline]
    pub(super) fn check_direct_write(&self, dml: &Dml) -> Result<(), Error> {
        if system::contains(dml.space) {
            self.core.config.borrow().check_router_write(dml.space)?;
        }
        let Shelf { post: Some(_), buckets: Some(space), .. } = &self.stock.shelf else {
            return Ok(());
        };
        let buckets = Buckets { space };
        let target = match dml.space {
            system::TRUNCATE | system::INDEX | system::SPACE => Database::subject_of(dml),
            space => Some(space),
        };
        if target == Some(buckets.space.def.id) && !self.reclaims_bucket(dml, buckets) {
            return Err(Code::UNSUPPORTED.error(
                "A client cannot change _bucket, which says who owns the data; use \
                 vshard.storage.bucket_send, bucket_pin, bucket_force_create or bucket_force_drop",
            ));
        }
        Ok(())
    }

    /// Whether it makes a bucket active again that was sent, and that no other set has.
    fn reclaims_bucket(&self, dml: &Dml, buckets: Buckets) -> bool {
        let Write::Replace { tuple } = &dml.write else { return false };
        let is_unclaimed = |new: Bucket| {
            let old = buckets.get(new.id).filter(|old| old.status == Status::Sent);
            new.status == Status::Active
                && old.is_some_and(|old| {
                    self.core.notices.borrow().unclaimed.contains(&(old.id, old.generation))
                })
        };
        dml.space == buckets.space.def.id && Bucket::decode(tuple).is_ok_and(is_unclaimed)
    }

    /// A new master takes no write for a bucket before it has asked whether another set has a later copy.
    pub(super) fn is_unready_for(&self, batch: &Execute) -> bool {
        let Some(reign) = self.stock.shelf.reign else { return false };
        self.commits.is_pending(self.stock.declaration) && batch.needs_data()
            || self.core.notices.borrow().audited != reign
                && batch.has_bucket_writes(&self.core.hooks)
    }
}

impl Handler<Audited> for Store {
    type Result = ();

    fn handle(&mut self, _: Audited, _: &mut Context<Self>) {
        self.resume();
    }
}
