//! The Store's part in being a storage: its role, its schema, and publishing `_bucket`.

use std::collections::BTreeSet;

use tracing::{error, info};

use super::commits::Waiter;
use super::data::Data;
use super::rows::Shown;
use super::{BatchId, Effect, Execute};
use crate::config::ShardIdentity;
use crate::proto::auth::PasswordHash;
use crate::proto::vshard::{Bucket, BucketId, Fault, Generation, Status};
use crate::proto::{Code, Dml, Error, Write};
use crate::proto::{RaftRole, UserId};
use crate::sharding::access::Hints;
use crate::storage::Database;
use crate::storage::Space;
use crate::storage::buckets::{self, Buckets};
use crate::storage::schema::system;

/// Counts the unbroken stretches in which this node has been a master that can write.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct MasterEpoch(u64);

/// What the Store publishes for the Sharder. It is up to date before any writer is answered.
#[derive(Default, Clone)]
pub struct BucketView {
    /// This is `None` unless the node is a storage.
    pub shard_identity: Option<ShardIdentity>,
    pub is_master: bool,
    pub epoch: Option<MasterEpoch>,
    /// It has won an election for that epoch.
    pub is_elected: bool,
    /// The committed `_bucket`.
    buckets: Option<Space>,
}

impl BucketView {
    pub fn shard_identity(&self) -> Result<&ShardIdentity, Fault> {
        self.shard_identity
            .as_ref()
            .ok_or_else(|| Fault::storage_disabled("storage is not configured"))
    }

    pub fn buckets(&self) -> Result<Buckets<'_>, Fault> {
        self.shard_identity()?;
        self.buckets.as_ref().and_then(Buckets::of).ok_or_else(no_schema)
    }
}

pub fn no_schema() -> Fault {
    Fault::storage_disabled("the master has not created _bucket yet, or it has not arrived here")
}

/// What the Sharder publishes for the Store.
#[derive(Default)]
pub struct SharderState {
    pub hints: Hints,
    /// The last epoch whose first audit is over.
    pub audited: MasterEpoch,
    /// The buckets that were sent, and that no other set served when they were last asked.
    pub unclaimed: BTreeSet<(BucketId, Generation)>,
    pub is_disabled: bool,
    /// A router has got its storages' schema, or has found that they tell none.
    pub knows_schema: bool,
}

impl SharderState {
    pub fn check_enabled(&self) -> Result<(), Fault> {
        match self.is_disabled {
            true => Err(Fault::storage_disabled("storage is disabled explicitly")),
            false => Ok(()),
        }
    }
}

/// The [`BucketView`], and what it takes to keep it.
#[derive(Default)]
pub struct StorageRole {
    pub bucket_view: BucketView,
    /// This follows from `bucket_view`, and is made when a read needs it.
    pub shown: Option<Shown>,
    last_epoch: MasterEpoch,
    /// Its schema and user have been created under the present options, and in this epoch.
    pub is_declared: bool,
    /// Clients wait while this batch is pending, since it may create their user.
    declaration: BatchId,
    /// The user and password of this storage's `uri`. They log in even before the master has stored them,
    /// which after a restart it can do only once its links work.
    pub login: Option<(String, PasswordHash)>,
}

impl Data {
    pub(super) fn revise_shard_identity(&mut self) {
        let (shard_identity, storage_role) =
            (self.env.config().shard_identity(), &mut self.storage_role);
        storage_role.is_declared = false;
        let config = self.env.config();
        self.router_role.is_on = config.only_routes;
        storage_role.login = shard_identity.as_ref().filter(|_| config.manages_access()).and_then(
            |shard_identity| {
                let (user, password) =
                    config.entries_of(shard_identity).1.address.login.as_ref()?;
                Some((user.clone(), PasswordHash::of(password.get().ok()?.expose())))
            },
        );
        let has_changed =
            std::mem::replace(&mut storage_role.bucket_view.shard_identity, shard_identity)
                != storage_role.bucket_view.shard_identity;
        // Whether it is the master depends on whether it can write under the new options.
        self.step_raft();
        self.publish_buckets(has_changed);
    }

    pub(super) fn publish_buckets(&mut self, mut has_changed: bool) {
        if self.storage_role.bucket_view.shard_identity.is_none() && !has_changed {
            return;
        }
        let is_writable = self.origin().is_ok();
        let StorageRole { bucket_view, shown, last_epoch, is_declared, .. } =
            &mut self.storage_role;
        let is_master = bucket_view
            .shard_identity
            .as_ref()
            .is_some_and(|shard_identity| shard_identity.is_master(is_writable));
        if std::mem::replace(&mut bucket_view.is_master, is_master) != is_master {
            info!(
                "this storage is {}",
                if is_master { "the master" } else { "the master no longer" }
            );
            has_changed = true;
        }
        if bucket_view.epoch.is_some() != (is_master && is_writable) {
            last_epoch.0 += 1;
            bucket_view.epoch = (is_master && is_writable).then_some(*last_epoch);
            bucket_view.is_elected = self.raft.election_state.role == RaftRole::Leader;
            *is_declared = false;
            has_changed = true;
        }
        let is_current = match (&bucket_view.buckets, self.database.latest_space(buckets::NAME)) {
            (Some(published), Some(latest)) => published.is_unchanged_in(latest),
            (published, latest) => published.is_none() && latest.is_none(),
        };
        if !is_current {
            (bucket_view.buckets, *shown) = (self.database.committed_space(buckets::NAME), None);
            let buckets = self.database.latest_space(buckets::NAME).and_then(Buckets::of);
            let moving = buckets.and_then(|it| it.has_any(|status| !status.is_writable()));
            self.database.set_moving_buckets(moving.map(|_| self.env.config().shard_index.clone()));
        }
        if has_changed || !is_current {
            let config = self.env.config();
            let sharding = (config.shard_index.clone(), config.bucket_count);
            self.database.set_sharding(bucket_view.shard_identity.as_ref().map(|_| sharding));
            self.effects.push(Effect::PublishBuckets(self.storage_role.bucket_view.clone().into()));
        }
        self.declare_storage();
    }

    /// A master that gets a change of `_bucket` from another member begins its epoch anew, and so doubts
    /// its buckets again. The row may be one that a predecessor wrote long ago, of a bucket that has left since.
    pub(super) fn with_peers_rows<T>(&mut self, apply: impl FnOnce(&mut Self) -> T) -> T {
        let before = self
            .storage_role
            .bucket_view
            .epoch
            .and_then(|_| self.database.latest_space(buckets::NAME).cloned());
        let applied = apply(self);
        let has_changed = |before: Space| {
            self.database.latest_space(buckets::NAME).is_none_or(|now| !before.is_unchanged_in(now))
        };
        if before.is_some_and(has_changed) {
            self.storage_role.bucket_view.epoch = None;
            self.publish_buckets(true);
        }
        applied
    }

    fn declare_storage(&mut self) {
        let is_busy = self.is_suspended || self.is_closed || self.database.limbo().is_undoing();
        if self.storage_role.is_declared || self.storage_role.bucket_view.epoch.is_none() || is_busy
        {
            return;
        }
        self.storage_role.is_declared = true;
        let (config, before) = (self.env.config(), self.author().vclock.clone());
        let Some(shard_identity) = config.shard_identity() else { return };
        if let Err(error) = self.transact(UserId::ADMIN, "the declaration", |it| {
            it.declare_storage(&config, &shard_identity)
        }) {
            error!(
                "cannot create what a storage needs: {error}; mend that, then CALL vshard.storage.cfg or restart"
            );
        }
        if *self.author().vclock != before {
            self.storage_role.declaration = self.commits.next_batch();
            self.append(Waiter::Nobody);
        }
    }

    /// Refuses a client's write that would undo a storage's books.
    #[inline]
    pub(super) fn check_direct_write(&self, dml: &Dml) -> Result<(), Error> {
        let BucketView { shard_identity: Some(_), buckets: Some(space), .. } =
            &self.storage_role.bucket_view
        else {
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
                    self.env.sharder_state().unclaimed.contains(&(old.id, old.generation))
                })
        };
        dml.space == buckets.space.def.id && Bucket::decode(tuple).is_ok_and(is_unclaimed)
    }

    /// A new master takes no write for a bucket before it has asked whether another set has a later copy.
    pub(super) fn is_unready_for(&self, batch: &Execute) -> bool {
        let Some(epoch) = self.storage_role.bucket_view.epoch else { return false };
        self.commits.is_pending(self.storage_role.declaration) && batch.needs_data()
            || self.env.sharder_state().audited != epoch
                && batch.has_bucket_writes(self.env.hooks())
    }
}
