//! `lycosa router`: a node that has no buckets, and passes calls on to the storages.

use clap::Command;

use crate::run;

const NOTES: &str = "To any Tarantool client it is one database: it serves plain requests, crud.* and vshard.router.*. It takes the \
options of `lycosa run`, so one file can configure it and the storages.

Spaces, users and grants that are created through it reach every replica set and every router. Clients log in as such a \
user, or as admin with LYCOSA_ADMIN_PASSWORD. It keeps no files unless it is given a data_dir.

Example:
  LYCOSA_ADMIN_PASSWORD=secret lycosa router --config cluster.toml --listen 127.0.0.1:3300";

pub fn command() -> Command {
    run::with_options(Command::new("router"))
        .about("Serve a sharded cluster until SIGTERM or SIGINT")
        .mut_arg("data_dir", |flag| {
            flag.help(
                "Where to keep its copy of the schema and the control socket. In memory if unset.",
            )
        })
        .after_help(NOTES)
}
