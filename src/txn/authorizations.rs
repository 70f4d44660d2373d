//! Ending a relay once its user may no longer read the log.

use std::sync::{Arc, OnceLock, Weak};

use crate::proto::Error;
use crate::storage::files::WalPosition;
use crate::storage::schema::{Access, Account, Privileges};

/// A relay's right to go on.
#[derive(Debug, Clone, Default)]
pub struct Authorization(Arc<OnceLock<Revocation>>);

#[derive(Debug)]
pub struct Revocation {
    pub reason: Error,
    /// The log ended here when the right was taken away. A write that began after that lies beyond it.
    pub end: WalPosition,
}

impl Authorization {
    pub fn revocation(&self) -> Option<&Revocation> {
        self.0.get()
    }

    pub fn check(&self) -> Result<(), Error> {
        self.revocation().map_or(Ok(()), |revocation| Err(revocation.reason.clone()))
    }
}

/// The authorizations that relays hold.
#[derive(Default)]
pub struct Authorizations(Vec<(Account, Weak<OnceLock<Revocation>>)>);

impl Authorizations {
    pub fn issue(&mut self, account: Account) -> Authorization {
        let authorization = Authorization::default();
        self.0.retain(|(_, holder)| holder.strong_count() > 0);
        self.0.push((account, Arc::downgrade(&authorization.0)));
        authorization
    }

    /// This must happen before the writer who took a right away is answered. It returns whether any
    /// authorization was revoked.
    pub fn review(&mut self, access: &Access, log_end: impl Fn() -> WalPosition) -> bool {
        let before = self.0.len();
        self.0.retain(|(account, holder)| {
            let user = access.user_of(*account);
            let checked = user.and_then(|user| access.check_universe(user, Privileges::READ));
            let (Err(reason), Some(holder)) = (checked, holder.upgrade()) else { return true };
            _ = holder.set(Revocation { reason, end: log_end() });
            false
        });
        self.0.len() < before
    }
}
