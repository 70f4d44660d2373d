//! Bugs that a test can switch on, to show that the simulator finds them. No other build has them.

macro_rules! bugs {
    ($($bug:ident,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Bug { $($bug,)* }

        #[cfg(test)]
        impl Bug {
            pub const ALL: &[Self] = &[$(Self::$bug,)*];
        }
    };
}

bugs! {
    AcknowledgeBeforeSync,
    IgnoreRedoFile,
    KeepFailedWrite,
    WinWithoutQuorum,
    ConfirmWithoutQuorum,
    ReadWithoutQuorum,
    WriteAsOrphan,
    FoundWithoutPeers,
    IgnoreFollowers,
    WithholdOwnRows,
    RejoinWithoutLocalSpaces,
    ForgetConflicts,
    IgnoreFormerMasters,
}

impl Bug {
    #[cfg(not(test))]
    pub const fn is_planted(self) -> bool {
        false
    }

    #[cfg(test)]
    pub fn is_planted(self) -> bool {
        PLANTED.get() == Some(self)
    }
}

#[cfg(test)]
thread_local! {
    static PLANTED: std::cell::Cell<Option<Bug>> = const { std::cell::Cell::new(None) };
}

/// From now on, this thread has this bug, or none.
#[cfg(test)]
pub fn plant(bug: Option<Bug>) {
    PLANTED.set(bug);
}
