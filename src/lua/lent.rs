//! Lending the Store's data to the Lua code that runs inside a call.

#![expect(unsafe_code)]

use std::cell::Cell;
use std::ptr::NonNull;

use crate::txn::scripts::Access;

#[derive(Default)]
pub struct Lent(Cell<Option<NonNull<Access<'static>>>>);

struct Restore<'a>(&'a Lent, Option<NonNull<Access<'static>>>);

impl Drop for Restore<'_> {
    fn drop(&mut self) {
        self.0.0.set(self.1);
    }
}

impl Lent {
    /// `run` must not suspend the stack that this is called on.
    #[inline]
    pub fn lend<T>(&self, access: Option<&mut Access>, run: impl FnOnce() -> T) -> T {
        let _outer =
            Restore(self, self.0.replace(access.map(|access| NonNull::from(access).cast())));
        run()
    }

    /// Gives `None` if nothing is lent, or if that is in use. `work` must not suspend its fiber.
    #[inline]
    pub fn with<T>(&self, work: impl FnOnce(&mut Access) -> T) -> Option<T> {
        let taken = Restore(self, self.0.take());
        // SAFETY: the `lend` that has set it has not returned, and nobody else can take it until it is put back.
        // `work` must accept any lifetime, so it can keep nothing of it.
        taken.1.map(|mut access| work(unsafe { access.as_mut() }))
    }
}
