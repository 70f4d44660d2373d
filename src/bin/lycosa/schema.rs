//! `lycosa create-space`, `create-index`, `create-user`, `grant` and `revoke`, and `drop-user`.

use std::io::{self, IsTerminal};

use clap::{Arg, ArgAction, ArgGroup, ArgMatches, Command};
use lycosa::internal::admin::{FieldSpec, NO_TIME, Session, encode_json};
use lycosa::schema::{Grant, Schema, SpaceSchema, Type, User};
use serde_json::{Value as Json, json};

use crate::Outcome;
use crate::arguments::{Given, flag, node, option, required, space};

const TYPES: [(&str, Type); 14] = [
    ("any", Type::Any),
    ("unsigned", Type::Unsigned),
    ("integer", Type::Integer),
    ("number", Type::Number),
    ("double", Type::Double),
    ("string", Type::String),
    ("varbinary", Type::Varbinary),
    ("boolean", Type::Boolean),
    ("scalar", Type::Scalar),
    ("decimal", Type::Decimal),
    ("uuid", Type::Uuid),
    ("datetime", Type::Datetime),
    ("array", Type::Array),
    ("map", Type::Map),
];
/// Each flag, with the kind of object that it names in `_priv`, the space that lists those, and its bits.
const RIGHTS: [(&str, &str, &str, u64, &str); 4] = [
    ("read", "space", "_vspace", 1, "Reading this space"),
    ("write", "space", "_vspace", 2, "Writing this space; granting it grants reading too"),
    ("call", "function", "_vfunc", 4, "Calling this function"),
    ("role", "role", "_vuser", 4, "This role: replication for replicas, or super for everything"),
];

pub fn field(text: &str) -> Result<(FieldSpec, Type), String> {
    let (name, kind) = text.rsplit_once(':').ok_or("write it as NAME:TYPE, such as id:unsigned")?;
    let is_optional = kind.ends_with('?');
    let found =
        TYPES.iter().find(|(known, _)| known.eq_ignore_ascii_case(kind.trim_end_matches('?')));
    let &(kind, found) =
        found.ok_or_else(|| format!("the types are {}", TYPES.map(|(name, _)| name).join(", ")))?;
    Ok((FieldSpec { name: name.to_owned(), kind, is_optional }, found))
}

/// Both `create-space` and `alter-space` take these.
pub fn space_flags() -> [Arg; 4] {
    [
        flag("sync", "Make it synchronous"),
        flag("async", "Let its writes wait for no quorum, even with elections on")
            .conflicts_with("sync"),
        flag("auto-increment", "Number the tuples that come with null for their key"),
        option(
            "expire-by",
            "FIELD",
            "Delete each tuple at the time in this field: a datetime, or seconds since 1970",
        ),
    ]
}

pub fn commands() -> [Command; 6] {
    let command = |name, about| Command::new(name).about(about).arg(node());
    let user = || required("USER", "The user's name");
    let rights = |command: Command| {
        let flags =
            RIGHTS.map(|(name, .., help)| option(name, "NAME", help).action(ArgAction::Append));
        command.arg(user()).args(flags).group(
            ArgGroup::new("rights")
                .args(RIGHTS.map(|(name, ..)| name))
                .required(true)
                .multiple(true),
        )
    };
    [
        command("create-space", "Create a space; one that exists is only compared").args([
            space(),
            required("FIELD", "Each as NAME:TYPE, with a ? after the type if it is optional")
                .num_args(1..)
                .value_parser(field),
            option("key", "FIELD,...", "The primary key [default: the first field]")
                .value_delimiter(','),
            option("shard-by", "FIELD,...", "In a cluster, keep the rows with the same values of these together [default: the primary key]")
                .value_delimiter(','),
        ]).args(space_flags()),
        command("create-index", "Add an index to a space, unless it exists").args([
            space(),
            required("INDEX", "The index's name"),
            Arg::new("FIELD")
                .help("The fields of its key [default: the one with its name]")
                .num_args(1..),
            flag("unique", "Refuse two tuples with one key"),
        ]),
        command(
            "create-user",
            "Create a user, or change its password. That is the first line of standard input",
        )
        .arg(user()),
        command("drop-user", "Remove a user, with its rights").arg(user()),
        rights(command("grant", "Give a user rights")),
        rights(command("revoke", "Take rights from a user")),
    ]
}

async fn declare(arguments: &ArgMatches, schema: Schema) -> Outcome {
    let target = arguments.target()?;
    Ok(target.writer().await?.declare(&schema).await?)
}

pub async fn create_space(arguments: &ArgMatches) -> Outcome {
    let (fields, mut key) =
        (arguments.all::<(FieldSpec, Type)>("FIELD"), arguments.all::<String>("key"));
    key.extend(key.is_empty().then(|| fields[0].0.name.clone()));
    let is_countable = |(FieldSpec { name, .. }, kind): &(FieldSpec, Type)| {
        *name != key[0] || matches!(kind, Type::Unsigned | Type::Integer)
    };
    if arguments.get_flag("auto-increment") && !fields.iter().all(is_countable) {
        return Err(
            "--auto-increment needs a key that starts with an unsigned or an integer".into()
        );
    }
    if arguments.get_flag("auto-increment") && arguments.get_one("expire-by") == Some(&key[0]) {
        return Err(NO_TIME.into());
    }
    let mut space =
        SpaceSchema::new(arguments.text("SPACE")).primary_key(key.iter().map(String::as_str));
    for (FieldSpec { name, is_optional, .. }, kind) in &fields {
        space = if *is_optional { space.optional(name, *kind) } else { space.field(name, *kind) };
    }
    space = if arguments.get_flag("sync") { space.synchronous() } else { space };
    space = if arguments.get_flag("async") { space.asynchronous() } else { space };
    space = if arguments.get_flag("auto-increment") { space.auto_increment() } else { space };
    space =
        arguments.all::<String>("expire-by").iter().fold(space, |it, field| it.expire_by(field));
    let by = arguments.all::<String>("shard-by");
    space = if by.is_empty() { space } else { space.shard_by(by.iter().map(String::as_str)) };
    Ok(arguments.target()?.create_space(arguments.text("SPACE"), space).await?)
}

/// The tuple of `list` that has this name.
async fn named(session: &mut Session, list: &str, kind: &str, name: &str) -> Outcome<Json> {
    let found = session.select_json((list, Some("name")), &json!([name])).await?.pop();
    Ok(found.ok_or_else(|| format!("there is no {kind} {name:?}"))?)
}

async fn put(session: &mut Session, space: &str, tuple: Json, replaces: bool) -> Outcome {
    Ok(session.put(space, encode_json(&tuple.to_string())?, replaces).await.map(drop)?)
}

async fn delete(session: &mut Session, space: &str, key: Json) -> Outcome {
    Ok(session.delete((space, None), &encode_json(&key.to_string())?).await.map(drop)?)
}

pub async fn create_index(arguments: &ArgMatches) -> Outcome {
    let (mut session, name, mut fields) =
        (arguments.session().await?, arguments.text("INDEX"), arguments.all::<String>("FIELD"));
    fields.extend(fields.is_empty().then(|| name.to_owned()));
    let space = named(&mut session, "_vspace", "space", arguments.text("SPACE")).await?;
    let format = space[6].as_array().cloned().unwrap_or_default();
    let part = |wanted: &String| {
        let (number, field) =
            format.iter().enumerate().find(|(_, field)| field["name"] == **wanted).ok_or_else(
                || {
                    format!(
                        "the space has no field {wanted:?}; it has {}",
                        Json::from_iter(format.iter().map(|field| field["name"].clone()))
                    )
                },
            )?;
        Ok(
            json!({"field": number, "type": field["type"], "is_nullable": field["is_nullable"] == true}),
        )
    };
    let (parts, options) = (
        fields.iter().map(part).collect::<Result<Json, String>>()?,
        json!({"unique": arguments.get_flag("unique")}),
    );
    let mut indexes = session.select_json(("_vindex", None), &space[0]).await?;
    loop {
        match indexes.iter().find(|index| index[2] == name) {
            Some(index) if (&index[4], &index[5]) == (&options, &parts) => return Ok(()),
            Some(_) => {
                return Err("the space has another index of that name; see it with `lycosa describe`, and remove it with `lycosa drop-index`".into());
            }
            None => {}
        }
        let last = indexes.iter().filter_map(|index| index[1].as_u64()).max();
        let row = json!([space[0], last.map_or(0, |id| id + 1), name, "tree", options, parts]);
        let Err(error) = put(&mut session, "_index", row, false).await else { return Ok(()) };
        // A build that began earlier may have ended meanwhile, and taken the id or the name.
        match session.select_json(("_vindex", None), &space[0]).await {
            Ok(latest) if latest != indexes => indexes = latest,
            _ => return Err(error),
        }
    }
}

pub async fn create_user(arguments: &ArgMatches) -> Outcome {
    if io::stdin().is_terminal() {
        return Err("give the password on standard input, as in: lycosa create-user NODE USER < password.txt".into());
    }
    if arguments.text("USER") == "guest" {
        return Err(
            "guest is whoever has not logged in, and has no password; choose another name".into()
        );
    }
    let line = io::stdin().lines().next().transpose()?.unwrap_or_default();
    let password =
        Some(line.trim_start_matches('\u{feff}')).filter(|password| !password.is_empty());
    let password = password.ok_or("the first line of standard input must be the password")?;
    declare(arguments, Schema::new().user(User::new(arguments.text("USER")).password(password)))
        .await
}

pub async fn drop_user(arguments: &ArgMatches) -> Outcome {
    let mut session = arguments.session().await?;
    let user = named(&mut session, "_vuser", "user", arguments.text("USER")).await?;
    // This is checked before any right goes, since the server would refuse only the last step.
    for list in ["_vspace", "_vfunc", "_vsequence", "_vuser"] {
        if let Some(owned) = session.select_json((list, Some("owner")), &user[0]).await?.first() {
            return Err(format!("the user owns {}; drop that first", owned[2]).into());
        }
    }
    if user[0].as_u64() < Some(32) {
        return Err("a built-in user or role cannot be dropped".into());
    }
    for right in session.select_json(("_priv", None), &user[0]).await? {
        delete(&mut session, "_priv", json!([right[1], right[2], right[3]])).await?;
    }
    delete(&mut session, "_user", json!([user[0]])).await
}

pub async fn grant(arguments: &ArgMatches) -> Outcome {
    // Declaring would create a user whose name is misspelt.
    named(&mut arguments.session().await?, "_vuser", "user", arguments.text("USER")).await?;
    type OnName = fn(&str) -> Grant;
    let grants: [(_, OnName); 4] = [
        ("read", |name| Grant::read(name)),
        ("write", |name| Grant::read_write(name)),
        ("call", Grant::call),
        ("role", Grant::role),
    ];
    let grants = grants.into_iter().flat_map(|(flag, grant)| {
        arguments.all::<String>(flag).into_iter().map(move |name| grant(&name))
    });
    declare(
        arguments,
        Schema::new().user(grants.fold(User::new(arguments.text("USER")), User::grant)),
    )
    .await
}

pub async fn revoke(arguments: &ArgMatches) -> Outcome {
    let mut session = arguments.session().await?;
    let user = named(&mut session, "_vuser", "user", arguments.text("USER")).await?;
    for (flag, kind, list, bits, _) in RIGHTS {
        for name in arguments.all::<String>(flag) {
            let key = json!([user[0], kind, named(&mut session, list, kind, &name).await?[0]]);
            let Some(mut right) = session.select_json(("_priv", None), &key).await?.pop() else {
                continue;
            };
            right[4] = (right[4].as_u64().unwrap_or(0) & !bits).into();
            match right[4] == 0 {
                true => delete(&mut session, "_priv", key).await?,
                false => put(&mut session, "_priv", right, true).await?,
            }
        }
    }
    Ok(())
}
