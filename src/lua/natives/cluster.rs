//! Tarantool 3's file, for the module `config`.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::{Bytes, Natives};
use crate::config::Cluster;
use crate::lua::Runtime;
use crate::lua::failure::Result;
use crate::lua::fibers::wait;
use crate::proto::msgpack;
use crate::txn::stopping;

/// The file has passwords.
fn cluster() -> Result<Arc<Cluster>> {
    let runtime = Runtime::current()?;
    runtime.check_almighty_in_sandbox()?;
    let cluster = runtime.host.get().and_then(|host| host.env().config().cluster.clone());
    cluster.ok_or_else(|| "the node was not started with --config and a YAML file".into())
}

pub fn register(natives: &mut Natives) {
    // It gives a number that differs after each reload, or nil if the node has no such file.
    natives.plain("cluster_serial", || {
        let runtime = Runtime::current()?;
        Ok(runtime.host.get().and_then(|host| Some(host.env().config().cluster.as_ref()?.serial)))
    });
    natives
        .plain("cluster_place", || cluster().map(|it| (it.own_name().to_owned(), it.path.clone())));
    // These four give their results encoded. Anyone may see the first, which is in `box.info`.
    natives.plain("cluster_own", || {
        let config = Runtime::current()?.host()?.env().config();
        Ok(config.cluster.as_ref().map(|it| Bytes::from(msgpack::serialize(&it.own_description()))))
    });
    natives.plain("cluster_instances", || {
        Ok(Bytes::from(msgpack::serialize(&cluster()?.descriptions())))
    });
    natives.plain("cluster_values", |name: String| Ok(Bytes::from(cluster()?.values_of(&name)?)));
    natives.plain("cluster_address", |name: String, kind: String| {
        Ok(Bytes::from(cluster()?.address_of(&name, &kind)?))
    });
    natives.plain("cluster_reload", || {
        let (runtime, (answer, answered)) =
            (cluster().and(Runtime::current())?, oneshot::channel());
        let reload = runtime
            .host()?
            .env()
            .hooks()
            .reload
            .as_ref()
            .ok_or("only 'lycosa run' can read its file again")?;
        reload(Box::new(|outcome| _ = answer.send(outcome)));
        Ok(wait(answered, None)?.and_then(Result::ok).ok_or_else(stopping)??)
    });
}
