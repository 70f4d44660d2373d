//! `lycosa router`: a node that has no buckets, and passes calls on to the storages.

use clap::Command;

use crate::run;

const NOTES: &str = "It serves vshard.router.callrw, callro, map_callrw, bootstrap, info and the others to any Tarantool \
client. It takes the options of `lycosa run`, so one file can configure it and the storages.

It keeps no files unless it is given a data_dir. Clients log in as admin, with LYCOSA_ADMIN_PASSWORD, or with a \
data_dir as users that are created on it. It holds no spaces.

Example:
  LYCOSA_ADMIN_PASSWORD=secret lycosa router --config cluster.toml --listen 127.0.0.1:3300";

pub fn command() -> Command {
    run::with_options(Command::new("router"))
        .about("Route calls to a sharded cluster until SIGTERM or SIGINT")
        .mut_arg("data_dir", |flag| {
            flag.help("Where to keep its users and the control socket. In memory if unset.")
        })
        .after_help(NOTES)
}
