//! Keeping each space's changes in one form for the whole of a stream.
//!
//! Only a log without effects gives requests. A consumer that has had requests can take more of them, and any log has
//! those. One that has had old rows may depend on them, so its stream ends where they do.

use foldhash::HashMap;

use crate::proto::{Recorded, SpaceId};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Effects,
    Requests,
}

#[derive(Default)]
pub struct Forms {
    /// The stream has begun in a log that has no effects at all.
    is_all_requests: bool,
    given: HashMap<SpaceId, Form>,
}

impl Forms {
    pub fn is_all_requests(&self) -> bool {
        self.is_all_requests
    }

    pub fn has_requests(&self) -> bool {
        self.is_all_requests || self.given.values().any(|form| *form == Form::Requests)
    }

    /// Chooses the form for a write of which the source has `recorded`. Returns `None` if none will do.
    pub fn choose(&mut self, space: SpaceId, recorded: Recorded) -> Option<Form> {
        self.is_all_requests |= recorded == Recorded::Nothing && self.given.is_empty();
        let form = match (self.given.get(&space), recorded) {
            _ if self.is_all_requests => return Some(Form::Requests),
            (Some(Form::Requests), _) | (None, Recorded::OptedOut) => Form::Requests,
            (_, Recorded::Effects) => Form::Effects,
            _ => return None,
        };
        self.given.insert(space, form);
        Some(form)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_order_of_sources_gives_one_space_two_forms() {
        use Form::{Effects as E, Requests as R};
        use Recorded::*;
        let forms = |writes: &[(u32, Recorded)]| {
            let mut forms = Forms::default();
            Vec::from_iter(
                writes.iter().map(|(id, recorded)| forms.choose(SpaceId(*id), *recorded)),
            )
        };
        assert_eq!(forms(&[(1, Nothing), (1, Effects), (2, Effects)]), [Some(R); 3]);
        assert_eq!(forms(&[(1, Effects), (1, Nothing), (2, Nothing)]), [Some(E), None, None]);
        assert_eq!(forms(&[(1, Effects), (1, OptedOut)]), [Some(E), None]);
        assert_eq!(
            forms(&[(1, OptedOut), (2, Effects), (1, Effects)]),
            [Some(R), Some(E), Some(R)]
        );
    }
}
