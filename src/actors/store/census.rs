//! What the HTTP routes show: `box.info`, and the sizes of the spaces.

use actix::prelude::*;

use super::{Data, Store, StoreStatus};
use crate::storage::schema::system;

/// Further spaces are left out, so that a scrape holds the Store up only briefly.
const MAX_SPACES: usize = 1000;

pub struct SpaceSize {
    pub name: String,
    pub tuples: usize,
    pub bytes: usize,
}

/// The sizes include writes that are still pending. The status is `None` while the node is loading.
#[derive(Message)]
#[rtype(result = "(Option<StoreStatus>, Vec<SpaceSize>)")]
pub struct DescribeSpaces;

impl Handler<DescribeSpaces> for Store {
    type Result = MessageResult<DescribeSpaces>;

    fn handle(&mut self, _: DescribeSpaces, _: &mut Context<Self>) -> Self::Result {
        let spaces = self.data.iter().flat_map(|data| data.database.spaces());
        let sizes =
            spaces.filter(|space| !system::contains(space.def.id)).take(MAX_SPACES).map(|space| {
                SpaceSize {
                    name: space.def.name.to_string(),
                    tuples: space.len(),
                    bytes: space.memory(),
                }
            });
        MessageResult((self.data.as_ref().map(Data::status), sizes.collect()))
    }
}
